"""Turns whatever the user gives as ENV into a `Simulator`.

An `EnvSource` is made in the trainer and opened in a worker. Users' modules are imported only when
it is opened, so an import that hangs or crashes is supervised like any other call.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from paceline.envs import ids, instances, pettingzoo, registry
from paceline.envs.gymnasium import GymEnv, refuse_vector_env, rejects_argument
from paceline.envs.interface import Simulator, SimulatorWrapper, StartInfo
from paceline.envs.policy_mapping import MappingRules
from paceline.envs.state import StateWrapper
from paceline.envs.validation import ValidationWrapper
from paceline.errors import InputError
from paceline.settings import names
from paceline.settings.names import UNSTORED
from paceline.settings.wrappers import Wrapper, wrap


class UnknownEnvArgument(InputError):
    """The env's constructor does not take one of the `env_kwargs`."""


@dataclass(frozen=True)
class Numbered:
    """An env factory that is given the index of the env to make."""

    make: Callable[[int], Any]

    def __call__(self, number: int = 0) -> Any:
        return self.make(number)


@dataclass(frozen=True)
class EnvSource:
    """A Gymnasium id, or a callable that makes an env. `registry` lists the other kinds."""

    target: str | Callable[..., Any]
    """Empty for a run that learns offline and has no env."""
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    mapping_rules: MappingRules = field(default_factory=MappingRules)
    instance_size: int = 1
    """How many envs one simulator instance covers; the last may have fewer. The result depends
    on it, so it must follow from the settings and never from `workers`."""
    wrappers: tuple[Wrapper, ...] = ()
    gives_state: bool = False
    """Whether each row also holds the env's `state()`."""

    capabilities: ClassVar = registry.Capabilities()
    earlier_kwargs: ClassVar[Mapping[str, Any]] = {}
    """How an earlier release behaved. They apply to a run that was stored without them."""

    @staticmethod
    def kind_of(env: Any) -> "type[EnvSource]":
        return registry.find(env) or EnvSource

    @classmethod
    def of(cls, env: Any, kwargs: Mapping[str, Any]) -> "EnvSource":
        if isinstance(env, str) and UNSTORED in env:
            raise InputError(
                f"This run's env was {env}, which its folder could not store. Name the env again: "
                "as path/file.py:callable, or with env= in Python."
            )
        for key, value in kwargs.items():
            if isinstance(value, str | list | tuple | dict) and UNSTORED in str(value):
                raise InputError(
                    f"The env's argument {key} was {value}, which the run's folder could not "
                    "store. Give it again, in env_kwargs."
                )
        return cls.kind_of(env).parse(env, kwargs)

    @classmethod
    def parse(cls, env: Any, kwargs: Mapping[str, Any]) -> "EnvSource":
        """Each kind of source checks its own arguments here, in the trainer."""
        if inspect.ismodule(env):  # As PettingZoo's envs come.
            env = getattr(env, "parallel_env", None) or getattr(env, "env", env)
        if isinstance(env, str) or (callable(env) and (inspect.isclass(env) or not _is_env(env))):
            return cls(env, kwargs)
        if not _is_env(env):
            raise InputError(f"{env!r} is not an env. {ids.FORMS} Python also takes any callable.")
        refuse_vector_env(env)
        if hasattr(env, "default_params") and hasattr(env, "step_env"):
            raise InputError("This is a gymnax env. Give gymnax:ID, or gymnax:module:callable.")
        if kwargs:
            raise InputError("env_kwargs cannot apply to an env that exists. Pass its class.")
        return cls(instances.copier(env))

    @classmethod
    def stored_kwargs(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        """From the contents of config.yaml."""
        return {**cls.kind_of(config.get("env")).earlier_kwargs, **(config.get("env_kwargs") or {})}

    @classmethod
    def kept_on_resume(cls, config: Mapping[str, Any], env: Any) -> dict[str, Any]:
        """Those of the `stored_kwargs` that still apply, if the run goes on with `env`."""
        return cls.stored_kwargs(config)

    @property
    def name(self) -> str:
        """An ENV string that finds this env again, or else a description in angle brackets."""
        return names.name_of(self.target, nameless="env")

    @property
    def single_env_refusal(self) -> str:
        """If only one such env can exist: the message for a run that needs more."""
        return ""

    def for_evaluation(self) -> "EnvSource":
        """For an env that runs beside training's, and so must not take their ports or files."""
        return self

    def require_unattended(self, is_alone: bool) -> None:
        """For a sweep: refuse an env that a person must start, or that runs cannot share."""

    def with_wrappers(self, wrappers: tuple[Wrapper, ...]) -> Self:
        if wrappers and not self.target:
            raise InputError("wrappers apply to an env, and this run has none. Leave them out.")
        if wrappers and not self.capabilities.takes_wrappers:
            raise InputError(
                f"{self.name} is not a Gymnasium env, so it takes no wrappers. frame_stack, "
                "clip_rewards and obs_keys work with any env."
            )
        return replace(self, wrappers=wrappers)

    def with_state(self) -> Self:
        if self.capabilities.is_batched or self.capabilities.is_external:
            raise InputError(
                f"{self.name} has no state() for critic_state=true. Put the state in the "
                "observation, and give its key as critic_state."
            )
        return replace(self, gives_state=True)

    def open(self, start: StartInfo = StartInfo()) -> Simulator:  # noqa: B008
        simulator = self._simulator(start)
        return StateWrapper(simulator) if self.gives_state else simulator

    def _simulator(self, start: StartInfo) -> Simulator:
        make = ids.find(self.target, _make_registered)
        if isinstance(self.target, str):  # It may name a module, or an env that exists.
            make = self._plain(make).target
        made = make(start.envs.start) if isinstance(make, Numbered) else self.call(make)
        made = wrap(made, self.wrappers)
        is_simulator = isinstance(made, Simulator)
        if not is_simulator and pettingzoo.is_zoo_env(made):
            return pettingzoo.adapt(made, self.mapping_rules)
        self.refuse_mapping_rules("states its own agents" if is_simulator else "has one agent")
        if isinstance(made, SimulatorWrapper):  # One of Paceline's own.
            return made
        if is_simulator:
            return ValidationWrapper(made)
        self._refuse_other_kind(made)
        env, spec = GymEnv(made), getattr(made, "spec", None)
        is_plain = getattr(spec, "id", "") == self.target and not self.wrappers
        if is_plain and getattr(spec, "vector_entry_point", None):
            env.hint = f"{self.target} also has a vector env, for many envs: vector:{self.target}."
        return env

    def call(self, make: Callable[..., Any], *args: Any, **more: Any) -> Any:
        """Call `make` with the env's arguments, and explain any that it does not take."""
        try:
            return make(*args, **more, **self.kwargs)
        except TypeError as error:
            self._refuse_wrong_arguments(error, make, *args, **more)
            raise

    def refuse_mapping_rules(self, why: str) -> None:
        if self.mapping_rules.teams or self.mapping_rules.max_agents:
            raise InputError(f"This env {why}, so remove teams and max_agents.")

    def require_env_params(self) -> None:
        """Call this if there are any."""
        if self.capabilities.is_batched:
            raise InputError(
                f"{self.name} starts its episodes by itself, so env_params cannot reach it. Use a "
                "single env, or give constants as env_kwargs."
            )

    def _plain(self, found: Any) -> "EnvSource":
        self._refuse_other_kind(found)
        return EnvSource.parse(found, {})

    def _refuse_other_kind(self, found: Any) -> None:
        if prefix := getattr(found, "env_prefix", None):
            name = self.target if isinstance(self.target, str) else "module:callable"
            raise InputError(f"This env needs its prefix. Write {prefix}{name}.")

    def _refuse_wrong_arguments(self, error: TypeError, make: Any, *args: Any, **more: Any) -> None:
        fix = "Check --env-arg (env_kwargs in Python)."
        for key in self.kwargs:
            if rejects_argument(error, key):
                raise UnknownEnvArgument(f"{self.name} takes no argument {key!r}. {fix}") from None
        try:
            inspect.signature(make).bind(*args, **more, **self.kwargs)
        except TypeError as mismatch:
            if "num_envs" in inspect.signature(make).parameters and not (args or more):
                fix = "For a vector env, give pl.Vectorized(make) or vector:module:make."
            raise InputError(f"Cannot call {self.name}: {mismatch}. {fix}") from None
        except ValueError:
            return  # It has no signature to check.


class BatchedSource(EnvSource):
    """A kind of env that is named as a prefix and then an ENV, and steps many envs at once."""

    prefix: ClassVar[str]
    capabilities = registry.Capabilities(is_batched=True)

    @classmethod
    def parse(cls, env: Any, kwargs: Mapping[str, Any]) -> Self:
        if env == cls.prefix:
            raise InputError(f"Name the env after the prefix, as in {cls.prefix}CartPole-v1.")
        return cls(env, kwargs)

    @property
    def inner(self) -> Any:
        """What follows the prefix, or the object that was given."""
        target = self.target
        return target.removeprefix(self.prefix) if isinstance(target, str) else target

    @property
    def name(self) -> str:
        return self.prefix + names.name_of(self.inner, nameless="env")

    def call(self, make: Callable[..., Any], *args: Any, **more: Any) -> Any:
        self.refuse_mapping_rules("has one agent")
        return super().call(make, *args, **more)


def _is_env(value: Any) -> bool:
    return hasattr(value, "step") and hasattr(value, "reset")


def _make_registered(env_id: str, /, **kwargs: Any) -> Any:
    import gymnasium

    kwargs = {"disable_env_checker": True, **kwargs}
    return ids.make_registered(lambda env_id: gymnasium.make(env_id, **kwargs), env_id)

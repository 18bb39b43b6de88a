"""Turns whatever the user gives as ENV into a `Simulator`.

An `EnvSource` is made in the trainer and opened in a worker. Users' modules are imported only when
it is opened, so an import that hangs or crashes is supervised like any other call.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from paceline.envs import global_random, instances, pettingzoo, registry
from paceline.envs.gymnasium import GymEnv, rejects_argument
from paceline.envs.interface import Simulator, SimulatorWrapper, StartInfo
from paceline.envs.policy_mapping import MappingRules
from paceline.envs.validation import ValidationWrapper
from paceline.errors import InputError, nearest
from paceline.settings import names
from paceline.settings.names import UNSTORED

_PREFIXED = " or ".join(f"{prefix}PATH" for prefix in registry.SOURCES)
_FORMS = f"ENV is a Gymnasium id, module:callable, path/file.py:callable or {_PREFIXED}."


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

    capabilities: ClassVar = registry.Capabilities()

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
            raise InputError(f"{env!r} is not an env. {_FORMS} Python also takes any callable.")
        if kwargs:
            raise InputError("env_kwargs cannot apply to an env that exists. Pass its class.")
        return cls(instances.copier(env))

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

    def open(self, start: StartInfo = StartInfo()) -> Simulator:  # noqa: B008
        with global_random.fixed_state():
            make = _find(self.target) if isinstance(self.target, str) else self.target
        try:
            made = make(start.envs.start) if isinstance(make, Numbered) else make(**self.kwargs)
        except TypeError as error:
            self._refuse_wrong_arguments(make, error)
            raise
        is_simulator = isinstance(made, Simulator)
        if not is_simulator and pettingzoo.is_zoo_env(made):
            return pettingzoo.adapt(made, self.mapping_rules)
        if self.mapping_rules.teams or self.mapping_rules.max_agents:
            why = "states its own agents" if is_simulator else "has one agent"
            raise InputError(f"This env {why}, so remove teams and max_agents.")
        if isinstance(made, SimulatorWrapper):  # One of Paceline's own.
            return made
        return ValidationWrapper(made) if is_simulator else GymEnv(made)

    def _refuse_wrong_arguments(self, make: Callable[..., Any], error: TypeError) -> None:
        fix = "Check --env-arg (env_kwargs in Python)."
        for key in self.kwargs:
            if rejects_argument(error, key):
                raise UnknownEnvArgument(f"{self.name} takes no argument {key!r}. {fix}") from None
        try:
            inspect.signature(make).bind(**self.kwargs)
        except TypeError as mismatch:
            raise InputError(f"Cannot call {self.name}: {mismatch}. {fix}") from None
        except ValueError:
            return  # It has no signature to check.


def _is_env(value: Any) -> bool:
    return hasattr(value, "step") and hasattr(value, "reset")


def _find(text: str) -> Callable[..., Any]:
    place, colon, attribute = text.rpartition(":")
    if text.endswith(".py"):
        raise InputError(f"Name the env's class or function as well: {text}:MyEnv.")
    if not colon:
        return functools.partial(_make_registered, text)
    if not attribute.replace(".", "_").isidentifier():
        names.import_place(place)  # Which registers it.
        return functools.partial(_make_registered, attribute)
    target = EnvSource.of(names.locate(text), {}).target
    return _find(target) if isinstance(target, str) else target


def _make_registered(env_id: str, /, **kwargs: Any) -> Any:
    import gymnasium  # Only workers pay for this import.

    try:
        entry_point = getattr(gymnasium.registry.get(env_id), "entry_point", None)
        if isinstance(entry_point, str):
            with global_random.fixed_state():
                gymnasium.envs.registration.load_env_creator(entry_point)
        return gymnasium.make(env_id, **{"disable_env_checker": True, **kwargs})
    except (gymnasium.error.DependencyNotInstalled, gymnasium.error.DeprecatedEnv) as error:
        raise InputError(f"Cannot make {env_id}: {error}") from None
    except gymnasium.error.Error as error:
        is_malformed = not gymnasium.envs.registration.ENV_ID_RE.fullmatch(env_id)
        is_unknown = is_malformed or isinstance(error, gymnasium.error.UnregisteredEnv)
        if env_id in gymnasium.registry or not is_unknown:
            raise
        match = nearest(env_id, gymnasium.registry)
        hint = f"Did you mean {match!r}?" if match else _FORMS
        raise InputError(f"There is no Gymnasium env {env_id!r}. {hint}") from None

"""From whatever the user calls ENV to an open env.

An `EnvSource` is made in the trainer and opened in a worker. Users' modules are imported only when
it is opened, so an import that hangs or crashes is supervised like any other call.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from paceline.envs import global_random, instances, pettingzoo
from paceline.envs.gymnasium import GymEnv
from paceline.envs.interface import Env, Start
from paceline.envs.policy_mapping import MappingRules
from paceline.errors import InputError, nearest, require_extra
from paceline.settings import names
from paceline.settings.names import UNSTORED

if (
    TYPE_CHECKING
):  # Imported only for a game, since settings classes would slow every worker's start.
    from paceline.envs.unity.settings import UnityEnv

PREFIX = "unity:"

_FORMS = "ENV is a Gymnasium id, module:callable, path/file.py:callable or unity:PATH."


@dataclass(frozen=True)
class Numbered:
    """Makes an env that needs to know which copy it is."""

    make: Callable[[int], Any]

    def __call__(self, number: int = 0) -> Any:
        return self.make(number)


@dataclass(frozen=True)
class EnvSource:
    target: str | Callable[..., Any]
    """Empty for a run that learns offline and has no env."""
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    mapping_rules: MappingRules = field(default_factory=MappingRules)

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
        if getattr(env, "__module__", None) == "paceline.envs.unity.settings":  # A `UnityEnv`.
            own = {} if inspect.isclass(env) else env.chosen()
            env, kwargs = PREFIX, own | dict(kwargs)
        if isinstance(env, str) and env.startswith(PREFIX):
            require_extra("unity", "grpc")
            game = _game(env, kwargs)
            own = game.model_dump(mode="json", exclude_unset=True)
            return cls(PREFIX + (own.pop("path") or "editor"), own)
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
    def game(self) -> "UnityEnv | None":
        """If this is a Unity game."""
        if not (isinstance(self.target, str) and self.target.startswith(PREFIX)):
            return None
        return _game(self.target, self.kwargs)

    def beside_others(self) -> "EnvSource":
        """For a copy that runs outside the numbered ones, and so must not take their ports."""
        if (game := self.game) is None or game.path is None:
            return self
        return replace(self, kwargs={**self.kwargs, "port": None, "log_folder": None})

    def open(self, start: Start = Start()) -> Env:  # noqa: B008
        if (game := self.game) is not None:
            from paceline.envs.unity.game import Game

            return Game(game, self.mapping_rules, start)
        with global_random.fixed_state():
            make = _find(self.target) if isinstance(self.target, str) else self.target
        try:
            made = make(start.number) if isinstance(make, Numbered) else make(**self.kwargs)
        except TypeError as error:
            self._refuse_wrong_arguments(make, error)
            raise
        if hasattr(made, "specs") and hasattr(made, "episode_limit"):
            adapted: Env = made
            return adapted
        if pettingzoo.is_zoo_env(made):
            return pettingzoo.adapt(made, self.mapping_rules)
        if self.mapping_rules.teams or self.mapping_rules.max_agents:
            raise InputError("This env has one agent, so remove teams and max_agents.")
        return GymEnv(made)

    def _refuse_wrong_arguments(self, make: Callable[..., Any], error: TypeError) -> None:
        fix = "Check --env-arg (env_kwargs in Python)."
        for key in self.kwargs:
            if f"unexpected keyword argument {key!r}" in str(error):
                raise InputError(f"{self.name} takes no argument {key!r}. {fix}") from None
        try:
            inspect.signature(make).bind(**self.kwargs)
        except TypeError as mismatch:
            raise InputError(f"Cannot call {self.name}: {mismatch}. {fix}") from None
        except ValueError:
            return  # It has no signature to check.


def _game(name: str, kwargs: Mapping[str, Any]) -> "UnityEnv":
    from paceline.envs.unity.settings import UnityEnv

    return UnityEnv(**{"path": name.removeprefix(PREFIX), **kwargs})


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
        if env_id in gymnasium.registry or not (
            isinstance(error, gymnasium.error.UnregisteredEnv) or "Malformed" in str(error)
        ):
            raise
        match = nearest(env_id, gymnasium.registry)
        hint = f"Did you mean {match!r}?" if match else _FORMS
        raise InputError(f"There is no Gymnasium env {env_id!r}. {hint}") from None

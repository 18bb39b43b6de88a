"""From whatever the user calls ENV to an open env.

A `Source` is made in the trainer and opened in a worker. Users' modules are imported only when it
is opened, so an import that hangs or crashes is supervised like any other call.
"""

import copy
import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paceline.envs.base import Env
from paceline.envs.gym import GymEnv
from paceline.errors import InputError, nearest, suggestion

UNSTORED = "<Python object: "
"""How a stored config begins the name of something that it could not hold."""

_FORMS = "ENV is a Gymnasium id, module:callable or path/file.py:callable."


@dataclass(frozen=True)
class Source:
    target: str | Callable[..., Any]
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, env: Any, kwargs: Mapping[str, Any]) -> "Source":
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
        if isinstance(env, str) or (callable(env) and (inspect.isclass(env) or not _is_env(env))):
            return cls(env, kwargs)
        if not _is_env(env):
            raise InputError(f"{env!r} is not an env. {_FORMS} Python also takes any callable.")
        if kwargs:
            raise InputError("env_kwargs cannot apply to an env that exists. Pass its class.")
        return cls(functools.partial(copy.deepcopy, env))

    @property
    def name(self) -> str:
        """An ENV string that finds this env again, or else a description in angle brackets."""
        if isinstance(self.target, str):
            file, colon, attribute = self.target.rpartition(":")
            is_file = colon and file.endswith(".py")
            return f"{Path(file).expanduser().absolute()}:{attribute}" if is_file else self.target
        module = getattr(self.target, "__module__", "")
        name = getattr(self.target, "__qualname__", "")
        if name and "<" not in name and module != "__main__":
            return f"{module}:{name}"
        return f"{UNSTORED}{name.rpartition('.')[2].strip('<>') or 'env'}>"

    def open(self) -> Env:
        make = _find(self.target) if isinstance(self.target, str) else self.target
        try:
            made = make(**self.kwargs)
        except TypeError as error:
            self._refuse_wrong_arguments(make, error)
            raise
        return made if hasattr(made, "specs") and hasattr(made, "episode_limit") else GymEnv(made)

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


def is_same_env(name: str, other: str) -> bool:
    """Whether two `Source.name`s are of one class or function, wherever its file has gone."""
    first, second = (text.rpartition(":")[2].strip(" >") for text in (name, other))
    return first == second and first not in ("lambda", "env")


def _is_env(value: Any) -> bool:
    return hasattr(value, "step") and hasattr(value, "reset")


def _find(text: str) -> Callable[..., Any]:
    place, colon, attribute = text.rpartition(":")
    if text.endswith(".py"):
        raise InputError(f"Name the env's class or function as well: {text}:MyEnv.")
    if not colon:
        return functools.partial(_make_registered, text)
    found: Any = _import_file(Path(place)) if place.endswith(".py") else _import_module(place)
    if not attribute.replace(".", "_").isidentifier():
        return functools.partial(_make_registered, attribute)  # Importing has registered it.
    for part in attribute.split("."):
        if not hasattr(found, part):
            public = [k for k, v in vars(found).items() if callable(v) and not k.startswith("_")]
            raise InputError(f"{place} has no {part!r}. {suggestion(part, public)}")
        found = getattr(found, part)
    target = Source.of(found, {}).target
    return _find(target) if isinstance(target, str) else target


def _import_module(name: str) -> Any:
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"{name!r} is neither a module nor a .py file. {_FORMS}")
    if "" not in sys.path:
        sys.path.append("")  # The working directory, as under `python -m`.
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise InputError(
            f"There is no module {name!r}. Install it, or fix the name. {_FORMS}"
        ) from None


def _import_file(path: Path) -> Any:
    path = path.expanduser().absolute()
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    for name in (path.stem, f"_paceline_env_{path.stem}"):
        if name not in sys.modules:
            break
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # So that the file can import its neighbours.
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _make_registered(env_id: str, /, **kwargs: Any) -> Any:
    import gymnasium  # Only workers pay for this import.

    try:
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

"""Finds what an ENV string names: a Gymnasium id, module:callable or path/file.py:callable."""

import functools
from collections.abc import Callable
from typing import Any

from paceline.envs import global_random, registry
from paceline.errors import InputError, nearest, require_extra
from paceline.settings import names

FORMS = (
    "ENV is a Gymnasium id, module:callable or path/file.py:callable, or has one of the prefixes "
    f"{' '.join(registry.SOURCES)} before it."
)

_PACKAGES = {"ALE/": ("ale_py", "atari")}
"""By the start of an id: the module that registers it, and the extra that installs that."""


def find(target: Any, make_by_id: Callable[..., Any]) -> Any:
    """What `target` names. For an id, that is `make_by_id` with the id as its first argument."""
    if not isinstance(target, str):
        return target
    place, colon, attribute = target.rpartition(":")
    if target.endswith(".py"):
        raise InputError(f"Name the env's class or function as well: {target}:MyEnv.")
    with global_random.fixed_state():
        if colon and attribute.replace(".", "_").isidentifier():
            return find(names.locate(target), make_by_id)
        if colon:
            names.import_place(place)  # Which registers it.
    return functools.partial(make_by_id, attribute)


def make_registered(make: Callable[[str], Any], env_id: str) -> Any:
    """Call one of Gymnasium's `make` functions, and explain an id that it does not know."""
    import gymnasium  # Only workers pay for this import.

    try:
        with global_random.fixed_state():
            for start, (module, extra) in _PACKAGES.items():
                if env_id.startswith(start) and env_id not in gymnasium.registry:
                    require_extra(extra, module)
                    names.import_place(module)
            entry_point = getattr(gymnasium.registry.get(env_id), "entry_point", None)
            if isinstance(entry_point, str):
                gymnasium.envs.registration.load_env_creator(entry_point)
        return make(env_id)
    except (gymnasium.error.DependencyNotInstalled, gymnasium.error.DeprecatedEnv) as error:
        raise InputError(f"Cannot make {env_id}: {error}") from None
    except gymnasium.error.Error as error:
        is_malformed = not gymnasium.envs.registration.ENV_ID_RE.fullmatch(env_id)
        is_unknown = is_malformed or isinstance(error, gymnasium.error.UnregisteredEnv)
        if env_id in gymnasium.registry or not is_unknown:
            raise
        match = nearest(env_id, gymnasium.registry)
        hint = f"Did you mean {match!r}?" if match else FORMS
        raise InputError(f"There is no Gymnasium env {env_id!r}. {hint}") from None

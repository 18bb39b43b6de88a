"""Finds what an ENV string names: a Gymnasium id, module:callable or path/file.py:callable."""

import functools
import io
import re
from collections.abc import Callable, Container
from contextlib import redirect_stderr, redirect_stdout
from typing import Any, NamedTuple

import numpy as np

from paceline.envs import global_random, registry
from paceline.errors import InputError, is_installed, nearest, pip_command
from paceline.settings import names

FORMS = (
    "ENV is a Gymnasium id, module:callable or path/file.py:callable, or has one of the prefixes "
    f"{' '.join(registry.SOURCES)} before it."
)


class Family(NamedTuple):
    """A well-known package of envs, which registers its ids when it is imported."""

    ids: str
    """A regular expression for the start of an id."""
    module: str
    requirements: str
    prepare: Callable[[Container[str]], None] = lambda known: None
    """Called before each env is made, with the ids that are registered."""

    def register(self, env_id: str, known: Container[str]) -> None:
        if env_id not in known:  # Else the import might replace the user's own env of that name.
            names.import_place(self.module)
        self.prepare(known)


def _register_minatar(known: Container[str]) -> None:
    if "MinAtar/Breakout-v1" not in known:
        names.locate("minatar.gym:register_envs")()


def _mend_mujoco_joint_types(known: Container[str]) -> None:
    """Gymnasium-Robotics 1.4 needs a joint type to equal its NumPy integer. MuJoCo 4's does not."""
    kind = names.locate("mujoco:mjtJoint")
    if np.int32(kind.mjJNT_SLIDE.value) not in (kind.mjJNT_SLIDE,):
        kind.__eq__ = lambda self, other: self.value == getattr(other, "value", other)


_FAMILIES = (
    Family(r"ALE/|\w+(NoFrameskip|Deterministic)-v", "ale_py", "ale-py opencv-python-headless"),
    Family("MiniGrid-|BabyAI-", "minigrid", "minigrid"),
    Family("MinAtar/", "minatar", "minatar", _register_minatar),
    Family(
        "Fetch|Hand(Reach|Manipulate)|(Ant|Point)Maze_|AdroitHand|FrankaKitchen",
        "gymnasium_robotics",
        "gymnasium-robotics",
        _mend_mujoco_joint_types,
    ),
    Family(
        "(highway|merge|roundabout|parking|intersection|racetrack|exit|two-way|u-turn|lane)-",
        "highway_env",
        "highway-env",
    ),
)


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
            _register_family(env_id, gymnasium.registry)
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
        in_namespace = (known for known in gymnasium.registry if known.endswith(f"/{env_id}"))
        match = next(in_namespace, None) or nearest(env_id, gymnasium.registry)
        hint = f"Did you mean {match!r}?" if match else FORMS
        raise InputError(f"There is no Gymnasium env {env_id!r}. {hint}") from None


def _register_family(env_id: str, known: Container[str]) -> None:
    """Import the package that has this id. If the id does not say which, try each one installed."""
    named = [family for family in _FAMILIES if re.match(family.ids, env_id)]
    if not named:
        _search_families(env_id, known)
    for family in named:
        if is_installed(family.module):
            family.register(env_id, known)
        elif env_id not in known:
            command = pip_command(family.requirements.split())
            raise InputError(f"{env_id} needs a package that is not installed. {command}")


def _search_families(env_id: str, known: Container[str]) -> None:
    for family in _FAMILIES:
        if env_id not in known and is_installed(family.module):
            # The id is probably a typing mistake, so what the package prints would only confuse.
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                family.register(env_id, known)

"""Copies an env object that the user passed, with the edits made to it since its construction.

An `EzPickle` env, as MuJoCo's, Box2D's and PettingZoo's are, is copied by calling its constructor
again, which loses every later edit. So it is compared with a new one, and the differences are
written into each copy.
"""

import contextlib
import copy
import functools
import io
import pickle
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from paceline.envs import differences, global_random
from paceline.envs.differences import Locations, ObjectDiff, Path, is_ezpickle
from paceline.errors import InputError

_TRIAL_RESETS, _TRIAL_STEPS = 16, 8
_RNGS = np.random.Generator, np.random.RandomState
_FIX = "Pass a function that makes the env and edits it, in place of the env."


def copier(env: Any) -> Callable[[], Any]:
    """A function that returns a new copy of `env`. Send it to a worker with `dumps`."""
    return _Copier(env) if any(_ezpickles(env, set())) else functools.partial(copy.deepcopy, env)


def dumps(value: Any, paths: Locations | None = None) -> bytes:
    """As cloudpickle's, but envs keep their edits. An object in `paths` is stored as its path."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    if paths:
        pickler.persistent_id = lambda x: paths[id(x)][0] if id(x) in paths else None
    pickler.dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if is_ezpickle(value):
            return _Blueprint.build, (_Blueprint.of(value),)
        return super().reducer_override(value)


class _Copier:
    def __init__(self, env: Any) -> None:
        self._env = env
        self._blueprints: dict[int, _Blueprint] = {}  # By id. Made on first use, under supervision.

    def __call__(self) -> Any:
        if not self._blueprints:
            self._blueprints = {id(x): _Blueprint.of(x) for x in _ezpickles(self._env, set())}
        return copy.deepcopy(self._env, {key: x.build() for key, x in self._blueprints.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (pickle.loads, dumps(self._env))


class _Blueprint(NamedTuple):
    """How to rebuild an `EzPickle` env: its constructor's arguments, and the later edits."""

    cls: type
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    edits: bytes = b""
    """A pickled dict of values by path."""

    @classmethod
    def of(cls, env: Any) -> "_Blueprint":
        plain = cls(type(env), env._ezpickle_args, env._ezpickle_kwargs)
        with global_random.fixed_state(), contextlib.ExitStack() as built:

            def build() -> Any:
                new = plain.build()
                built.callback(_close, new)
                return new

            return plain._replace(edits=_find_edits(env, build))

    def build(self) -> Any:
        args, kwargs = copy.deepcopy((self.args, self.kwargs))
        env = self.cls(*args, **kwargs)
        for path, value in _loads(self.edits, env).items() if self.edits else ():
            differences.write(env, path, value)
        return env


def _find_edits(env: Any, build: Callable[[], Any]) -> bytes:
    name, new = type(env).__name__, build()
    edits, paths = _changes(env, new)
    if not edits:
        return b""
    other = build()
    # Values that the constructor sets differently each time, such as a port, are not copied.
    varying = {p for p in _changes(other, new)[0] if p in edits and not isinstance(edits[p], _RNGS)}
    unwritable = {path for path, value in edits.items() if not _can_write(new, path, value, paths)}
    # A read-only value that follows from others, such as a vector's length, is right by now.
    derived = unwritable - _changes(env, new)[0].keys() if unwritable else set()
    edits, unwritable = {p: x for p, x in edits.items() if p not in derived}, unwritable - derived
    if unwritable or varying:
        is_episode_state = _episode_state(other, varying, build)
        has_played = any(map(is_episode_state, edits.keys() - unwritable - varying))
        if lost := [p for p in unwritable - varying if not (has_played and is_episode_state(p))]:
            raise InputError(
                f"Cannot copy this {name}: {_listed(lost)} changed after it was made, and cannot "
                f"be carried to a copy. {_FIX}"
            )
        if unknown := [path for path in varying if not is_episode_state(path)]:
            warnings.warn(
                f"The constructor of {name} sets {_listed(unknown)} differently each time, so each "
                f"copy keeps its own, and any edit to that is lost. {_FIX}",
                stacklevel=1,
            )
    skipped = unwritable | varying
    return dumps({path: x for path, x in edits.items() if path not in skipped}, paths)


def _changes(env: Any, new: Any) -> tuple[dict[Path, Any], Locations]:
    """The values of `env` that differ from `new`'s, and the paths of the parts that they share."""
    comparison = ObjectDiff(env, new)
    ours, theirs = comparison.paths
    changes = {
        path: a
        for path, (a, b) in comparison.leaves.items()
        if type(a) is not type(b) or _fingerprint(a, ours) != _fingerprint(b, theirs)
    }
    return changes, ours


def _fingerprint(value: Any, paths: Locations) -> Any:
    try:
        return dumps(value, paths)
    except Exception:  # A handle, such as a lock, whose inside cannot be seen.
        if isinstance(value, dict):
            return {key: _fingerprint(x, paths) for key, x in value.items()}
        if isinstance(value, list | tuple):
            return [_fingerprint(x, paths) for x in value]
        return type(value), getattr(value, "__code__", None)


def _can_write(env: Any, path: Path, value: Any, paths: Locations) -> bool:
    try:
        differences.write(env, path, _loads(dumps(value, paths), env))
    except Exception:
        return False
    return True


def _episode_state(
    env: Any, varying: set[Path], build: Callable[[], Any]
) -> Callable[[Path], bool]:
    """Returns a test of whether `reset` or `step` sets a path. It finds out by playing `env`."""

    def fingerprint(path: Path) -> Any:
        with contextlib.suppress(AttributeError, LookupError):
            return _fingerprint(differences.read(env, path), {id(env): ((), env)})

    attributes, before = dict(vars(env)), {path: fingerprint(path) for path in varying}
    found: set[Path] = set()
    with contextlib.suppress(Exception):  # The worker will meet the same error, and report it.
        for _ in range(_TRIAL_RESETS):  # One may draw the same value again by chance.
            env.reset()
            found |= {path for path in varying if fingerprint(path) != before[path]}
            if found == varying:
                break
        if hasattr(env.action_space, "sample"):  # PettingZoo's is a method.
            env.action_space.seed(0)
            for _ in range(_TRIAL_STEPS):
                if any(env.step(env.action_space.sample())[2:-1]):
                    break
        if getattr(env, "render_mode", None) not in (None, "human"):
            env.render()
    found |= {(k,) for k, x in vars(env).items() if x is not attributes.get(k, ...)}
    found |= _changes(env, build())[0].keys() - varying
    return lambda path: any(path[:length] in found for length in range(1, len(path) + 1))


def _loads(pickled: bytes, env: Any) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, path: Path) -> Any:
            return differences.read(env, path)

    return Unpickler(io.BytesIO(pickled)).load()


def _ezpickles(env: Any, seen: set[int]) -> Iterator[Any]:
    """The `EzPickle` envs that `env` is, or wraps."""
    if id(env) in seen:
        return
    seen.add(id(env))
    if is_ezpickle(env):
        yield env
    elif isinstance(env, list | tuple | dict):
        for member in env.values() if isinstance(env, dict) else env:
            yield from _ezpickles(member, seen)
    elif hasattr(type(env), "step"):
        yield from _ezpickles(getattr(env, "__dict__", ()), seen)


def _close(env: Any) -> None:
    with contextlib.suppress(Exception):  # Some cannot close before their first reset.
        env.close()


def _listed(paths: list[Path]) -> str:
    return ", ".join(sorted(map(differences.format_path, paths), key=lambda x: (len(x), x))[:3])

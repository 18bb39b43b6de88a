"""Finds where two objects of one class differ, down to the fields of a simulator's C structs."""

import contextlib
import inspect
from typing import Any, NamedTuple

import numpy as np

MISSING = ...
"""The value of an attribute that an object does not have. Unlike a sentinel, it pickles."""

# MuJoCo's working memory, which reset clears and whose arrays change size from step to step.
_SKIPPED_TYPES = frozenset({"MjData"})
_DEEPEST = 12


class Item(NamedTuple):
    """A key of a dict or an index of a list, where a plain string in a path is an attribute."""

    key: Any


Path = tuple[str | Item, ...]
Locations = dict[int, tuple[Path, Any]]
"""By id: where an object is, and the object itself, so that its id is not used again."""


class ObjectDiff:
    """Walks two objects side by side, for as long as they have the same structure."""

    def __init__(self, first: Any, second: Any) -> None:
        self.leaves: dict[Path, tuple[Any, Any]] = {}
        """The pairs of values at which the walk stopped, unless they are plainly equal."""
        self.paths: tuple[Locations, Locations] = {}, {}
        """For each of the two objects: where its visited parts are."""
        self._seen: set[Any] = set()
        pending: list[tuple[Path, Any, Any]] = [((), first, second)]
        for path, ours, theirs in pending:  # Breadth first, which gives the shortest paths.
            pending += self._visit(path, ours, theirs)

    def _visit(self, path: Path, ours: Any, theirs: Any) -> list[tuple[Path, Any, Any]]:
        is_alike = type(ours) is type(theirs)
        if ours is theirs or (is_alike and _are_plainly_equal(ours, theirs)):
            return []
        if (identity := (_identity(ours), _identity(theirs))) in self._seen:
            return []
        left, right = (_children(ours), _children(theirs)) if is_alike else (None, None)
        is_container = isinstance(ours, dict | list | tuple)
        if left is None or right is None or (is_container and list(left) != list(right)):
            self.leaves[path] = ours, theirs
            return []
        self._seen.add(identity)
        self.paths[0][id(ours)], self.paths[1][id(theirs)] = (path, ours), (path, theirs)
        keys = {**left, **right} if len(path) < _DEEPEST else {}
        return [((*path, k), left.get(k, MISSING), right.get(k, MISSING)) for k in keys]


def read(root: Any, path: Path) -> Any:
    for key in path:
        root = root[key.key] if isinstance(key, Item) else getattr(root, key)
    return root


def write(owner: Any, path: Path, value: Any) -> None:
    key = path[0]
    if len(path) > 1:
        child = read(owner, (key,))
        write(child, path[1:], value)
        if read(owner, (key,)) is not child:  # It may be a copy, as Box2D's vectors are.
            with contextlib.suppress(AttributeError):  # A view has no setter, and needs none.
                write(owner, (key,), child)
    elif isinstance(key, Item):
        owner[key.key] = value
    elif value is MISSING:
        delattr(owner, key)
    elif _is_native(owner):
        if isinstance(array := getattr(owner, key, None), np.ndarray):
            np.copyto(array, value.reshape(array.shape))  # The simulator reads this very memory.
        else:
            setattr(owner, key, value)
    else:
        vars(owner)[key] = value


def format_path(path: Path) -> str:
    """As in Python: "world.bodies[0].mass"."""
    return "".join(f"[{k.key!r}]" if isinstance(k, Item) else f".{k}" for k in path).lstrip(".")


def is_ezpickle(value: Any) -> bool:
    """By name, so that old gym's counts too, and a class with its own pickling does not."""
    methods = (getattr(type(value), name, None) for name in ("__getstate__", "__setstate__"))
    return all(getattr(x, "__qualname__", "").startswith("EzPickle.") for x in methods)


def _children(value: Any) -> dict[Any, Any] | None:
    """None for a value that is compared and replaced whole."""
    cls = type(value)
    if cls in (dict, list, tuple):
        items = {Item(k): x for k, x in (value.items() if cls is dict else enumerate(value))}
        holds_objects = any(_has_fields(x) or type(x) in (dict, list) for x in items.values())
        return items if holds_objects else None
    if not _has_fields(value):
        return None
    fields = {k: x for k, x in getattr(value, "__dict__", {}).items() if k != "this"}
    for name in dir(cls) if _is_native(value) else ():
        is_public = not name.startswith("_") and name != "thisown"
        if is_public and inspect.isdatadescriptor(getattr(cls, name, None)):
            with contextlib.suppress(Exception):  # Some can only be written.
                fields[name] = getattr(value, name)
    return fields


def _has_fields(value: Any) -> bool:
    cls: Any = type(value)
    if hasattr(cls, "__members__"):  # An enum.
        return False
    if _is_native(value) or is_ezpickle(value):
        return True
    hooks = "__reduce_ex__", "__reduce__", "__getstate__"
    has_default_pickling = all(getattr(cls, name) is getattr(object, name) for name in hooks)
    modules = [getattr(base, "__module__", "builtins") for base in cls.__mro__[:-1]]
    return "builtins" not in modules and has_default_pickling and hasattr(value, "__dict__")


def _is_native(value: Any) -> bool:
    """Whether it wraps a C or C++ object, through SWIG, pybind11 or nanobind."""
    cls = type(value)
    return hasattr(cls, "thisown") or type(cls).__name__.startswith(("pybind11_type", "nb_type"))


def _identity(value: Any) -> Any:
    """SWIG makes a new proxy at each access, so only the address shows a cycle."""
    return (type(value), int(value.this)) if hasattr(type(value), "thisown") else id(value)


def _are_plainly_equal(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, np.ndarray):
        is_alike = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        return is_alike and ours.tobytes() == theirs.tobytes()
    if isinstance(ours, int | float | str | bytes | set | frozenset):
        return bool(ours == theirs)
    return type(ours).__name__ in _SKIPPED_TYPES

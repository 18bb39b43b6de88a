"""Users' own values, such as env arguments, in the form that config.yaml stores.

A value either comes back equal and of the same type, or is replaced by a placeholder that has
the name of its type and a fingerprint of its contents.
"""

import contextlib
import dataclasses
import enum
import hashlib
import re
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from paceline.settings.names import UNSTORED
from paceline.settings.yaml_format import DEFAULT_FACTORIES

MAX_DEPTH = 32
"""Deeper values are not stored, which also ends the search of one that contains itself."""

_SCALARS = {str, bytes, int, float, bool, type(None), type(Path())}
_NUMPY_SCALARS = {np.dtype(code).type for code in "?bBhHiIlLqQefdSU"}
_FINGERPRINT = re.compile(rf"({UNSTORED}\w+) ([0-9a-f]{{12}})>")


def storable(value: Any, depth: int = 0) -> Any:
    """A copy of `value`, with a placeholder for each part that YAML could not give back."""
    kind = type(value)
    if kind in _SCALARS or kind in _NUMPY_SCALARS:
        return value
    if depth < MAX_DEPTH and kind in (list, tuple):
        return kind(storable(item, depth + 1) for item in value)
    if depth < MAX_DEPTH and isinstance(value, tuple) and hasattr(value, "_fields"):
        return kind._make(storable(item, depth + 1) for item in value)
    if depth < MAX_DEPTH and _is_storable_dict(value):
        copied = value.copy()  # Of the same type, and with the same default factory.
        for key, item in value.items():
            copied[key] = storable(item, depth + 1)
        return copied
    if kind in (set, frozenset) and all(map(_is_storable_key, value)):
        return kind(value)
    return f"{UNSTORED}{kind.__name__} {fingerprint(value)}>"


def fingerprint(value: Any) -> str:
    """The same in every process. Of an object that is not data, it covers only the type."""
    sha, seen = hashlib.sha256(), dict[int, Any]()
    unvisited = [value]
    while unvisited:
        item = unvisited.pop()
        if type(item) in _SCALARS:
            sha.update(ascii(item).encode())
        elif id(item) not in seen:
            parts = _parts(item)
            sha.update(f"{type(item).__name__} {len(parts)}".encode())
            if isinstance(item, Mapping | list):  # Only these can contain themselves.
                seen[id(item)] = item
            for part in parts:
                if isinstance(part, memoryview):
                    sha.update(part)
                else:
                    unvisited.append(part)
    return sha.hexdigest()[:12]


def fingerprints(value: Any) -> list[str]:
    """Those of the placeholders in a stored value."""
    return [digits for _, digits in _FINGERPRINT.findall(repr(value))]


def matches(stored: Any, given: Any) -> bool:
    """Whether `given` would be stored as `stored`, whatever the fingerprints say."""
    forms = storable(given), _simplified(given, kept_keys=int), _simplified(given, kept_keys=str)
    return _comparable(stored) in map(_comparable, forms)


def _is_storable_dict(value: Any) -> bool:
    if type(value) is defaultdict:
        is_known = value.default_factory in DEFAULT_FACTORIES.values()
    else:
        is_known = type(value) in (dict, OrderedDict, Counter)
    return is_known and all(map(_is_storable_key, value))


def _is_storable_key(key: Any) -> bool:
    if type(key) in (tuple, frozenset):
        return all(map(_is_storable_key, key))
    return type(key) in _SCALARS or type(key) in _NUMPY_SCALARS


def _parts(value: Any) -> list[Any]:
    if type(value).__module__.startswith("pandas") and hasattr(value, "index"):
        import pandas

        with contextlib.suppress(TypeError):  # Cells such as lists have no hash.
            hashes = pandas.util.hash_pandas_object(value).array
            return [list(getattr(value, "columns", ())), hashes]
    if isinstance(value, type) or (callable(value) and hasattr(value, "__qualname__")):
        return [value.__qualname__]
    if hasattr(value, "__array__"):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # Such as on a GPU.
            array = np.ascontiguousarray(value)
            flat = array.reshape(-1)
            contents = flat.tolist() if array.dtype.hasobject else flat.view(np.uint8).data
            return [str(array.dtype), array.shape, contents]
    if isinstance(value, enum.Enum):
        return [value.name]
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(map(fingerprint, value))
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return [repr(value)] if isinstance(value, str | int | float | complex | range) else []


def _comparable(value: Any) -> Any:
    """Without fingerprints, and with NaN equal to itself."""
    if isinstance(value, Mapping):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_comparable, value))
    if isinstance(value, str):
        return _FINGERPRINT.sub(r"\1>", value)
    return value if value == value else ("nan",)


def _simplified(value: Any, kept_keys: type, depth: int = 0) -> Any:
    """As the first release stored it: other keys became text, and there were fewer types."""
    if depth < MAX_DEPTH and isinstance(value, Mapping):
        return {
            key if isinstance(key, kept_keys) else str(key): _simplified(item, kept_keys, depth + 1)
            for key, item in value.items()
        }
    if depth < MAX_DEPTH and isinstance(value, list | tuple):
        items = [_simplified(item, kept_keys, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    value = value.item() if isinstance(value, np.generic) else value
    return value if type(value) in _SCALARS - {bytes} else f"{UNSTORED}{type(value).__name__}>"

"""Converts the columns of a file that states no spaces to arrays that fit an env's spaces."""

import contextlib
from dataclasses import replace
from typing import Any

import numpy as np

from paceline.core.rows import Array
from paceline.core.spaces import Space

_MAX_GUESSED_CHOICES = 10_000
_MAX_DEPTH = 8


class ColumnError(ValueError):
    """Says which column is wrong, and how."""


def numeric(name: str, values: Any) -> Array:
    try:
        array = np.asarray(values)
    except (ValueError, OverflowError):
        raise ColumnError(f"{name} has rows of different shapes") from None
    if array.dtype.kind not in "fiub":
        raise ColumnError(f"{name} holds something other than numbers")
    return array


def shaped(name: str, values: Any, count: int, shape: tuple[int, ...]) -> Array:
    """[count, *shape]. Axes of size 1 may be missing or extra."""
    array = numeric(name, values)
    if not array.ndim or len(array) != count:
        found = len(array) if array.ndim else 1
        raise ColumnError(f"{name} has {found:,} rows, and rewards {count:,}")
    if [n for n in array.shape[1:] if n != 1] != [n for n in shape if n != 1]:
        raise ColumnError(f"each of {name} has shape {array.shape[1:]}, and {shape} is needed")
    return array.reshape(count, *shape)


def as_floats(name: str, array: Array) -> Array:
    if not (is_finite := np.abs(array.astype(np.float64)) < 3e38).all():
        raise ColumnError(f"{name} is not finite in row {np.argwhere(~is_finite)[0, 0] + 1:,}")
    return array.astype(np.float32)


def leaves(name: str, values: Any, space: Space, count: int) -> list[Array]:
    """[count, *shape] for each array of `space`."""
    may_be_flat = space.kind != "Box" and name != "actions"
    if may_be_flat and (flat := _as_flattened(values, space, count)) is not None:
        values = _unflattened(flat, space)
    if not space.children:
        return [_checked(name, shaped(name, values, count, space.shape), space)]
    parts = ((f"{name}.{key}", _child(name, values, key), child) for key, child in space.children)
    return [array for part in parts for array in leaves(*part, count)]


def guess_space(
    values: Any, known: Space | None, is_action: bool, depth: int = _MAX_DEPTH
) -> Space:
    """For actions, the bounds of `known`, from earlier batches, are widened to hold `values`."""
    first = values[0] if isinstance(values, list) and values else values
    if isinstance(first, dict | tuple) and first and depth:
        earlier = dict(known.children) if known else {}
        children = tuple(
            (key, guess_space(_child("it", values, key), earlier.get(key), is_action, depth - 1))
            for key in (sorted(first, key=str) if isinstance(first, dict) else range(len(first)))
        )
        return Space("Dict" if isinstance(first, dict) else "Tuple", children=children)
    name = "actions" if is_action else "obs"
    if not (array := numeric(name, values)).ndim or not array.size:
        raise ColumnError(f"{name} is empty")
    box = Space("Box", array.shape[1:], "uint8" if array.dtype == np.uint8 else "float32")
    if not is_action:
        return box
    flat = as_floats(name, array).reshape(len(array), -1).astype(np.float64)
    if known is not None and len(known.low) == flat.shape[1]:
        flat = np.vstack([flat, known.low, known.high])
    low, high = (tuple(x.tolist()) for x in (flat.min(axis=0), flat.max(axis=0)))
    if array.dtype.kind == "f" or (known and known.kind == "Box"):
        # Real bounds are mostly round and symmetric, so round the largest action up to two digits.
        reach = np.maximum(np.abs(flat).max(axis=0), 1e-6)
        unit = 10 ** np.floor(np.log10(reach)) / 10
        high = tuple((np.ceil(reach / unit - 1e-4) * unit).astype(np.float32).tolist())
        low = tuple(-x if least < 0 else 0.0 for x, least in zip(high, low, strict=True))
        return replace(box, dtype="float32", low=low, high=high)
    if max(high) > _MAX_GUESSED_CHOICES:
        raise ColumnError(f"{name} holds {max(high):g}, so its space cannot be guessed")
    kind: Any = "MultiDiscrete" if box.shape else "Discrete"
    return Space(kind, box.shape, "int64", (0.0,) * len(low), tuple(max(0.0, x) for x in high))


def are_whole(values: Any) -> bool:
    """Whether all are whole numbers. False for a dict or tuple of columns."""
    try:
        array = numeric("", values)
    except ColumnError:
        return False
    return array.dtype.kind != "f" or bool((array == np.floor(array)).all())


def with_unit_bounds(space: Space) -> Space:
    """Each Box in `space` as [-1, 1], which is all that is known of normalised actions."""
    if space.kind == "Box":
        return replace(space, low=(-1.0,) * space.size, high=(1.0,) * space.size)
    return replace(space, children=tuple((k, with_unit_bounds(x)) for k, x in space.children))


def _child(name: str, values: Any, key: Any) -> Any:
    """One part of a column that is a dict or tuple of columns, or a list of dicts or tuples."""
    with contextlib.suppress(LookupError, TypeError):
        if isinstance(values, list):
            return [row[key] for row in values]
        if isinstance(values, dict | tuple):
            return values[key]
    raise ColumnError(f"{name} has no part {key!r}")


def _checked(name: str, array: Array, leaf: Space) -> Array:
    floats = as_floats(name, array) if array.dtype != np.uint8 else array
    if leaf.kind in ("Box", "Sequence") and leaf.dtype not in ("uint8", "bool"):
        return floats
    low, high = (np.reshape(x, leaf.shape) for x in (leaf.low, leaf.high)) if leaf.low else (0, 255)
    if not (fits := (array >= low) & (array <= high) & (floats == np.floor(floats))).all():
        at = np.argwhere(~fits)[0]
        raise ColumnError(f"{name} holds {array[*at]} in row {at[0] + 1:,}, which is not in {leaf}")
    return array


def _flat_size(space: Space) -> int:
    return sum(sum(x.choices) if x.is_categorical else x.size for _, x in space.leaves())


def _as_flattened(values: Any, space: Space, count: int) -> Array | None:
    """[count, flat size] if RLlib has stored them flattened, with categories one-hot. Else None."""
    try:
        array = numeric("", values) if isinstance(values, list | np.ndarray) else None
    except ColumnError:
        return None
    is_flat = array is not None and array.shape == (count, _flat_size(space))
    return array if is_flat and (space.children or _flat_size(space) != space.size) else None


def _unflattened(flat: Array, space: Space) -> Any:
    arrays, rest = [], flat
    for _, leaf in space.leaves():
        part, rest = np.split(rest, [_flat_size(leaf)], axis=1)
        if leaf.is_categorical:
            one_hots = np.split(part, np.cumsum(leaf.choices)[:-1], axis=1)
            part = np.stack([x.argmax(axis=1) for x in one_hots], axis=1) + leaf.low
        arrays.append(part.reshape(len(flat), *leaf.shape))
    return space.assemble(iter(arrays))

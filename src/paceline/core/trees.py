"""Observations, masks and actions as envs have them: arrays, inside dicts and tuples."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from paceline.errors import InputError


def copy(tree: Any) -> Any:
    if isinstance(tree, np.ndarray):
        return tree.copy()
    if isinstance(tree, Mapping):
        return {key: copy(value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        return tuple(map(copy, tree))
    return np.array(np.asarray(tree)) if hasattr(tree, "__array__") else tree


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, Mapping):
        tree = [tree[key] for key in sorted(tree, key=str)]
    if isinstance(tree, tuple | list):
        for part in tree:
            yield from leaves(part)
    else:
        yield tree


def are_equal(first: Any, second: Any) -> bool:
    ours, theirs = list(leaves(first)), list(leaves(second))
    return len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs))


def unbatch(tree: Any, name: str, count: int | None = None) -> list[Any]:
    """One item for each env, from a list, or from a batch as Gymnasium's vector envs make them."""
    if tree is None and count is not None:
        return [None] * count
    try:
        items = _unbatch(tree)
    except (TypeError, ValueError):
        items = []
    if not items or len(items) != (count or len(items)):
        raise InputError(f"{name} should have one entry for each of {count or 'the'} envs.")
    return items


def batch(items: Sequence[Any]) -> Any:
    """The inverse of `unbatch`."""
    if isinstance(first := items[0], Mapping):
        return {key: batch([item[key] for item in items]) for key in first}
    if isinstance(first, tuple):
        return tuple(batch(column) for column in zip(*items, strict=True))
    return np.array(items)


def _unbatch(tree: Any) -> list[Any]:
    if isinstance(tree, Mapping):
        rows = zip(*map(_unbatch, tree.values()), strict=True)
        return [dict(zip(tree, row, strict=True)) for row in rows]
    if isinstance(tree, tuple) and not np.isscalar(tree[0] if tree else 0):
        return list(zip(*map(_unbatch, tree), strict=True))
    return list(tree)

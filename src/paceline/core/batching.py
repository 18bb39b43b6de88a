"""Fixed-size blocks, so that compiled code sees one shape whatever the number of rows."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from paceline.core.rows import Array

Outputs = TypeVar("Outputs", bound=tuple[Any, ...])


def in_blocks(function: Callable[..., Outputs], size: int, count: int, *inputs: Any) -> Outputs:
    """Call `function` on `size` rows at a time, and join the named tuples that it returns.

    `inputs` are arrays, or dicts or named tuples of arrays, with `count` >= 1 rows each.
    """
    if count == size:
        return function(*inputs)
    blocks = []
    for start in range(0, count, size):
        rows = np.minimum(np.arange(start, start + size), count - 1)  # Pads with the last row.
        blocks.append(function(*(select(tree, rows) for tree in inputs)))
    columns = zip(*blocks, strict=True)
    joined = (np.concatenate(x)[:count] if np.ndim(x[0]) else x[0] for x in columns)
    return type(blocks[0])(*joined)


def select(tree: Any, rows: Array) -> Any:
    """Index every array in `tree` with `rows`."""
    if tree is None:
        return None
    if isinstance(tree, np.ndarray):
        return tree.take(rows, axis=0)
    if isinstance(tree, Mapping):
        return {key: select(value, rows) for key, value in tree.items()}
    return type(tree)(*(select(value, rows) for value in tree))

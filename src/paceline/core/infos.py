"""An episode's last `info`, as it travels from an env to the trainer."""

import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

Info = dict[Any, Any]

SUCCESS = "is_success"
_MAX_DEPTH = 6
_PLAIN = {bool, int, float, str, bytes, type(None)}


class Ending(NamedTuple):
    """Identifies the last row of an episode."""

    behaviour: str
    round: int
    env: int
    agent: int


def shift_rounds(infos: Mapping[Ending, Info], by: int) -> dict[Ending, Info]:
    return {ending._replace(round=ending.round + by): info for ending, info in infos.items()}


def plain(value: Any, depth: int = _MAX_DEPTH) -> Any:
    """A copy that the trainer can unpickle without the env's code. Other objects become text."""
    if type(value) in _PLAIN:
        return value
    if depth and isinstance(value, Mapping):
        return {plain(key, 1): plain(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list | tuple):
        items = [plain(item, depth - 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return np.array(value) if value.ndim else value.item()
    if callable(getattr(value, "tolist", None)) and depth:  # Such as a PyTorch tensor.
        return plain(value.tolist(), depth - 1)
    return reprlib.repr(value)


def is_success(info: Info) -> bool:
    """The value may be a bool, a number or text, alone or in a list or an array."""
    if (value := info.get(SUCCESS)) is None or isinstance(value, bool):
        return bool(value)
    if isinstance(value, list | tuple | np.ndarray):
        return bool(len(value)) and all(is_success({SUCCESS: plain(x)}) for x in value)
    return value > 0 if isinstance(value, int | float) else str(value).lower() == "true"

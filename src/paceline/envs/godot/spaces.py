"""An agent's spaces as the plugin declares them, and its observations as arrays.

Keys stay in the game's order, which is the order of the actions in an exported model.
"""

import math
import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np

from paceline.core.rows import Array
from paceline.core.spaces import Space
from paceline.errors import InputError

_MAX_ELEMENTS, _MAX_ACTIONS = 2**26, 2**20
_MAX_CHANNELS = 4


def observation_space(declared: Any) -> Space:
    example = '{"obs": {"space": "box", "size": [4]}}'
    return _dict_space(declared, _observation_leaf, "get_obs_space", example)


def action_space(declared: Any) -> Space:
    example = '{"move": {"action_type": "continuous", "size": 2}}'
    return _dict_space(declared, _action_leaf, "get_action_space", example)


def read_observation(space: Space, sent: Any) -> dict[Any, Array]:
    """An image comes out as [channels, height, width]."""
    obs = {}
    for key, leaf in space.children:
        if not isinstance(sent, dict) or key not in sent:
            raise InputError(f"get_obs returned {reprlib.repr(sent)}. It needs the key {key!r}.")
        obs[key] = (_image if leaf.dtype == "uint8" else _numbers)(str(key), leaf, sent[key])
    return obs


def _dict_space(
    declared: Any, leaf: Callable[[str, Any], Space], method: str, example: str
) -> Space:
    try:
        children = tuple((key, leaf(key, entry)) for key, entry in declared.items())
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
        children = ()
    if not children:
        raise InputError(
            f"{method} returned {str(declared)[:200]}, which has an unknown kind or an impossible "
            f"size. Return a dictionary such as {example}."
        )
    return Space("Dict", children=children)


def _observation_leaf(key: str, entry: Any) -> Space:
    shape = _shape(entry["size"], _MAX_ELEMENTS)
    if entry["space"] == "discrete":
        return _discrete(*shape)
    if entry["space"] != "box":
        raise ValueError
    if "2d" not in key or len(shape) != 3:
        return Space("Box", shape, "float32")  # The game does not keep to any bounds.
    if shape[0] > _MAX_CHANNELS >= shape[2]:  # As older cameras declare it.
        shape = shape[2], *shape[:2]
    return Space("Box", shape, "uint8", has_channels_first=True)


def _action_leaf(key: str, entry: Any) -> Space:
    (size,) = _shape(entry["size"], _MAX_ACTIONS)
    if entry["action_type"] == "discrete":
        return _discrete(size)
    if entry["action_type"] != "continuous":
        raise ValueError
    return Space("Box", (size,), "float32", (-1.0,) * size, (1.0,) * size)


def _shape(size: Any, most: int) -> tuple[int, ...]:
    sizes = size if isinstance(size, list) else [size]
    if any(n != int(n) or n < 1 for n in sizes) or math.prod(sizes) > most:
        raise ValueError
    return tuple(map(int, sizes))


def _discrete(choices: int) -> Space:
    return Space("Discrete", (), "int64", (0.0,), (choices - 1.0,))


def _numbers(key: str, leaf: Space, sent: Any) -> Array:
    """The game sends NaN as null, which NumPy reads as NaN again."""
    try:
        values = np.array(sent, np.float64)
    except (TypeError, ValueError, OverflowError):
        raise InputError(
            f"The observation {key!r} is {reprlib.repr(sent)}. Return an array of numbers, with "
            "each vector as its separate x, y and z."
        ) from None
    if values.size != leaf.size:
        raise InputError(
            f"The observation {key!r} has {values.size} values, and get_obs_space declared "
            f"{leaf.size}. Return the same number each time."
        )
    return values.reshape(leaf.shape)


def _image(key: str, leaf: Space, sent: Any) -> Array:
    """Whatever a camera declares, its bytes are in the order [height, width, channels]."""
    channels, *sides = leaf.shape
    try:
        return (
            np.frombuffer(bytes.fromhex(sent), np.uint8)
            .reshape(*sides, channels)
            .transpose(2, 0, 1)
        )
    except (TypeError, ValueError):
        raise InputError(
            f"The image {key!r} is {reprlib.repr(sent)}, and should be {leaf.size:,} bytes as hex "
            "text. A camera draws nothing without a window: set show_window=true."
        ) from None

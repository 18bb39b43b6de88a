"""Random numbers as a hash of their keys. NumPy and JAX arrays give the same ones.

`jax.random` would take longer on the CPU than a small network does.
"""

from typing import Any

import numpy as np


def uniform_noise(keys: Any, size: int) -> Any:
    """[N, 2] uint32 -> [N, size], strictly between 0 and 1. Each row depends on its own key."""
    columns = mix(np.arange(1, size + 1, dtype=np.uint32))
    bits = mix(mix(mix(keys[:, :1]) ^ keys[:, 1:]) + columns)
    return ((bits >> 9).astype(np.float32) + 0.5) / 2**23


def hold_keys(keys: Any, steps: int) -> Any:
    """Keys that change only every `steps` decisions. [N, 2] uint32; column 0 counts decisions."""
    return keys if steps == 1 else keys // np.array([steps, 1], np.uint32)


def mix(x: Any) -> Any:
    """MurmurHash3's finaliser: flipping any input bit flips each output bit half of the time."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def as_pairs(keys: Any) -> Any:
    """[...] uint64 -> [N, 2] uint32"""
    return keys.view(np.uint32).reshape(-1, 2)

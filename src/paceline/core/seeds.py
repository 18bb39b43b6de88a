"""Every random number in a run is derived from the run's seed through `derive`."""

import hashlib

import numpy as np


def derive(seed: int, *path: str | int) -> int:
    """A 64-bit seed for the purpose named by `path`, independent of all others."""
    text = "/".join(map(str, (seed, *path)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def generator(seed: int, *path: str | int) -> np.random.Generator:
    return np.random.default_rng(derive(seed, *path))

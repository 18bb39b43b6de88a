"""Telling saved weights that work from those that a diverging run has ruined.

The loss turns NaN some updates after the damage is done, so finite weights may be ruined too.
"""

import contextlib

import numpy as np

from paceline import algos
from paceline.core import archive
from paceline.core.archive import Archive, DamagedError
from paceline.runs import loading
from paceline.runs.checkpoints import Checkpoints

MAX_WEIGHT = 1000.0
"""A built-in network's weights start below about 1, and a step of Adam moves one by about `lr`."""


def has_diverged(state: Archive) -> bool:
    """Whether any agent in it has. The arrays of a user's own algorithm are judged by NaN alone."""
    for saved in loading.unpack(state).values():
        is_built_in = saved.header["agent"]["algo"] in algos.CLASS_NAMES
        for name, array in saved.arrays.items():
            if array.dtype.kind != "f" or not array.size:
                continue
            limit = MAX_WEIGHT if is_built_in and name.startswith("weights/") else np.inf
            if not np.abs(array).max() <= limit:
                return True
    return False


def newest_working(store: Checkpoints) -> int | None:
    """The step of the newest checkpoint that is neither diverged nor damaged."""
    for step in reversed(store.steps()):
        with contextlib.suppress(DamagedError):
            if not has_diverged(archive.read(store.path(step))):
                return step
    return None

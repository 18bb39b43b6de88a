"""The units of RLlib's continuous actions: the env's own, or normalised to [-1, 1].

A file does not state which. A policy with RLlib's default `normalize_actions` writes normalised
ones, before clipping, and a script usually writes the env's.
"""

import numpy as np

from paceline.core.rows import Array
from paceline.core.spaces import Space
from paceline.datasets.columns import ColumnError

_MIN_ROWS_TO_JUDGE = 10
_OPTION = "actions_in_input_normalized"


def in_env_units(actions: Array, leaf: Space, are_normalized: bool | None) -> Array:
    """`actions` is [steps, *leaf.shape], for the whole of a file."""
    if leaf.kind != "Box" or not leaf.low:
        return actions
    flat = actions.reshape(len(actions), -1)
    low, high = np.array(leaf.low), np.array(leaf.high)
    if are_normalized:  # No range check: a Gaussian policy's samples may lie far beyond [-1, 1].
        if _is_scaled(leaf):
            flat = low + (flat.astype(np.float64) + 1) * (high - low) / 2
        return flat.reshape(actions.shape)
    slack = (high - low) / 2  # RLlib stores actions before it clips them.
    is_far = (flat < low - slack) | (flat > high + slack)
    if len(flat) >= _MIN_ROWS_TO_JUDGE and is_far.mean() > 0.5:
        hint = f" (set {_OPTION} if they are normalised to [-1, 1])" if _is_scaled(leaf) else ""
        raise ColumnError(f"most actions are far outside {leaf}{hint}")
    return actions


def ambiguity(arrays: list[Array], space: Space, is_from_policy: bool) -> str | None:
    """A warning that the units are in doubt, or None if they are certain or make no difference.

    Normalised actions exceed [-1, 1] only as a policy's unclipped samples. So if a file holds no
    policy outputs, actions beyond [-1, 1] and within the env's bounds must be in the env's units.
    """
    leaves = zip(arrays, space.leaves(), strict=True)
    scaled = [(x.reshape(len(x), -1), leaf) for x, (_, leaf) in leaves if _is_scaled(leaf)]
    exceeds_one = any((np.abs(x) > 1).any() for x, _ in scaled)
    fits = all((x == x.clip(*np.array([s.low, s.high], np.float32))).all() for x, s in scaled)
    if not scaled or (exceeds_one and fits and not is_from_policy):
        return None
    return (
        f"Its actions are read in the env's units, as {space}, but they may be normalised to "
        f"[-1, 1], as RLlib's PPO and SAC write them. Set {_OPTION} to true if they are, or "
        "to false if not."
    )


def _is_scaled(leaf: Space) -> bool:
    """Whether normalising changes it. RLlib scales only a float Box with all its bounds finite."""
    is_bounded = bool(leaf.low) and bool(np.isfinite([leaf.low, leaf.high]).all())
    is_unit = {*leaf.low} == {-1} and {*leaf.high} == {1}
    return leaf.kind == "Box" and leaf.dtype.startswith("float") and is_bounded and not is_unit

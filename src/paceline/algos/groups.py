"""Who was in an agent's group at each of its steps, and what the group earned. Pure NumPy.

N steps have 2N observations: number n is the one that step n began from, and N + n the one that it
led to. Members may come, go and decide at different times, so each is seen as it last reported.
"""

from typing import NamedTuple

import numpy as np

from paceline.data.ring import Whereabouts
from paceline.data.rows import Array, Status

NOBODY = -1


class Company(NamedTuple):
    now: Array
    """[N, size]. The observations of the members as the step began, the agent's own first."""
    later: Array
    """[N, size]. The same when it ended. An agent that has terminated is not among them."""
    reward: Array
    """[N, streams], summed over the group while the step lasted."""


def company(steps: Whereabouts, continues: Array, rewards: Array, size: int) -> Company:
    """A group larger than `size` is seen only in part, but is paid in full."""
    # Two instants for each round: endings come first, and then any new episodes begin.
    ranks = np.unique([steps.first_round, steps.last_round], return_inverse=True)[1].reshape(2, -1)
    began, ended = 2 * ranks[0] + steps.is_first, 2 * ranks[1]
    span, seats = int(ended.max()) + 2, int(steps.agent.max()) + 1
    seat = steps.env.astype(np.int64) * seats + steps.agent
    # An agent without a group is a group of one.
    pairs = np.stack([steps.env, np.where(steps.group, steps.group, -1 - steps.agent)])
    group = np.unique(pairs, axis=1, return_inverse=True)[1].ravel()

    # An observation stands until the next. The last of a chain does too, if the agent plays on.
    stands = np.flatnonzero(np.append(np.ones_like(continues), ~continues))
    stands = stands[(stands < len(seat)) | (np.tile(steps.status, 2)[stands] != Status.TERMINATED)]
    since = np.tile(seat, 2) * span + np.append(began, ended)
    until = np.tile(seat, 2) * span + np.append(ended, np.where(steps.is_open, span, ended + 1))
    stands = stands[np.argsort(since[stands])]

    def members(instant: Array) -> Array:
        others = (seat - steps.agent)[:, None] + np.arange(seats)
        asked = others * span + instant[:, None]  # [N, seats]
        found = stands[np.searchsorted(since[stands], asked, side="right") - 1]
        is_there = (since[found] <= asked) & (asked < until[found])
        is_there &= np.tile(group, 2)[found] == group[:, None]
        rank = np.where(is_there, others != seat[:, None], 2)
        order = np.argsort(rank, axis=1, kind="stable")[:, :size]
        chosen = np.take_along_axis(np.where(is_there, found, NOBODY), order, axis=1)
        return np.pad(chosen, [(0, 0), (0, size - chosen.shape[1])], constant_values=NOBODY)

    paid_at = group * span + ended
    order = np.argsort(paid_at, kind="stable")
    totals = np.cumsum(np.pad(rewards[order], [(1, 0), (0, 0)]), axis=0, dtype=np.float64)
    before, after = (
        totals[np.searchsorted(paid_at[order], group * span + instant, side="right")]
        for instant in (began, ended)
    )
    goes_on = continues | steps.is_open
    return Company(
        members(began | 1), members(ended + goes_on), (after - before).astype(np.float32)
    )

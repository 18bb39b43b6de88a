"""Who was in an agent's group at each of its steps, and what the group earned. Pure NumPy.

N steps have 2N observations: number n is the one that step n began from, and N + n the one that it
led to. Members may come, go and decide at different times, so each is seen as it last reported.
"""

from typing import NamedTuple

import numpy as np

from paceline.core.rows import Array, Status
from paceline.replay.storage import StepOrigins

NOBODY = -1


class Company(NamedTuple):
    now: Array
    """[N, size]. The observations of the members as the step began, the agent's own first."""
    later: Array
    """[N, size]. The same when it ended. An agent that has terminated is not among them."""


def company(steps: StepOrigins, continues: Array, size: int) -> Company:
    """A group larger than `size` is seen only in part."""
    began, ended, span = _instants(steps)
    seats, group = int(steps.agent.max()) + 1, _groups(steps)
    seat = steps.env.astype(np.int64) * seats + steps.agent

    # An observation stands until the next. The last of a chain does too, if the agent plays on.
    is_last = ~continues & (steps.status != Status.TERMINATED)
    stands = np.flatnonzero(np.append(np.ones_like(continues), is_last))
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

    return Company(members(began | 1), members(ended + (continues | steps.is_open)))


def earnings(steps: StepOrigins, rewards: Array) -> Array:
    """[N, streams]: the sum of the rewards that each step's group got while it lasted."""
    began, ended, span = _instants(steps)
    origin = _groups(steps) * span
    order = np.argsort(origin + ended, kind="stable")
    totals = np.cumsum(np.pad(rewards[order], [(1, 0), (0, 0)]), axis=0, dtype=np.float64)
    before, after = (
        totals[np.searchsorted((origin + ended)[order], origin + instant, side="right")]
        for instant in (began, ended)
    )
    return np.asarray(after - before, np.float32)


def _instants(steps: StepOrigins) -> tuple[Array, Array, int]:
    """When each step began and ended, and a bound on those.

    A round has two instants: endings come first, and then any new episodes begin.
    """
    ranks = np.unique([steps.first_round, steps.last_round], return_inverse=True)[1].reshape(2, -1)
    return 2 * ranks[0] + steps.is_first, 2 * ranks[1], 2 * int(ranks.max()) + 2


def _groups(steps: StepOrigins) -> Array:
    """Numbered across all envs. An agent without a group is a group of one."""
    own = np.where(steps.group, steps.group, -1 - steps.agent)
    return np.asarray(np.unique((steps.env.astype(np.int64) << 32) + own, return_inverse=True)[1])

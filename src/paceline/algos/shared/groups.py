"""The members of an agent's group at each of its steps, and the group's reward. Pure NumPy.

N steps have 2N observations: index n is step n's `obs`, and N + n is its `next_obs`. Members may
join, leave and act at different times, so each is represented by its latest observation.
"""

from typing import NamedTuple

import numpy as np

from paceline.core.rows import Array, Status
from paceline.replay.storage import StepOrigins

NOBODY = -1


class GroupIndices(NamedTuple):
    now: Array
    """[N, size]. The members' observation indices when the step began, the agent's own first."""
    later: Array
    """[N, size]. The same when it ended, without agents that have terminated. NOBODY pads."""


def group_members(steps: StepOrigins, continues: Array, size: int) -> GroupIndices:
    """A group larger than `size` is cut to that many members."""
    began, ended, span = _times(steps)
    slots, group = int(steps.agent.max()) + 1, _groups(steps)
    slot = steps.env.astype(np.int64) * slots + steps.agent

    # An observation is current until the agent's next. So is its last, if the agent plays on.
    is_last = ~continues & (steps.status != Status.TERMINATED)
    current = np.flatnonzero(np.append(np.ones_like(continues), is_last))
    since = np.tile(slot, 2) * span + np.append(began, ended)
    until = np.tile(slot, 2) * span + np.append(ended, np.where(steps.is_open, span, ended + 1))
    current = current[np.argsort(since[current])]

    def members(time: Array) -> Array:
        others = (slot - steps.agent)[:, None] + np.arange(slots)
        asked = others * span + time[:, None]  # [N, slots]
        found = current[np.searchsorted(since[current], asked, side="right") - 1]
        is_there = (since[found] <= asked) & (asked < until[found])
        is_there &= np.tile(group, 2)[found] == group[:, None]
        rank = np.where(is_there, others != slot[:, None], 2)
        order = np.argsort(rank, axis=1, kind="stable")[:, :size]
        chosen = np.take_along_axis(np.where(is_there, found, NOBODY), order, axis=1)
        return np.pad(chosen, [(0, 0), (0, size - chosen.shape[1])], constant_values=NOBODY)

    return GroupIndices(members(began | 1), members(ended + (continues | steps.is_open)))


def group_reward_sums(steps: StepOrigins, rewards: Array) -> Array:
    """[N, streams]: the sum of the rewards that each step's group received during the step."""
    began, ended, span = _times(steps)
    origin = _groups(steps) * span
    order = np.argsort(origin + ended, kind="stable")
    totals = np.cumsum(np.pad(rewards[order], [(1, 0), (0, 0)]), axis=0, dtype=np.float64)
    times = (origin + ended)[order]
    before, after = totals[np.searchsorted(times, [origin + began, origin + ended], side="right")]
    return np.asarray(after - before, np.float32)


def _times(steps: StepOrigins) -> tuple[Array, Array, int]:
    """The times at which each step began and ended, and an upper bound on those.

    Round r has two times: steps end at 2r, and new episodes begin at 2r + 1.
    """
    ranks = np.unique([steps.first_round, steps.last_round], return_inverse=True)[1].reshape(2, -1)
    return 2 * ranks[0] + steps.is_first, 2 * ranks[1], 2 * int(ranks.max()) + 2


def _groups(steps: StepOrigins) -> Array:
    """Numbered across all envs. An agent without a group is a group of one."""
    own = np.where(steps.group, steps.group, -1 - steps.agent)
    return np.asarray(np.unique((steps.env.astype(np.int64) << 32) + own, return_inverse=True)[1])

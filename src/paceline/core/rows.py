"""The step format: one record for each agent that needs an action or has just ended.

Rows are NumPy records, so that shared memory, segments and replay all hold the same bytes.
A row (`Spec.row_dtype`) has:

    env, agent    whose row it is. `agent` is a slot below `max_agents`, reused once it is free
    group, team   the agents that share its rewards, and its team in self-play; 0 for none
    reward        [streams], received since this agent's previous row
    group_reward  the part of that which every member of the group gets alike
    status        see `Status`
    mask          [sum(branches)], true where a discrete choice is allowed
    obs...        one field for each array of the observation

A decision (`Spec.decision_dtype`) is what led to the row with the same index: the `action`,
its `log_prob`, and the policy's `memory` afterwards, which are zeros for a first row. It also has
the `round` in which the row arrived, the same for rows of one env that arrived together.

A step is therefore a row with the same agent's previous row. Each observation is held once.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.core.specs import Spec
from paceline.errors import InputError

Array = NDArray[Any]
Records = NDArray[np.void]
Observations = dict[str, Array]


class Status:
    """Where a row stands in its episode. Plain integers, since NumPy is slow with enums."""

    FIRST: Final = 0
    MIDDLE: Final = 1
    TERMINATED: Final = 2
    """The episode ended, so the observation's value is zero."""
    TRUNCATED: Final = 3
    """Cut short, so the value is bootstrapped from this final observation."""
    LOST: Final = 4
    """An env failure ended the episode. The row is blank, and the one before it bootstraps."""

    @classmethod
    def after(cls, terminated: Any, truncated: Any) -> int:
        return cls.TERMINATED if terminated else cls.TRUNCATED if truncated else cls.MIDDLE


class Segment(NamedTuple):
    """One behaviour's experience over some rounds, in order of round and then of env."""

    rows: Records
    decisions: Records

    @classmethod
    def join(cls, parts: Sequence["Segment"]) -> "Segment":
        return cls(*(join(column) for column in zip(*parts, strict=True)))

    @classmethod
    def merge(cls, parts: Sequence["Segment"]) -> "Segment":
        """Join and sort by round, then env. Each env's rows must already be in order."""
        whole = cls.join(parts)
        order = np.lexsort((whole.rows["env"], whole.decisions["round"]))
        if (order[1:] > order[:-1]).all():
            return whole
        return cls(*(column.take(order) for column in whole))


def needs_action(rows: Records) -> NDArray[np.bool_]:
    status: Array = rows["status"]
    return status <= Status.MIDDLE


def completes_step(rows: Records) -> NDArray[np.bool_]:
    status: Array = rows["status"]
    return (status >= Status.MIDDLE) & (status <= Status.TRUNCATED)


def are_all_middle(rows: Records) -> bool:
    """Whether no episode began or ended, as is usual. Faster than either test above."""
    return rows["status"].tobytes().count(Status.MIDDLE) == len(rows)


def settle_masks(rows: Records, spec: Spec) -> None:
    """Refuse a mask that allows nothing. An episode's last row may have one, which is lifted."""
    if rows["mask"].all():
        return
    is_stuck = ~np.logical_or.reduceat(rows["mask"], spec.branch_starts, axis=1).all(axis=1)
    if (is_stuck & needs_action(rows)).any():
        raise InputError("A mask forbids every action. Allow one, or end the episode.")
    rows["mask"][is_stuck] = True


def input_names(rows: Records) -> list[str]:
    return [name for name in rows.dtype.names or () if name.startswith("obs")]


def observations(rows: Records) -> Observations:
    """Contiguous copies, which compiled code takes more quickly than views."""
    return {name: rows[name].copy() for name in input_names(rows)}


def join(parts: Sequence[Records]) -> Records:
    """Concatenate into a read-only array. `np.concatenate` is far slower for small records."""
    return np.frombuffer(b"".join([part.tobytes() for part in parts]), parts[0].dtype)


def rows_for(spec: Spec, rows: Records) -> Records:
    """`rows` with just the inputs of `spec`. Any that they lack are zeros."""
    if rows.dtype == spec.row_dtype:
        return rows
    own = np.zeros(len(rows), spec.row_dtype)
    for name in {*(own.dtype.names or ())} & {*(rows.dtype.names or ())}:
        own[name] = rows[name]
    return own


def without_history(segment: Segment, spec: Spec, history: int) -> Segment:
    """Drop the first `history` columns of each decision's state. See `policy.StateSize`."""
    if not history:
        return segment
    decisions, memory = segment.decisions, segment.decisions["memory"][:, history:]
    stored = np.empty(len(decisions), spec.decision_dtype(memory.shape[1]))
    for name in "action", "log_prob", "round":
        stored[name] = decisions[name]
    stored["memory"] = memory
    return Segment(segment.rows, stored)


def columns(records: Array, prefix: str) -> Iterator[tuple[str, Array]]:
    """A named view of every plain field, however deeply it is nested."""
    if records.dtype.names is None:
        yield prefix, records
    for name in records.dtype.names or ():
        yield from columns(records[name], f"{prefix}/{name}")


def blank_segment(spec: Spec, memory: int, steps: int = 0) -> Segment:
    """One episode of zeros."""
    rows = np.zeros(steps + 1, spec.row_dtype)
    rows["status"][1:], rows["mask"] = Status.MIDDLE, True
    decisions = np.zeros(steps + 1, spec.decision_dtype(memory))
    decisions["round"] = np.arange(steps + 1)
    return Segment(rows, decisions)

"""Recorded episodes in memory, whichever kind of file they came from."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from paceline.core.rows import Records, Segment, Status, rows_for
from paceline.core.spaces import Space
from paceline.core.specs import Spec
from paceline.errors import InputError

MAX_BYTES = 4 * 2**30
"""Of all the rows that are read together."""
_RECORDED_ENV = -1  # An env index of its own, so no recorded row is linked to a live env's.


@dataclass(frozen=True)
class Recording:
    """Episodes one after another, each from a first row to a terminated or truncated one."""

    spec: Spec = field(repr=False)
    rows: Records = field(repr=False)
    actions: Records = field(repr=False)
    """The action that led to each row."""
    source: str = "The recording"
    """Where it came from, for messages."""

    @classmethod
    def of(cls, spec: Spec, rows: Records, actions: Records, source: str) -> "Recording":
        """From rows of interleaved agents. An episode with no final row counts as truncated."""
        order = np.lexsort((rows["agent"], rows["env"]))
        status, env, agent = (rows[key][order] for key in ("status", "env", "agent"))
        follows = np.zeros(len(order), np.bool_)
        follows[1:] = (env[1:] == env[:-1]) & (agent[1:] == agent[:-1])
        follows[1:] &= (status[:-1] <= Status.MIDDLE) & (status[1:] != Status.FIRST)
        follows &= status != Status.LOST
        leads_on = np.append(follows[1:], False)[: len(order)]
        status[~leads_on & (status == Status.MIDDLE)] = Status.TRUNCATED
        status[~follows] = Status.FIRST
        kept = follows | leads_on
        rows, actions = rows[order[kept]], actions[order[kept]]
        rows["status"], rows["env"] = status[kept], _RECORDED_ENV
        rows["agent"] = rows["group"] = rows["team"] = 0
        rows["reward"][rows["status"] == Status.FIRST] = 0
        actions[rows["status"] == Status.FIRST] = np.zeros((), actions.dtype)
        return cls(Spec(spec.observations, spec.actions), rows, actions, source)

    @classmethod
    def join(cls, parts: Sequence["Recording"], source: str) -> "Recording":
        first = parts[0]
        for part in parts[1:]:
            part.require_same_spaces(first.spec, first.source)
        rows = np.concatenate([part.rows for part in parts])
        return cls(first.spec, rows, np.concatenate([part.actions for part in parts]), source)

    @property
    def observation_space(self) -> Space:
        """For `Algorithm.build`."""
        return self.spec.observations

    @property
    def action_space(self) -> Space:
        return self.spec.actions

    @property
    def steps(self) -> int:
        return int(np.count_nonzero(self.rows["status"] != Status.FIRST))

    @property
    def returns(self) -> list[float]:
        """One for each episode."""
        starts = np.flatnonzero(self.rows["status"] == Status.FIRST)
        rewards = self.rows["reward"][:, 0].astype(np.float64)
        return [float(x) for x in np.add.reduceat(rewards, starts)] if len(starts) else []

    def segment(self, spec: Spec, memory: int) -> Segment:
        """The rows in a buffer's format. The recurrent states are zeros."""
        self.require_same_spaces(spec, "the agent")
        decisions = np.zeros(len(self.rows), spec.decision_dtype(memory))
        decisions["action"], decisions["round"] = self.actions, np.arange(len(decisions))
        return Segment(rows_for(spec, self.rows), decisions)

    def require_same_spaces(self, spec: Spec, whose: str) -> None:
        observations = spec.own_part_of(self.spec.observations)
        for part, ours in ("observations", observations), ("actions", self.spec.actions):
            theirs = getattr(spec, part)
            if not ours.is_like(theirs):
                raise InputError(
                    f"{self.source} has {part} of {ours}, and {whose} has {theirs}. Use a "
                    "recording of the same env, with the same wrappers. A preset may add some."
                )

    def first_invalid_row(self) -> tuple[int, str] | None:
        """The index of the first row with an invalid value, and what is wrong with it."""
        spec, rows, actions = self.spec, self.rows, self.actions
        flaws = {"the reward is not finite": ~np.isfinite(rows["reward"])}
        for name, leaf in spec.inputs.items():
            x = rows[name].reshape(len(rows), leaf.size)
            if leaf.low:
                flaws[f"{name} is outside {leaf}"] = (x < leaf.low) | (x > leaf.high)
            elif x.dtype.kind == "f":
                flaws[f"{name} is not finite"] = ~np.isfinite(x)
        flaws["the action is not finite"] = ~np.isfinite(actions["continuous"])
        chosen = actions["discrete"]
        flaws[f"the action is outside {spec.actions}"] = (chosen < 0) | (chosen >= spec.branches)
        found = ((int(x.any(axis=1).argmax()), text) for text, x in flaws.items() if x.any())
        return min(found, default=None)

    def place(self, row: int) -> str:
        starts = np.flatnonzero(self.rows["status"][: row + 1] == Status.FIRST)
        return f"step {row - starts[-1]:,} of episode {len(starts):,}"

    def unmask_recorded_actions(self) -> None:
        """Unmask each recorded action. A human player may press what the mask forbids."""
        starts = self.spec.branch_starts
        steps = np.flatnonzero(self.rows["status"] != Status.FIRST)
        self.rows["mask"][steps[:, None] - 1, starts + self.actions["discrete"][steps]] = True


def blank(spec: Spec, count: int, source: str) -> tuple[Records, Records]:
    """Zeroed arrays for `count` rows and their actions. Refuses more than `MAX_BYTES`."""
    leaves = [leaf.size for leaf in spec.inputs.values()]
    if min(leaves) <= 0:
        raise InputError(f"{source} has an empty array in {spec.observations}. Remove it.")
    is_sane = sum(leaves) + sum(spec.branches) < 2**26
    if not is_sane or count * (spec.row_dtype.itemsize + spec.action_dtype.itemsize) > MAX_BYTES:
        raise too_large(source)
    rows = np.zeros(count, spec.row_dtype)
    rows["mask"] = True
    return rows, np.zeros(count, spec.action_dtype)


def too_large(source: str) -> InputError:
    return InputError(f"{source} is over the limit of 4 GiB of steps. Use fewer episodes.")

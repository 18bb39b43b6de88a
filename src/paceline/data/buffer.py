"""`Buffer`: the experience that an agent learns from, whether a collector or a user fills it."""

import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from paceline.data import trees
from paceline.data.intake import Batch, Intake
from paceline.data.ring import Cursor, Ring
from paceline.data.rows import Status
from paceline.errors import InputError
from paceline.settings.base import Settings
from paceline.settings.values import Count

if TYPE_CHECKING:
    from paceline.data.agent import Agent


class _Arguments(Settings):
    capacity: Count


class Buffer(Ring):
    """The latest `capacity` steps. It takes its spaces from the first agent that learns from it."""

    def __init__(self, capacity: int = 1_000_000) -> None:
        super().__init__(_Arguments(capacity=capacity).capacity)
        self._intake = Intake(self.capacity)
        self._reader: Callable[[], Agent | None] = lambda: None
        self._cursors: weakref.WeakKeyDictionary[Agent, Cursor] = weakref.WeakKeyDictionary()

    def __len__(self) -> int:
        return min(super().__len__() + len(self._intake.waiting), self.capacity)

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any = False,
        *,
        mask: Any = None,
        next_mask: Any = None,
        env: Hashable = 0,
        agent: Hashable = None,
    ) -> None:
        """Add one step, as the env had it. Everything is copied.

        Steps of one `env` and `agent` join into an episode wherever `obs` equals the previous
        `next_obs`. The named agents of one env are a group.
        """
        status = Status.after(_flag(terminated, "terminated"), _flag(truncated, "truncated"))
        self._intake.add((env, agent), obs, mask, action, reward, status, next_obs, next_mask)

    def add_batch(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        mask: Any = None,
        next_mask: Any = None,
        resets_on_next_step: bool = True,
    ) -> None:
        """`add` for a vector env: every array has a first axis of envs.

        Gymnasium spends the step after an episode's end on the reset, and that step is left out.
        For envs that are reset in any other way, pass `resets_on_next_step=False`.
        """
        count = len(trees.unbatch(reward, "reward"))
        columns = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        columns |= {"terminated": terminated, "truncated": truncated}
        columns |= {"mask": mask, "next_mask": next_mask}
        each = [trees.unbatch(column, name, count) for name, column in columns.items()]
        for env, values in enumerate(zip(*each, strict=True)):
            step = dict(zip(columns, values, strict=True))
            if not (resets_on_next_step and self._intake.pass_over_reset(env, step["obs"])):
                self.add(**step, env=env)

    def open_to(self, agent: "Agent") -> Batch | None:
        """Make "new" mean new to `agent`. Stores and returns any steps that were added by hand."""
        spec = agent.spec
        if self.layout not in (None, (spec.row_dtype, spec.decision_dtype(agent.memory))):
            raise InputError(
                "This buffer was filled for an agent with other spaces or another memory. "
                "Give this agent a buffer of its own."
            )
        if (reader := self._reader()) is not agent:
            if reader is not None:
                self._cursors[reader] = self.cursor
            # An agent that has learned before, such as a reloaded one, takes over from the last.
            self.cursor = self._cursors.get(agent, self.cursor if agent.steps else Cursor())
            self._reader = weakref.ref(agent)
        if not self._intake.waiting:
            return None
        batch = self._intake.take(spec, agent.memory, agent.retrace)
        self.steps += batch.dropped
        self.amend_masks(self.extend(batch.segment)[batch.has_mask], batch.masks[batch.has_mask])
        return batch


def _flag(value: Any, name: str) -> bool:
    if type(value) is bool:
        return value
    if np.size(value) != 1:
        raise InputError("add takes one step. For a vector env, use add_batch.")
    if (flag := np.asarray(value).item()) not in (0, 1):
        raise InputError(f"{name} is a {type(value).__name__}. Give true or false.")
    return bool(flag)

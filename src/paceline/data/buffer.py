"""`Buffer`: the experience that an agent learns from, whether a collector or a user fills it."""

import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from paceline.data import trees
from paceline.data.intake import Intake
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
    ) -> None:
        """Add one step, as the env had it. Everything is copied.

        Steps of one `env` join into an episode wherever `obs` equals the previous `next_obs`.
        """
        try:
            status = Status.after(terminated, truncated)
        except ValueError:
            raise InputError("add takes one step. For a vector env, use add_batch.") from None
        self._intake.add(env, obs, mask, action, reward, status, next_obs, next_mask)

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
    ) -> None:
        """`add` for a vector env: every array has a first axis of envs.

        The step in which Gymnasium resets an env, after its episode has ended, is left out.
        """
        count = len(trees.unbatch(reward, "reward"))
        columns = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        columns |= {"terminated": terminated, "truncated": truncated}
        columns |= {"mask": mask, "next_mask": next_mask}
        each = [trees.unbatch(column, name, count) for name, column in columns.items()]
        for env, values in enumerate(zip(*each, strict=True)):
            step = dict(zip(columns, values, strict=True))
            is_idle = not (step["reward"] or step["terminated"] or step["truncated"])
            if not (is_idle and self._intake.pass_over_reset(env, step["obs"])):
                self.add(**step, env=env)

    def open_to(self, agent: "Agent") -> None:
        """Store the steps added by hand, and make "new" mean new to `agent`."""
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
        if self._intake.waiting:
            segment, masks, has_mask, dropped = self._intake.take(spec, agent.memory, agent.retrace)
            self.steps += dropped
            self.amend_masks(self.extend(segment)[has_mask], masks[has_mask])

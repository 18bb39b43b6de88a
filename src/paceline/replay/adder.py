"""`add` and `add_batch`, with which a hand-written loop stores steps in a buffer or a file."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from paceline.core import trees
from paceline.core.rows import Status
from paceline.errors import InputError
from paceline.replay.staging import Staging


class Adder:
    _staging: Staging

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
        self._staging.add((env, agent), obs, mask, action, reward, status, next_obs, next_mask)
        self._on_step()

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
            if not (resets_on_next_step and self._staging.skip_reset_step(env, step["obs"])):
                self.add(**step, env=env)

    def _on_step(self) -> None:
        """Called after each step has been added."""


def _flag(value: Any, name: str) -> bool:
    if type(value) is bool:
        return value
    if np.size(value) != 1:
        raise InputError("add takes one step. For a vector env, use add_batch.")
    if (flag := np.asarray(value).item()) not in (0, 1):
        raise InputError(f"{name} is a {type(value).__name__}. Give true or false.")
    return bool(flag)

"""Steps added by hand. They wait here, as the user gave them, until an agent says their spaces."""

import collections
import math
import reprlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from paceline.data import trees
from paceline.data.batching import in_blocks
from paceline.data.codecs import ActionCodec, ObservationCodec
from paceline.data.policy import LARGEST_BLOCK, Decision
from paceline.data.rows import Array, Observations, Records, Segment, Status, observations
from paceline.data.specs import Spec
from paceline.errors import InputError

Retrace = Callable[[Observations, Array, Array, Array, Array], Decision]
"""(obs, mask, memory, continuous, discrete) -> what a policy notes if it takes those actions."""


class Step(NamedTuple):
    number: int
    env: int
    obs: Any
    mask: Any
    action: Any
    reward: float
    status: int
    next_obs: Any
    next_mask: Any
    continues: bool
    """Whether it begins where the same env's previous step ended."""


class Batch(NamedTuple):
    segment: Segment
    masks: Array
    """[steps, choices]. A step's own mask may be news to the row that it begins from."""
    has_mask: Array  # [steps]
    dropped: int
    """Steps that newer ones pushed out while they waited."""


class Intake:
    def __init__(self, capacity: int) -> None:
        self.waiting: collections.deque[Step] = collections.deque(maxlen=capacity)
        self._added = self._dropped = 0
        self._envs: dict[Hashable, int] = {}
        self._latest: dict[int, Step] = {}
        self._taken: dict[int, tuple[Step, Array]] = {}  # By env: its last step, and the memory.

    def add(
        self,
        env: Hashable,
        obs: Any,
        mask: Any,
        action: Any,
        reward: Any,
        status: int,
        next_obs: Any,
        next_mask: Any,
    ) -> None:
        index = self._envs.setdefault(env, len(self._envs))
        last = self._latest.get(index)
        was_running = last is not None and last.status == Status.MIDDLE
        continues = last is not None and was_running and trees.are_equal(obs, last.next_obs)
        if was_running and not continues and _is_one_array(obs, next_obs):
            raise InputError(
                "obs and next_obs are the same array: the env reuses it, so obs has been "
                "overwritten. Keep a copy, as in obs = next_obs.copy(), and likewise after reset."
            )
        obs = last.next_obs if last and continues else trees.copy(obs)
        mask, action, next_obs, next_mask = trees.copy((mask, action, next_obs, next_mask))
        values = obs, mask, action, _number(reward), status, next_obs, next_mask
        self._latest[index] = Step(self._added, index, *values, continues)
        self._added += 1
        self._dropped += len(self.waiting) == self.waiting.maxlen
        self.waiting.append(self._latest[index])

    def pass_over_reset(self, env: Hashable, obs: Any) -> bool:
        """Whether `obs` is the end of the env's last episode, from which no step can begin."""
        last = self._latest.get(index := self._envs.get(env, -1))
        if last is None or last.status == Status.MIDDLE or not trees.are_equal(obs, last.next_obs):
            return False
        del self._latest[index]
        return True

    def take(self, spec: Spec, memory: int, retrace: Retrace) -> Batch:
        """The waiting steps as rows. One that does not fit `spec` is dropped, with an error."""
        steps = list(self.waiting)
        before, after, decisions = self._encode(steps, spec, memory)
        continues = self._continuity(steps)
        self._annotate(steps, continues, before, decisions, retrace)
        self.waiting.clear()
        for step, state in zip(steps, decisions["memory"], strict=True):
            self._taken[step.env] = step, state

        # Each step gives its own last row, and before that its first, if that is not yet held.
        is_kept = np.stack([~continues, np.ones_like(continues)], axis=1)
        rows = np.zeros(is_kept.shape, spec.row_dtype)
        led_here = np.zeros(is_kept.shape, decisions.dtype)
        rows[:, 0], rows[:, 1], led_here[:, 1] = before, after, decisions
        has_mask = np.array([step.mask is not None for step in steps])
        dropped, self._dropped = self._dropped, 0
        return Batch(Segment(rows[is_kept], led_here[is_kept]), before["mask"], has_mask, dropped)

    def _continuity(self, steps: list[Step]) -> Array:
        """False also where the previous step was dropped before it could be stored."""
        previous = {env: step for env, (step, _) in self._taken.items()}
        continues = np.zeros(len(steps), np.bool_)
        for at, step in enumerate(steps):
            last, previous[step.env] = previous.get(step.env), step
            continues[at] = step.continues and last is not None and last.next_obs is step.obs
        return continues

    def _encode(self, steps: list[Step], spec: Spec, memory: int) -> tuple[Records, ...]:
        codec, action_codec = ObservationCodec.of(spec), ActionCodec.of(spec)
        before, after = np.zeros((2, len(steps)), spec.row_dtype)
        decisions = np.zeros(len(steps), spec.decision_dtype(memory))
        for at, step in enumerate(steps):
            try:
                mask, is_final = codec.mask(step.obs, step.mask), step.status != Status.MIDDLE
                next_mask = codec.mask(step.next_obs, step.next_mask, is_final)
                seat, pairs = (step.env, 0, 0, 0), codec.stack([step.obs, step.next_obs]).values()
                before[at] = *seat, 0, Status.FIRST, mask, *(pair[0] for pair in pairs)
                after[at] = *seat, step.reward, step.status, next_mask, *(pair[1] for pair in pairs)
                decisions["action"][at] = action_codec.encode(step.action, mask)
            except InputError as error:
                del self.waiting[at]
                raise InputError(
                    f"Step {step.number + 1:,} given to this buffer is left out. {error}"
                ) from None
        return before, after, decisions

    def _annotate(
        self,
        steps: list[Step],
        continues: Array,
        before: Records,
        decisions: Records,
        retrace: Retrace,
    ) -> None:
        """Fill in the log-probabilities and memories that the user did not have to carry."""
        actions, width = decisions["action"], decisions["memory"].shape[1]

        def retrace_rows(rows: slice, memory: Array, block: int) -> None:
            chosen = actions["continuous"][rows], actions["discrete"][rows]
            inputs = observations(before[rows]), before["mask"][rows], memory, *chosen
            noted = in_blocks(retrace, block, len(memory), *inputs)
            decisions["log_prob"][rows], decisions["memory"][rows] = noted.log_prob, noted.memory

        if not width:
            retrace_rows(slice(None), decisions["memory"], 1 if len(steps) == 1 else LARGEST_BLOCK)
            return
        states = {env: state for env, (_, state) in self._taken.items()}
        for at, step in enumerate(steps):
            state = states[step.env] if continues[at] else np.zeros(width, np.float32)
            retrace_rows(slice(at, at + 1), state[None], 1)
            states[step.env] = decisions["memory"][at]


def _number(reward: Any) -> float:
    try:
        number = float(reward.item() if hasattr(reward, "item") else reward)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"The reward is {reprlib.repr(reward)}. Give one number, or use add_batch."
        ) from None
    if not math.isfinite(number) or abs(number) > 3e38:
        raise InputError(f"The reward is {number}. Give a finite number.")
    return number


def _is_one_array(obs: Any, next_obs: Any) -> bool:
    return obs is next_obs and isinstance(obs, np.ndarray | dict | list)

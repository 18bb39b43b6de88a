"""Steps added by hand. They are kept as given until an agent supplies the spaces to encode them."""

import collections
import itertools
import math
import reprlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from paceline.core import trees
from paceline.core.batching import in_blocks
from paceline.core.codecs import ActionCodec, ObservationCodec
from paceline.core.policy import Decision, StateSize
from paceline.core.rows import Array, Observations, Records, Segment, Status, observations
from paceline.core.specs import Spec
from paceline.errors import InputError

_BLOCK = 64

Retrace = Callable[[Observations, Array, Array, Array, Array], Decision]
"""(obs, mask, memory, continuous, discrete) -> those actions' `log_prob`, and the next memory."""

EnvSlot = tuple[int, int]
"""An env's index, and an agent's slot within that env."""


class PendingStep(NamedTuple):
    number: int
    slot: EnvSlot
    group: int
    round: int
    obs: Any
    mask: Any
    action: Any
    reward: float
    status: int
    next_obs: Any
    next_mask: Any
    follows: int | None
    """The number of the step that ended where this one begins."""


class StagedSteps(NamedTuple):
    segment: Segment
    masks: Array
    """[steps, choices]. Each step's starting mask, which a row stored earlier may lack."""
    has_mask: Array  # [steps]
    dropped: int
    """How many waiting steps were evicted by newer ones."""


class SlotAssigner:
    """Assigns slots to one env's agents. Slots are reused, so new names take no more memory."""

    def __init__(self, number: int) -> None:
        self.number, self.round = number, 0
        self._slots: dict[Hashable, int] = {}
        self._stepped: dict[Hashable, bool] = {}  # Agents seen in this round: did each finish?
        self._is_opening = True  # In an episode's first round, more agents may be still to come.

    def slot(self, agent: Hashable, is_last: bool) -> EnvSlot:
        """The slot for this step. A round ends when an agent steps again, or all have finished."""
        have_all_left = sum(self._stepped.values()) == len(self._slots) and not self._is_opening
        if agent in self._stepped or have_all_left:
            self._slots = {k: x for k, x in self._slots.items() if not self._stepped.get(k)}
            self.round, self._stepped, self._is_opening = self.round + 1, {}, not self._slots
        if agent not in self._slots:
            taken = set(self._slots.values())
            self._slots[agent] = next(n for n in itertools.count() if n not in taken)
        self._stepped[agent] = is_last
        return self.number, self._slots[agent]


class Staging:
    def __init__(self, capacity: int) -> None:
        self.waiting: collections.deque[PendingStep] = collections.deque(maxlen=capacity)
        self._added = self._dropped = 0
        self._assigners: dict[Hashable, SlotAssigner] = {}
        self._latest: dict[EnvSlot, PendingStep] = {}
        self._stored: dict[EnvSlot, PendingStep] = {}  # The last step that was taken.
        self._states: dict[tuple[EnvSlot, StateSize], Array] = {}  # A policy's, after that step.

    def add(
        self,
        who: tuple[Hashable, Hashable],
        obs: Any,
        mask: Any,
        action: Any,
        reward: Any,
        status: int,
        next_obs: Any,
        next_mask: Any,
    ) -> None:
        (env, agent), reward = who, _number(reward)
        if (assigner := self._assigners.get(env)) is None:
            assigner = self._assigners[env] = SlotAssigner(len(self._assigners))
        slot = assigner.slot(agent, is_last=status != Status.MIDDLE)
        last = self._latest.get(slot)
        was_running = last is not None and last.status == Status.MIDDLE
        continues = last is not None and was_running and trees.are_equal(obs, last.next_obs)
        if was_running and not continues and _shares_memory(obs, next_obs):
            raise InputError(
                "obs and next_obs hold the same array: the env reuses it, so obs has been "
                "overwritten. Keep obs = copy.deepcopy(next_obs), and likewise after reset."
            )
        obs = last.next_obs if last and continues else trees.copy(obs)
        mask, action, next_obs, next_mask = trees.copy((mask, action, next_obs, next_mask))
        values = obs, mask, action, reward, status, next_obs, next_mask
        place = slot, int(agent is not None), assigner.round
        follows = last.number if last and continues else None
        self._latest[slot] = PendingStep(self._added, *place, *values, follows)
        self._added += 1
        self._dropped += len(self.waiting) == self.waiting.maxlen
        self.waiting.append(self._latest[slot])

    def skip_reset_step(self, env: Hashable, obs: Any) -> bool:
        """Whether `obs` is the final observation of the env's last episode. True only once."""
        assigner = self._assigners.get(env)
        last = self._latest.get((assigner.number, 0)) if assigner else None
        if last is None or last.status == Status.MIDDLE or not trees.are_equal(obs, last.next_obs):
            return False
        del self._latest[last.slot]
        return True

    def take(self, spec: Spec, size: StateSize, retrace: Retrace) -> StagedSteps:
        """The waiting steps as rows. One that does not fit `spec` is dropped, with an error."""
        steps = list(self.waiting)
        before, after, decisions = self._encode(steps, spec, size.memory)
        continues = self._continuity(steps)
        self._retrace(steps, continues, before, decisions, retrace, size)
        self.waiting.clear()
        self._stored |= {step.slot: step for step in steps}

        # Each step adds its last row, and its first too unless the previous step added that.
        is_kept = np.stack([~continues, np.ones_like(continues)], axis=1)
        rows = np.zeros(is_kept.shape, spec.row_dtype)
        row_decisions = np.zeros(is_kept.shape, decisions.dtype)
        rows[:, 0], rows[:, 1], row_decisions[:, 1] = before, after, decisions
        row_decisions["round"] = np.array([step.round for step in steps])[:, None] + [0, 1]
        has_mask = np.array([step.mask is not None for step in steps])
        dropped, self._dropped = self._dropped, 0
        segment = Segment(rows[is_kept], row_decisions[is_kept])
        return StagedSteps(segment, before["mask"], has_mask, dropped)

    def _continuity(self, steps: list[PendingStep]) -> Array:
        """Whether each step continues its slot's previous one. False if that one was dropped."""
        previous = dict(self._stored)
        continues = np.zeros(len(steps), np.bool_)
        for at, step in enumerate(steps):
            last, previous[step.slot] = previous.get(step.slot), step
            continues[at] = last is not None and last.number == step.follows
        return continues

    def _encode(self, steps: list[PendingStep], spec: Spec, memory: int) -> tuple[Records, ...]:
        codec, action_codec = ObservationCodec.of(spec), ActionCodec.of(spec)
        before, after = np.zeros((2, len(steps)), spec.row_dtype)
        decisions = np.zeros(len(steps), spec.decision_dtype(memory))
        for at, step in enumerate(steps):
            try:
                mask, is_final = codec.mask(step.obs, step.mask), step.status != Status.MIDDLE
                next_mask = codec.mask(step.next_obs, step.next_mask, is_final)
                who = *step.slot, step.group, 0  # env, agent, group, team
                obs, next_obs = zip(*codec.stack([step.obs, step.next_obs]).values(), strict=True)
                before[at] = *who, 0, 0, Status.FIRST, mask, *obs
                after[at] = *who, step.reward, 0, step.status, next_mask, *next_obs
                decisions["action"][at] = action_codec.encode(step.action, mask)
            except InputError as error:
                del self.waiting[at]
                raise InputError(f"Step {step.number + 1:,} is left out. {error}") from None
        return before, after, decisions

    def _retrace(
        self,
        steps: list[PendingStep],
        continues: Array,
        before: Records,
        decisions: Records,
        retrace: Retrace,
        size: StateSize,
    ) -> None:
        """Compute the log-probabilities and recurrent states, which `add` does not ask for."""

        def retrace_rows(rows: slice, states: Array, block: int) -> Array:
            actions, after = decisions["action"][rows], np.empty_like(states)
            chosen = actions["continuous"], actions["discrete"]
            inputs = observations(before[rows]), before["mask"][rows], states, *chosen
            scored = in_blocks(retrace, block, len(states), *inputs)
            decisions["log_prob"][rows], after[:] = scored.log_prob, scored.memory
            decisions["memory"][rows] = after[:, size.history :]
            return after

        if not size.total:
            retrace_rows(slice(None), decisions["memory"], _BLOCK)
            return
        blank = np.zeros((1, size.total), np.float32)
        for at, step in enumerate(steps):
            is_known = continues[at] and (step.slot, size) in self._states
            state = self._states[step.slot, size] if is_known else blank
            self._states[step.slot, size] = retrace_rows(slice(at, at + 1), state, 1)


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


def _shares_memory(obs: Any, next_obs: Any) -> bool:
    pairs = zip((obs, *trees.leaves(obs)), (next_obs, *trees.leaves(next_obs)), strict=False)
    for a, b in pairs:
        if isinstance(a, np.ndarray) and np.shares_memory(a, b):
            return True
        if a is b and isinstance(a, dict | list):
            return True
    return False

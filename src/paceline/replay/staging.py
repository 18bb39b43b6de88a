"""Steps added by hand. They wait here, as the user gave them, until an agent says their spaces."""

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
from paceline.core.policy import Decision
from paceline.core.rows import Array, Observations, Records, Segment, Status, observations
from paceline.core.specs import Spec
from paceline.errors import InputError

_BLOCK = 64

Retrace = Callable[[Observations, Array, Array, Array, Array], Decision]
"""(obs, mask, memory, continuous, discrete) -> what a policy notes if it takes those actions."""


Seat = tuple[int, int]
"""An env's number, and an agent's within it."""


class Step(NamedTuple):
    number: int
    seat: Seat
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


class Batch(NamedTuple):
    segment: Segment
    masks: Array
    """[steps, choices]. A step's own mask may be news to the row that it begins from."""
    has_mask: Array  # [steps]
    dropped: int
    """Steps that newer ones pushed out while they waited."""


class Table:
    """One env's agents. Each holds a seat while it plays, so ever new names take no more room."""

    def __init__(self, number: int) -> None:
        self.number, self.round = number, 0
        self._seats: dict[Hashable, int] = {}
        self._stepped: dict[Hashable, bool] = {}  # In this round, and whether for the last time.
        self._is_opening = True  # In an episode's first round, more agents may be still to come.

    def seat(self, agent: Hashable, is_last: bool) -> Seat:
        """For the agent's next step. A round ends when an agent steps again, or all have left."""
        have_all_left = sum(self._stepped.values()) == len(self._seats) and not self._is_opening
        if agent in self._stepped or have_all_left:
            self._seats = {k: x for k, x in self._seats.items() if not self._stepped.get(k)}
            self.round, self._stepped, self._is_opening = self.round + 1, {}, not self._seats
        if agent not in self._seats:
            taken = set(self._seats.values())
            self._seats[agent] = next(n for n in itertools.count() if n not in taken)
        self._stepped[agent] = is_last
        return self.number, self._seats[agent]


class Staging:
    def __init__(self, capacity: int) -> None:
        self.waiting: collections.deque[Step] = collections.deque(maxlen=capacity)
        self._added = self._dropped = 0
        self._tables: dict[Hashable, Table] = {}
        self._latest: dict[Seat, Step] = {}
        self._taken: dict[Seat, tuple[Step, Array]] = {}  # The last step stored, and the memory.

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
        table = self._tables.get(env) or self._tables.setdefault(env, Table(len(self._tables)))
        seat = table.seat(agent, is_last=status != Status.MIDDLE)
        last = self._latest.get(seat)
        was_running = last is not None and last.status == Status.MIDDLE
        continues = last is not None and was_running and trees.are_equal(obs, last.next_obs)
        if was_running and not continues and _is_one_array(obs, next_obs):
            raise InputError(
                "obs and next_obs hold the same array: the env reuses it, so obs has been "
                "overwritten. Keep obs = copy.deepcopy(next_obs), and likewise after reset."
            )
        obs = last.next_obs if last and continues else trees.copy(obs)
        mask, action, next_obs, next_mask = trees.copy((mask, action, next_obs, next_mask))
        values = obs, mask, action, reward, status, next_obs, next_mask
        place = seat, int(agent is not None), table.round
        self._latest[seat] = Step(
            self._added, *place, *values, last.number if last and continues else None
        )
        self._added += 1
        self._dropped += len(self.waiting) == self.waiting.maxlen
        self.waiting.append(self._latest[seat])

    def pass_over_reset(self, env: Hashable, obs: Any) -> bool:
        """Whether `obs` is the end of the env's last episode, from which no step can begin."""
        last = self._latest.get((self._tables[env].number, 0)) if env in self._tables else None
        if last is None or last.status == Status.MIDDLE or not trees.are_equal(obs, last.next_obs):
            return False
        del self._latest[last.seat]
        return True

    def take(self, spec: Spec, memory: int, retrace: Retrace) -> Batch:
        """The waiting steps as rows. One that does not fit `spec` is dropped, with an error."""
        steps = list(self.waiting)
        before, after, decisions = self._encode(steps, spec, memory)
        continues = self._continuity(steps)
        self._annotate(steps, continues, before, decisions, retrace)
        self.waiting.clear()
        for step, state in zip(steps, decisions["memory"], strict=True):
            self._taken[step.seat] = step, state

        # Each step gives its own last row, and before that its first, if that is not yet held.
        is_kept = np.stack([~continues, np.ones_like(continues)], axis=1)
        rows = np.zeros(is_kept.shape, spec.row_dtype)
        led_here = np.zeros(is_kept.shape, decisions.dtype)
        rows[:, 0], rows[:, 1], led_here[:, 1] = before, after, decisions
        led_here["round"] = np.array([step.round for step in steps])[:, None] + [0, 1]
        has_mask = np.array([step.mask is not None for step in steps])
        dropped, self._dropped = self._dropped, 0
        return Batch(Segment(rows[is_kept], led_here[is_kept]), before["mask"], has_mask, dropped)

    def _continuity(self, steps: list[Step]) -> Array:
        """False also where the previous step was dropped before it could be stored."""
        previous = {seat: step for seat, (step, _) in self._taken.items()}
        continues = np.zeros(len(steps), np.bool_)
        for at, step in enumerate(steps):
            last, previous[step.seat] = previous.get(step.seat), step
            continues[at] = last is not None and last.number == step.follows
        return continues

    def _encode(self, steps: list[Step], spec: Spec, memory: int) -> tuple[Records, ...]:
        codec, action_codec = ObservationCodec.of(spec), ActionCodec.of(spec)
        before, after = np.zeros((2, len(steps)), spec.row_dtype)
        decisions = np.zeros(len(steps), spec.decision_dtype(memory))
        for at, step in enumerate(steps):
            try:
                mask, is_final = codec.mask(step.obs, step.mask), step.status != Status.MIDDLE
                next_mask = codec.mask(step.next_obs, step.next_mask, is_final)
                seat, pairs = (
                    (*step.seat, step.group, 0),
                    codec.stack([step.obs, step.next_obs]).values(),
                )
                before[at] = *seat, 0, 0, Status.FIRST, mask, *(pair[0] for pair in pairs)
                after[at] = (
                    *seat,
                    step.reward,
                    0,
                    step.status,
                    next_mask,
                    *(pair[1] for pair in pairs),
                )
                decisions["action"][at] = action_codec.encode(step.action, mask)
            except InputError as error:
                del self.waiting[at]
                raise InputError(f"Step {step.number + 1:,} is left out. {error}") from None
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
            retrace_rows(slice(None), decisions["memory"], _BLOCK)
            return
        states = {seat: state for seat, (_, state) in self._taken.items()}
        for at, step in enumerate(steps):
            state = states[step.seat] if continues[at] else np.zeros(width, np.float32)
            retrace_rows(slice(at, at + 1), state[None], 1)
            states[step.seat] = decisions["memory"][at]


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
    pairs = zip((obs, *trees.leaves(obs)), (next_obs, *trees.leaves(next_obs)), strict=False)
    return any(
        np.shares_memory(a, b)
        if isinstance(a, np.ndarray)
        else a is b and isinstance(a, dict | list)
        for a, b in pairs
    )

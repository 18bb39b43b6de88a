"""The link between collecting and learning.

Step counts alone choose which weights act: segment k is collected by version k - lag. Clocks only
add delay, to spread over many rounds the wait that would otherwise come at the end of a segment.
"""

import collections
import statistics
import time
from concurrent import futures
from typing import NamedTuple

from paceline.actors.collector import burst_rounds
from paceline.config.run_settings import Pace
from paceline.supervision.control import POLL_SECONDS, Control
from paceline.training.learner import Learner
from paceline.training.task import LearnerTask, PolicyVersion

_HARMLESS_WAIT = 0.02  # Left unspread, so that the learner is never the one who waits.
_SHORTEST_DELAY = 0.001


class _Due(NamedTuple):
    seconds: float
    """Of learning, until a task is done."""
    segments: int
    """How many may be collected after the current one, before that task must be done."""


class Pacer:
    def __init__(self, pace: Pace, policy_lag: int, learner: Learner, control: Control) -> None:
        self._lag = {"serial": 0, "exact": policy_lag, "realtime": None}[pace]
        self._learner, self._control = learner, control
        self._version = learner.latest
        self._pending = collections.deque[tuple[LearnerTask, futures.Future[PolicyVersion]]]()
        self._round_seconds, self._rounds = 0.0, 1
        self._round_began: float | None = None
        self._idle_since, self._is_last = 0.0, False
        self._segment_rounds, self._is_first_round = collections.deque[int](maxlen=16), True
        self.seconds_waited = 0.0

    def version(self, is_last: bool) -> PolicyVersion:
        """The weights for the next segment. No wait follows the last one, so none is spread."""
        self._is_last, self._is_first_round = is_last, True
        if self._lag is None:
            return self._learner.latest
        began = time.monotonic()
        while len(self._pending) > self._lag:
            self._version = self._control.result(self._pending.popleft()[1])
        self._round_began, self._idle_since = None, began
        self.seconds_waited += time.monotonic() - began
        return self._version

    def submit(self, task: LearnerTask) -> None:
        future = self._learner.submit(task)
        if self._lag is not None:
            self._pending.append((task, future))

    def before_rounds(self, rounds_left: int, most: int) -> int:
        """Delay some rounds by their share of the wait that is foreseen.

        Returns how many they are, up to `most`.
        """
        if self._is_first_round:
            self._is_first_round = False
            self._segment_rounds.append(rounds_left)
        if not (backlog := self._backlog()):
            return most
        now, future = time.monotonic(), self._pending[-1][1]
        if self._round_began is not None:  # Else the envs have just waited, and that counts.
            self._idle_since, seconds = now, (now - self._round_began) / self._rounds
            self._round_seconds += min(1, 0.1 * self._rounds) * (seconds - self._round_seconds)
        later_rounds = statistics.median(self._segment_rounds)  # The first is only a guess.
        each = max(
            even_delay(seconds, rounds_left + segments * later_rounds, self._round_seconds)
            for seconds, segments in backlog
        )
        self._round_began, self._rounds = now, burst_rounds(each, most)
        if (until := self._idle_since + each * self._rounds) >= now + _SHORTEST_DELAY:
            while (left := until - time.monotonic()) > 0 and not self._control.halt.is_set():
                if futures.wait([future], min(left, POLL_SECONDS)).done:
                    break
            self._round_began = time.monotonic()
            self.seconds_waited += self._round_began - now
        return self._rounds

    def seconds_to_fill(self) -> float:
        """For a collector that delays its own rounds: how long the rest of the segment may take."""
        delays = (even_delay(seconds, 1 + segments, 0.0) for seconds, segments in self._backlog())
        return max(delays, default=0.0)

    def _backlog(self) -> list[_Due]:
        """Each unfinished task, and then all of them with half the lag as their deadline. The other
        half is left to absorb a slow gradient step."""
        self._control.raise_if_halted()
        if not self._lag or self._is_last:
            return []
        backlog, seconds = [], 0.0
        for segments, (task, future) in enumerate(self._pending, self._lag - len(self._pending)):
            if not future.done():
                seconds += self._learner.seconds_left(task)
                backlog.append(_Due(seconds, segments))
        return [*backlog, _Due(seconds, (self._lag - 1) // 2)] if backlog else []


def even_delay(learner_seconds: float, rounds_left: float, round_seconds: float) -> float:
    """The delay before each remaining round that makes collecting end just before learning."""
    excess = learner_seconds - rounds_left * round_seconds - _HARMLESS_WAIT
    return max(0.0, excess / rounds_left)

"""One learning policy, on the learner's thread: its agent, its buffer and its update under way.

With several policies, one's long update must not hold up another's short ones. So each update is
spread over the iterations in which that policy's next segment is collected. Step counts alone
decide how far it gets in each, so the result does not depend on the machine.
"""

import math
import threading
import time
from collections.abc import Generator, Iterator

from paceline.agents.agent import Agent, Progress
from paceline.core.metrics import MetricAccumulator
from paceline.core.rows import Segment, rows_for
from paceline.replay.buffer import Buffer
from paceline.replay.snapshots import BufferSnapshot

_AVERAGE_SECONDS = 4.0


class PolicyLearner:
    def __init__(self, agent: Agent, buffer: Buffer, seconds_per_update: float) -> None:
        self.agent, self.buffer, self.seconds_per_update = agent, buffer, seconds_per_update
        self.policy, self.version = agent.policy(), 0
        """The policy after the latest whole update, and how many updates there have been."""
        self.metrics = MetricAccumulator()
        self.settings = agent.live_settings()
        """The live settings, as the latest update had them."""
        self._update: Generator[Progress, None, None] | None = None
        # Of that update: the share asked for, gradient steps done and left, and seconds spent.
        self._share, self._done, self._remaining, self._seconds = 0.0, 0, 0, 0.0
        self._seconds_averaged = 0.0
        self._adding = threading.Lock()  # Held only while rows are copied into the buffer.

    def add(self, segment: Segment, offline_steps: int) -> None:
        segment = segment._replace(rows=rows_for(self.agent.spec, segment.rows))
        with self._adding:
            self.buffer.extend(segment)
            self.buffer.count_offline_steps(offline_steps)

    def snapshot_buffer(self) -> BufferSnapshot:
        """Any thread may call this."""
        with self._adding:
            return self.buffer.snapshot()

    def begin(self, schedule_step: int, acted_with: int) -> None:
        """Start an update on the new steps, which the version `acted_with` collected."""
        if not self.buffer.new_steps:
            return
        self.agent.steps_elsewhere = schedule_step - self.agent.steps - self.buffer.new_steps
        self.settings = self.agent.live_settings()
        self.metrics.add("policy_lag", self.version - acted_with)
        self._update = self.agent.advance(self.buffer)
        self._share, self._done, self._remaining, self._seconds = 0.0, 0, 0, 0.0

    def skip(self) -> None:
        """Count the new steps, and make no gradient steps for them."""
        self.agent.steps += self.buffer.skip_new()

    def work(self, share: float) -> Iterator[float]:
        """Do `share` more of the update. After each call, yields the seconds that may be left."""
        self._share, is_first = self._share + share, True
        # What comes before the first gradient step, such as computing advantages, has no count.
        # So it goes on by one call in each iteration.
        while self._update and (
            self._steps_due > 0 or not self._remaining or (is_first and not self._done)
        ):
            began, is_first = time.monotonic(), False
            progress = next(self._update, None)
            self._seconds += time.monotonic() - began
            if progress is None:
                self._finish()
                return
            self._done, self._remaining = self._done + progress.updates, progress.remaining
            for key, value in progress.metrics.items():
                self.metrics.add(key, value, progress.updates)
            yield max(0, self._steps_due) * self.seconds_per_update

    def abandon(self) -> bool:
        """Drop the update that is under way. Returns whether there was one."""
        update, self._update = self._update, None
        if update is not None:
            update.close()
        return update is not None

    @property
    def _steps_due(self) -> int:
        share = min(1.0, self._share + 1e-9)
        return math.floor(share * (self._done + self._remaining)) - self._done

    def _finish(self) -> None:
        if self._done:
            # A moving average, or one slow update would stretch the estimate of all that wait.
            self._seconds_averaged = min(self._seconds_averaged + self._seconds, _AVERAGE_SECONDS)
            weight = self._seconds / max(self._seconds_averaged, self._seconds, 1e-9)
            self.seconds_per_update += weight * (
                self._seconds / self._done - self.seconds_per_update
            )
        self._update, self.policy, self.version = None, self.agent.policy(), self.version + 1

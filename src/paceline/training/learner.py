"""The learner thread, which alone changes the agent and its buffer, one segment at a time."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from paceline.data.agent import Agent
from paceline.data.buffer import Buffer
from paceline.data.policy import Policy
from paceline.data.rows import Segment
from paceline.data.tally import Tally
from paceline.runs.background import Background
from paceline.training.config import Pace
from paceline.training.control import Control, Edits

_GRACE_SECONDS = 1.0  # How long an update may go on once the run has been told to stop.


class Version(NamedTuple):
    """A policy, and how far learning had come when it was made."""

    policy: Policy
    number: int
    """How many segments had been learned from."""


@dataclass
class Job:
    segment: Segment
    start: int
    stop: int
    """The run's step count before and after the segment."""
    acted_with: Version
    edits: Edits = field(default_factory=dict)
    """Settings to change before learning."""
    info: dict[str, tuple[float, float]] = field(default_factory=dict)
    ends_report: bool = False
    is_complete: bool = True
    """False for what was left over when the run stopped. It is stored, for a resume to learn."""
    ready_at: float | None = None
    """The learner's latest guess at when it will be done, by `time.monotonic`."""


class Learner:
    def __init__(
        self,
        agent: Agent,
        buffer: Buffer,
        thread: Background,
        control: Control,
        pace: Pace,
        seconds_per_update: float,
    ) -> None:
        self.agent, self.buffer = agent, buffer
        self.seconds_per_update = seconds_per_update
        self.latest = Version(agent.policy(), 0)
        self.metrics = Tally()
        self.settings = agent.algorithm.live_values(agent.steps)
        """The live ones, as the latest update had them."""
        self.seconds, self.was_cut_short = 0.0, False
        self._newest: Job | None = None
        self.before_each: Callable[[Job], None] = lambda job: None
        self.after_each: Callable[[Job], None] = lambda job: None
        self._thread, self._control, self._may_skip = thread, control, pace == "realtime"

    def submit(self, job: Job) -> Future[Version]:
        self._newest = job
        return self._thread.submit("learning", lambda: self._work(job))

    def seconds_left(self, job: Job) -> float:
        if job.ready_at is not None:
            # A call that has already run for long is not about to end just because it is due.
            now = time.monotonic()
            return max(job.ready_at - now, (now - self._thread.doing.since) / 3)
        return self.agent.cadence.updates_between(job.start, job.stop) * self.seconds_per_update

    def _work(self, job: Job) -> Version:
        began = time.monotonic()
        job.ready_at = began + self.seconds_left(job)
        try:
            self.buffer.extend(job.segment)
            self.before_each(job)
            if self._may_skip and job is not self._newest:  # Behind, so this earns no updates.
                self.agent.steps += self.buffer.skip_new()
            elif job.is_complete and not self._is_out_of_time():
                self._learn(job, began)
            else:
                self.was_cut_short = True
        finally:
            self.seconds += time.monotonic() - began
            self.after_each(job)
        return self.latest

    def _learn(self, job: Job, began: float) -> None:
        done = 0
        self.settings = self.agent.algorithm.live_values(self.agent.steps)
        updates = self.agent.advance(self.buffer)
        for progress in updates:
            self._thread.begin("learning")
            done += progress.updates
            job.ready_at = time.monotonic() + progress.remaining * self.seconds_per_update
            for key, value in progress.metrics.items():
                self.metrics.add(key, value, progress.updates)
            if progress.remaining and self._is_out_of_time():
                self.was_cut_short = True
                updates.close()
        if done:
            self.seconds_per_update = (time.monotonic() - began) / done
        self.metrics.add("policy_lag", self.latest.number - job.acted_with.number)
        self.latest = Version(self.agent.policy(), self.latest.number + 1)

    def _is_out_of_time(self) -> bool:
        is_late = time.monotonic() > self._control.halted_at + _GRACE_SECONDS
        return is_late or self._control.error is not None

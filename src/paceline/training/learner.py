"""The learner thread, which alone changes the agents and their buffers, one job at a time."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from paceline.data.policy import Policy
from paceline.data.rows import Segment
from paceline.data.snapshots import Snapshot
from paceline.runs.background import Background
from paceline.training.config import Pace
from paceline.training.control import Control, Edits
from paceline.training.lane import Lane
from paceline.training.lineup import Lineup, Match
from paceline.training.roster import Roster

_GRACE_SECONDS = 1.0  # How long an update may go on once the run has been told to stop.


class Version(NamedTuple):
    lineup: Lineup
    numbers: Mapping[str, int]
    """For each learning policy, how many updates its weights have had."""


class Order(NamedTuple):
    """One learning policy's part of a job."""

    steps: range
    """In its own count."""
    begins_update: bool
    portion: float
    """How much of an update to do."""


@dataclass
class Job:
    segments: Mapping[str, Segment]
    orders: Mapping[str, Order]
    start: int
    stop: int
    """The run's step count before and after the segments."""
    acted_with: Version
    edits: Edits = field(default_factory=dict)
    """Settings to change before learning."""
    info: dict[str, tuple[float, float]] = field(default_factory=dict)
    matches: list[Match] = field(default_factory=list)
    revisited: int = 0
    ends_report: bool = False
    is_last: bool = False
    is_complete: bool = True
    """False for what was left over when the run stopped. It is stored, for a resume to learn."""
    ready_at: float | None = None
    """The learner's latest guess at when it will be done, by `time.monotonic`."""


class Learner:
    def __init__(
        self,
        roster: Roster,
        lanes: dict[str, Lane],
        lineup: Callable[[Mapping[str, Policy]], Lineup],
        thread: Background,
        control: Control,
        pace: Pace,
    ) -> None:
        self.roster, self.lanes, self._lineup = roster, lanes, lineup
        self._frozen = {name: roster.agents[name].policy() for name in roster.frozen}
        self.latest = self._version()
        self.seconds, self.was_cut_short = 0.0, False
        self.has_finished = False
        """From then on, jobs are passed over."""
        self.has_failed = False
        """Whether an update has raised an exception, and so may have been left half done."""
        self._filling = threading.Lock()  # Held only while rows are copied into the buffers.
        self._newest: dict[str, Order] = {}  # Each policy's latest that begins an update.
        self.before_each: Callable[[Job], None] = lambda job: None
        self.after_each: Callable[[Job], None] = lambda job: None
        self._thread, self._control, self._may_skip = thread, control, pace == "realtime"

    @property
    def seconds_per_step(self) -> float:
        """Once warm-up is over."""
        return sum(
            share * lane.agent.cadence.updates_per_step * lane.seconds_per_update
            for lane, share in zip(self.lanes.values(), self.roster.shares.values(), strict=True)
        )

    def submit(self, job: Job) -> Future[Version]:
        self._newest |= {name: order for name, order in job.orders.items() if order.begins_update}
        return self._thread.submit("learning", lambda: self._work(job))

    def seconds_left(self, job: Job) -> float:
        if job.ready_at is not None:
            # A call that has already run for long is not about to end just because it is due.
            now = time.monotonic()
            return max(job.ready_at - now, (now - self._thread.doing.since) / 3)
        return sum(self._estimates(job))

    def replays(self) -> dict[str, Snapshot]:
        """Each buffer as it is now. Any thread may call."""
        with self._filling:
            return {name: lane.buffer.snapshot() for name, lane in self.lanes.items()}

    def abandon(self) -> None:
        """Drop the updates that are under way."""
        for lane in self.lanes.values():
            self.was_cut_short |= lane.abandon()

    def _estimates(self, job: Job) -> list[float]:
        return [
            lane.agent.cadence.updates_between(steps.start, steps.stop) * lane.seconds_per_update
            for lane, (steps, _, _) in zip(self.lanes.values(), job.orders.values(), strict=True)
        ]

    def _work(self, job: Job) -> Version:
        if self.has_finished:
            return self.latest
        began = time.monotonic()
        job.ready_at = began + self.seconds_left(job)
        try:
            with self._filling:
                for name, lane in self.lanes.items():
                    if name not in job.acted_with.lineup.frozen:
                        lane.buffer.extend(job.segments[name])
                        lane.buffer.revisit(job.revisited)
            self.before_each(job)
            if not (job.is_complete and not self._is_out_of_time() and self._learn(job)):
                self.was_cut_short = True
                self.abandon()
        except BaseException:
            self.has_finished = self.has_failed = self.was_cut_short = True
            raise
        finally:
            self.seconds += time.monotonic() - began
        self.after_each(job)
        self.latest = self._version()
        return self.latest

    def _learn(self, job: Job) -> bool:
        """Returns whether there was time for it all."""
        estimates = self._estimates(job)

        def work(lane: Lane, portion: float, afterwards: float) -> bool:
            for seconds in lane.work(portion):
                self._thread.begin("learning")
                job.ready_at = time.monotonic() + seconds + afterwards
                if seconds and self._is_out_of_time():
                    return False
            return True

        for at, (name, lane) in enumerate(self.lanes.items(), 1):
            order, afterwards = job.orders[name], sum(estimates[at:])
            if order.begins_update:
                if not work(lane, 1.0, afterwards):
                    return False
                if self._may_skip and order is not self._newest[name]:
                    lane.skip()
                else:
                    clock = order.steps.stop if name in self.roster.limits else job.stop
                    lane.begin(clock, job.acted_with.numbers[name])
            if not work(lane, order.portion, afterwards):
                return False
        return True

    def _version(self) -> Version:
        policies = self._frozen | {name: lane.policy for name, lane in self.lanes.items()}
        numbers = {name: lane.version for name, lane in self.lanes.items()}
        return Version(self._lineup(policies), numbers)

    def _is_out_of_time(self) -> bool:
        is_late = time.monotonic() > self._control.halted_at + _GRACE_SECONDS
        return is_late or self._control.error is not None

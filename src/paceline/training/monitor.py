"""What the supervisor does while it waits: deadlines, the progress display and the heartbeat."""

import math
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any, NamedTuple

from paceline.core.events import Event
from paceline.runs.lock import BEAT_SECONDS
from paceline.supervision.control import POLL_SECONDS
from paceline.supervision.threads import WatchedThread
from paceline.supervision.watchdog import Watchdog
from paceline.training.build import RunContext
from paceline.training.loop import WAITING_FOR_CALLER
from paceline.training.progress import ProgressDisplay
from paceline.training.reports import ReportQueue
from paceline.training.summary import OUT_OF_TIME
from paceline.workers import stacks

_GRACE = 3.0  # The seconds that a thread gets to finish its job, once the run is told to stop.
_SILENT_START_SECONDS = 0.5
_PHASES = {  # By the acting thread's activity.
    "starting the envs": "Starting the envs...",
    "loading steps": "Loading the stored steps...",
    "compiling": "Compiling the networks...",
    "starting the evaluation env": "Starting the evaluation env...",
}

Job = Callable[[], None]


class Threads(NamedTuple):
    acting: WatchedThread
    learner: WatchedThread
    evaluator: WatchedThread
    saver: WatchedThread
    callbacks: WatchedThread
    closer: WatchedThread
    logger: WatchedThread


class Monitor:
    def __init__(self, run: RunContext, threads: Threads, reports: ReportQueue, beat: Job) -> None:
        """`beat` writes the heartbeat, and is called once a second, on the logger's thread."""
        self._run, self._threads, self._reports, self._beat = run, threads, reports, beat
        settings = run.config.settings
        limits = settings.warn_after, settings.stall_timeout
        self.watchdog = Watchdog(threads, *limits, run.control, run.logger.event)
        self.ends_at = time.monotonic() + (settings.max_time or math.inf)
        self.progress: ProgressDisplay | None = None
        self.is_starting = True
        self._announced = set[str]()
        self._last_beat: futures.Future[None] | None = None
        self._next_beat_at, self._warn_caller_after = 0.0, settings.warn_after

    def run_on(self, thread: WatchedThread, label: str, job: Job, grace: float = _GRACE) -> bool:
        return self.wait(thread, thread.submit(label, job), grace)

    def wait(
        self,
        thread: WatchedThread,
        job: futures.Future[Any],
        grace: float = _GRACE,
        deadline: float = math.inf,
    ) -> bool:
        """Whether `job` got done before `deadline`, a stall, or `grace` after a stop."""
        began, control = time.monotonic(), self._run.control
        while not futures.wait([job], POLL_SECONDS).done:
            now = time.monotonic()
            is_late = now > min(deadline, max(began, control.halted_at) + grace)
            if is_late or thread in self.watchdog.stalled:
                return False
            if now >= self.ends_at:
                control.stop(OUT_OF_TIME)
            self.watchdog.check()
            self._warn_if_paused()
            if self.is_starting:
                self._say_what_is_starting(now - began)
            if self.progress is not None:
                self.progress.refresh()
            if now >= self._next_beat_at and (self._last_beat is None or self._last_beat.done()):
                self._next_beat_at = now + BEAT_SECONDS
                self._last_beat = self._threads.logger.submit("writing the heartbeat", self._beat)
        return True

    def _say_what_is_starting(self, seconds: float) -> None:
        message = _PHASES.get(self._threads.acting.activity.label, "")
        if self._threads.learner.activity.label == "compiling":
            message = _PHASES["compiling"]
        if message and seconds >= _SILENT_START_SECONDS and message not in self._announced:
            self._announced.add(message)
            self._run.logger.info(message)

    def _warn_if_paused(self) -> None:
        seconds = self.watchdog.seconds_in(self._threads.acting, WAITING_FOR_CALLER)
        if seconds >= self._warn_caller_after and (caller := self._reports.caller) is not None:
            self._warn_caller_after *= 4  # A loop body that is always slow gets few warnings.
            message = (
                f"Training has been paused for {seconds:.1f} s, until your loop asks for the next "
                "report. Call close() if you are done with this trainer."
            )
            stack = stacks.render(stacks.of_thread(caller))
            self._run.logger.event(Event("slow", message, stack=stack))

"""What the tools that run an env outside of training have in common."""

from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from paceline.config.run_settings import RunSettings
from paceline.display import console
from paceline.runs.logger import Logger
from paceline.supervision import signals
from paceline.supervision.control import POLL_SECONDS, Control
from paceline.supervision.threads import WatchedThread
from paceline.supervision.watchdog import Watchdog
from paceline.workers.faults import Supervision

T = TypeVar("T")


class SupervisedTask:
    """Runs one function on a watched thread, with a training run's timeouts and signal handling."""

    def __init__(self, settings: RunSettings) -> None:
        self.control = Control()
        self.logger = Logger()
        self.thread = WatchedThread("acting", self.control.fail)
        timeouts = settings.warn_after, settings.stall_timeout
        self._watchdog = Watchdog([self.thread], *timeouts, self.control, self.logger.event)
        # The envs print to standard error, because standard output is for the result.
        show, halt = console.err.write, self.control.halt
        self.supervision = Supervision(settings.limits, self.logger.event, show, halt)

    def run(self, work: Callable[[], T], close: Callable[[], None]) -> T:
        """`close` is called however `work` ends."""
        done = self.thread.submit("starting", work)
        try:
            with signals.stopping(self.control):
                while not futures.wait([done], POLL_SECONDS).done and not self._watchdog.stalled:
                    self._watchdog.check()
            signals.raise_outcome(self.control)
            return done.result()
        finally:
            futures.wait([done], 0 if self._watchdog.stalled else 3)
            close()
            self.thread.close()
            console.flush()

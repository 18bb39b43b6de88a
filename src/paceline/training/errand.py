"""What the tools that run an env outside of training have in common."""

from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from paceline.runs import console
from paceline.runs.background import Background, Inline
from paceline.runs.journal import Journal
from paceline.training import signals
from paceline.training.config import RunSettings
from paceline.training.control import POLL_SECONDS, Control
from paceline.training.watchdog import Watchdog
from paceline.workers.faults import Supervision

T = TypeVar("T")


class Errand:
    """One job on a watched thread, with the deadlines and signal handling that a run has."""

    def __init__(self, settings: RunSettings) -> None:
        self.control = Control()
        self.journal = Journal(None, True, Inline())
        self.thread = Background("acting", self.control.fail)
        self._watchdog = Watchdog([self.thread], settings, self.control, self.journal.event)
        # The envs print to standard error, because standard output is for the result.
        self.supervision = Supervision(
            settings.limits, self.journal.event, console.err.write, self.control.halt
        )

    def run(self, job: Callable[[], T], close: Callable[[], None]) -> T:
        """`close` is called however `job` ends."""
        done = self.thread.submit("starting", job)
        try:
            with signals.stopping(self.control):
                while not futures.wait([done], POLL_SECONDS).done and not self._watchdog.stalled:
                    self._watchdog.check()
            if (
                error := self.control.error
                or self.control.exit
                or signals.exception_for(self.control.reason)
            ) is not None:
                raise error
            return done.result()
        finally:
            futures.wait([done], 0 if self._watchdog.stalled else 3)
            close()
            self.thread.close()
            console.flush()

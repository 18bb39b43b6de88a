"""What the tools that run an env outside of training have in common."""

from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

from paceline.runs import console
from paceline.runs.background import Background
from paceline.runs.journal import Journal
from paceline.training import signals
from paceline.training.config import RunSettings
from paceline.training.control import POLL_SECONDS, Control
from paceline.training.watchdog import Watchdog

T = TypeVar("T")


class Errand:
    """One job on a watched thread, with the deadlines and signal handling that a run has."""

    def __init__(self, settings: RunSettings) -> None:
        self.control = Control()
        self.journal = Journal(None, True, self.control.fail)
        self.thread = Background("acting", self.control.fail)
        self._watchdog = Watchdog([self.thread], settings, self.control, self.journal.event)
        self.supervision: dict[str, Any] = {
            "limits": settings.limits,
            "notify": self.journal.event,
            "show": console.err.write,  # Standard output is for the result.
            "halt": self.control.halt,
        }
        """The arguments that a `Pool` needs."""

    def run(self, job: Callable[[], T], close: Callable[[], None]) -> T:
        """`close` is called however `job` ends."""
        done = self.thread.submit("starting", job)
        try:
            with signals.stopping(self.control):
                while not futures.wait([done], POLL_SECONDS).done and not self._watchdog.stalled:
                    self._watchdog.check()
            if (
                error := self.control.error or signals.exception_for(self.control.reason)
            ) is not None:
                raise error
            return done.result()
        finally:
            futures.wait([done], 0 if self._watchdog.stalled else 3)
            close()
            self.thread.close()
            self.journal.thread.close()
            console.flush()

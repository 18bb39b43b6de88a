"""The stop flag that all the threads of a run share, with the reason for the stop."""

import math
import threading
import time
from concurrent import futures
from typing import TypeVar

from paceline.errors import EnvQuit
from paceline.workers.faults import Halted

T = TypeVar("T")

POLL_SECONDS = 0.1


class Control:
    def __init__(self) -> None:
        self.halt = threading.Event()
        self.halted_at, self.reason = math.inf, ""
        self.signals = 0
        """How many stop signals have come. After the second, nothing is waited for."""
        self.error: BaseException | None = None
        self.has_caller_failed = False
        """Whether the loop over the reports has raised an exception."""
        self.exit: SystemExit | None = None
        """Set if the user's own code has called `sys.exit(0)`."""

    @property
    def is_hurried(self) -> bool:
        """Whether a signal or an error stopped the run, so that it should end soon."""
        return bool(self.signals or self.error or self.has_caller_failed)

    def stop(self, reason: str) -> None:
        """Ask the run to save and end. Safe in a signal handler."""
        if not self.reason:
            self.reason, self.halted_at = reason, time.monotonic()
            self.halt.set()

    def fail(self, error: BaseException) -> None:
        """Stop because a thread raised `error`. Only the first error is kept."""
        if isinstance(error, EnvQuit):
            self.stop(str(error))
        elif isinstance(error, SystemExit) and error.code in (0, None):
            self.exit = error
            self.stop("sys.exit")
        elif self.error is None and not isinstance(error, Halted):
            self.error = error
            self.stop("error")

    def raise_if_halted(self) -> None:
        if self.halt.is_set():
            raise Halted

    def result(self, future: futures.Future[T]) -> T:
        """Wait for a job of a watched thread. If that stalls, the watchdog halts the run."""
        while not future.done() and not futures.wait([future], POLL_SECONDS).done:
            self.raise_if_halted()
        if future.exception() is not None:
            raise Halted
        return future.result()

"""What passes between a run and its owner: reports one way, edits and "stop" the other."""

import collections
import contextlib
import queue
import threading
import time
from concurrent import futures
from dataclasses import dataclass
from typing import Any, TypeVar

from paceline.data.archive import Archive
from paceline.errors import EnvQuit
from paceline.runs.edits import Request
from paceline.workers.faults import Halted

T = TypeVar("T")

POLL_SECONDS = 0.1

Edits = dict[str, Any]


@dataclass(frozen=True)
class Report:
    run_id: str
    """The same after every resume."""
    steps: int
    updates: int
    """Gradient steps."""
    episodes: int
    return_mean: float
    """Of the last 100 training episodes. NaN before the first has ended."""
    seconds: float
    metrics: dict[str, float]
    """Everything that goes into metrics.jsonl, such as losses. Means since the last report."""


class Control:
    def __init__(self) -> None:
        self.halt = threading.Event()
        self.halted_at = float("inf")
        self.reason = ""
        self.signals = 0
        """How many times the user has asked for a stop. The second time, nothing is waited for."""
        self.error: BaseException | None = None
        self.exit: SystemExit | None = None
        """From the user's own code, which has asked to end the program with no error."""
        self.reports: queue.SimpleQueue[Report | None] = queue.SimpleQueue()
        """Ends with None."""
        self.reported = 0
        """How many reports have been made, whether or not callbacks still hold them up."""
        self.go_aheads: queue.SimpleQueue[Edits] = queue.SimpleQueue()
        """One to start, then one for each report that the owner is done with."""
        self.edits: Edits = {}
        """Those that go with the next go-ahead."""
        self._edits_by_report: dict[int, Edits] = {}
        self._states: dict[int, Archive] = {}
        self.reported_state: Archive | None = None
        """The agents as of the report that the owner got last."""
        self.requests: collections.deque[Request] = collections.deque()
        """Edits from other processes, which apply at the very next update."""
        self.owner: int | None = None
        """The thread that loops over the reports."""

    def go_ahead(self) -> None:
        edits, self.edits, self.owner = self.edits, {}, threading.get_ident()
        self.go_aheads.put(edits)

    def unapplied_edits(self) -> Edits:
        edits: Edits = {}
        with contextlib.suppress(queue.Empty):  # Never waits: the loop may take the last one.
            while True:
                edits |= self.go_aheads.get_nowait()
        for later in (self.edits, *self._edits_by_report.values()):
            edits |= later
        return edits

    def publish(self, report: Report, edits: Edits, state: Archive) -> None:
        """`edits` count as made by the owner, on receiving this report."""
        self._edits_by_report[report.steps], self._states[report.steps] = edits, state
        self.reports.put(report)

    def receive(self) -> Report | None:
        """Raises queue.Empty after a moment."""
        if (report := self.reports.get(timeout=POLL_SECONDS)) is not None:
            self.edits |= self._edits_by_report.pop(report.steps, {})
            self.reported_state = self._states.pop(report.steps, None)
        return report

    def stop(self, reason: str) -> None:
        """Ask the run to save and end. Safe in a signal handler."""
        if not self.reason:
            self.reason, self.halted_at = reason, time.monotonic()
            self.halt.set()

    def fail(self, error: BaseException) -> None:
        if isinstance(error, EnvQuit):
            self.stop(str(error))
        elif isinstance(error, SystemExit) and error.code in (0, None):
            self.exit = error
            self.stop("sys.exit")
        elif self.error is None and not isinstance(error, Halted):
            self.error = error
            self.stop("error")

    def result(self, future: futures.Future[T]) -> T:
        """Wait for a job of a watched thread. If that stalls, the monitor halts the run."""
        while not future.done() and not futures.wait([future], POLL_SECONDS).done:
            if self.halt.is_set():
                raise Halted
        if future.exception() is not None:
            raise Halted
        return future.result()

    def next_go_ahead(self) -> Edits:
        """The only wait without a limit: the owner's loop body takes as long as it likes."""
        while not self.halt.is_set():
            try:
                return self.go_aheads.get(timeout=POLL_SECONDS)
            except queue.Empty:
                continue
        raise Halted

"""Reports, and the queue that carries them to the caller who loops over a `Trainer`.

The caller acknowledges the start, and then each report that it is done with. Training runs at most
one report ahead of that.
"""

import queue
import threading
from dataclasses import dataclass

from paceline.actors.evaluator import Evaluation
from paceline.core.archive import Archive
from paceline.supervision.control import POLL_SECONDS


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
    """Everything that goes into metrics.jsonl, such as losses. Means since the last report.

    If the report has `evaluations`, this also has the last one's scores, and its "eval/steps".
    """
    evaluations: tuple[Evaluation, ...] = ()
    """Those that no earlier report had."""


class ReportQueue:
    def __init__(self) -> None:
        self.made = 0
        """How many reports the learner has made, whether or not callbacks still hold them."""
        self.acknowledgements = 0
        self.has_reader = True
        """False if the caller only waits for the run's end."""
        self.caller: int | None = None
        """The id of the thread that loops over the reports."""
        self.received_state: Archive | None = None
        """The agents as of the report that the caller received last."""
        self._reports: queue.SimpleQueue[tuple[Report, Archive] | None] = queue.SimpleQueue()
        self._changed = threading.Condition()

    def publish(self, report: Report, state: Archive) -> None:
        self._reports.put((report, state))

    def close(self) -> None:
        self._reports.put(None)

    def receive(self) -> Report | None:
        """None once the run has ended. Raises queue.Empty after `POLL_SECONDS`."""
        if (item := self._reports.get(timeout=POLL_SECONDS)) is None:
            return None
        report, self.received_state = item
        return report

    def acknowledge(self) -> None:
        with self._changed:
            self.acknowledgements, self.caller = self.acknowledgements + 1, threading.get_ident()
            self._changed.notify()

    def wait_for(self, count: int) -> bool:
        """Whether there have been `count` acknowledgements. Waits `POLL_SECONDS` at most."""
        with self._changed:
            return self._changed.wait_for(lambda: self.acknowledgements >= count, POLL_SECONDS)

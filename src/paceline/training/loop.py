"""The training loop itself: collect for a tick, hand that to the learner, and again.

With one learning policy, a tick is that policy's whole segment.
"""

import time
from collections.abc import Callable, Mapping

from paceline.errors import RunError
from paceline.runs.background import Background
from paceline.training.collector import Collecting
from paceline.training.config import RunSettings
from paceline.training.control import Control, Edits
from paceline.training.intervals import crosses
from paceline.training.learner import Job, Learner, Order
from paceline.training.lineup import Lineup
from paceline.training.pacer import Pacer

AWAITING_OWNER = "waiting for the loop body"

_PATIENT_ROUNDS = 1000


class Loop:
    def __init__(
        self,
        settings: RunSettings,
        first_steps: Mapping[str, int],
        steps_left: Callable[[Mapping[str, int]], float],
        collector: Collecting,
        learner: Learner,
        control: Control,
        thread: Background,
    ) -> None:
        """`first_steps` is where each learning policy's own count stands."""
        self._settings, self._collector, self._learner = settings, collector, learner
        self._tick_steps = learner.roster.cadence.segment_steps
        self._counts = {name: first_steps.get(name, 0) for name in learner.lanes}
        self._offset = sum(self._counts.values()) - collector.steps
        self._steps_left = steps_left
        self.pacer = Pacer(settings.pace, settings.policy_lag, learner, control)
        self._control, self._thread = control, thread
        self._reports = self._go_aheads = 0

    @property
    def steps(self) -> int:
        return self._offset + self._collector.steps

    def run(self) -> None:
        while (left := self._steps_left(self._counts)) > 0 and not self._learner.has_finished:
            start = self.steps
            # Ticks end at fixed multiples, so rounding up to whole rounds never accumulates.
            stop = min((start // self._tick_steps + 1) * self._tick_steps, start + left)
            self._thread.begin("waiting for the learner", is_timed=False)
            version, is_complete = self.pacer.version(is_last=stop == start + left), False
            edits = self._await_owner()
            try:
                self._collect(version.lineup, stop)
                is_complete = True
            finally:
                is_due = crosses(start, self.steps, self._settings.report_every)
                haul = self._collector.cut()
                spans = {k: range(n, n + haul.steps[k]) for k, n in self._counts.items()}
                self._counts = {name: span.stop for name, span in spans.items()}
                is_last = self._steps_left(self._counts) <= 0
                job = Job(
                    haul.segments,
                    {name: self._order(name, span, is_last) for name, span in spans.items()},
                    start,
                    self.steps,
                    version,
                    edits,
                    haul.info,
                    haul.matches,
                    haul.revisited,
                    ends_report=is_due or is_last,
                    is_last=is_last,
                    is_complete=is_complete,
                )
                self._reports += job.ends_report
                self.pacer.hand_over(job)

    def _collect(self, lineup: Lineup, stop: float) -> None:
        collector, idle_rounds, idle_since = self._collector, 0, 0.0
        while (before := self.steps) < stop and not self._learner.has_finished:
            collector.advance(lineup, stop - before, self.pacer)
            idle_rounds = 0 if self.steps > before else idle_rounds + 1
            if idle_rounds == 1:
                idle_since = time.monotonic()
            elif idle_rounds > _PATIENT_ROUNDS and (
                time.monotonic() - idle_since > self._settings.stall_timeout
            ):
                raise RunError(
                    f"The env runs, but no agent that learns has acted in {idle_rounds:,} rounds. "
                    "Check which agents it asks for actions, or raise stall_timeout."
                )

    def _order(self, name: str, steps: range, is_last: bool) -> Order:
        segment = self._learner.lanes[name].agent.cadence.segment_steps
        portion = max(len(steps), self._tick_steps / len(self._counts)) / segment
        if is_last or len(self._counts) == 1 or self._settings.pace == "serial":
            portion = 1.0
        return Order(steps, is_last or crosses(steps.start, steps.stop, segment), portion)

    def _await_owner(self) -> Edits:
        """Run at most one report ahead of the owner, whose edits apply here and so repeat."""
        edits: Edits = {}
        while self._is_ahead_of_owner() and not self._learner.has_finished:
            self._thread.begin(AWAITING_OWNER, is_timed=False)
            edits |= self._control.next_go_ahead()
            self._go_aheads += 1
        return edits

    def _is_ahead_of_owner(self) -> bool:
        if self._settings.pace == "realtime":  # Reports that the learner still owes do not count.
            is_due = self._go_aheads < max(1, self._control.reported)
            return is_due or not self._control.go_aheads.empty()
        return self._go_aheads < max(1, self._reports)

"""The training loop itself: collect a segment, hand it to the learner, and again."""

import math

from paceline.runs.background import Background
from paceline.training.collector import Collector
from paceline.training.config import RunSettings
from paceline.training.control import Control, Edits
from paceline.training.learner import Job, Learner
from paceline.training.pacer import Pacer

AWAITING_OWNER = "waiting for the loop body"


def crosses(start: int, stop: int, interval: int | None) -> bool:
    """Whether a multiple of `interval` lies in (start, stop]."""
    return interval is not None and stop // interval > start // interval


class Loop:
    def __init__(
        self,
        settings: RunSettings,
        behaviour: str,
        first_step: int,
        collector: Collector,
        learner: Learner,
        control: Control,
        thread: Background,
    ) -> None:
        self._settings, self._behaviour, self._collector = settings, behaviour, collector
        self._segment_steps = learner.agent.cadence.segment_steps
        self._first_step, self._total = first_step, settings.steps or math.inf
        self.pacer = Pacer(settings.pace, settings.policy_lag, learner, control)
        self._control, self._thread = control, thread
        self._reports = self._go_aheads = 0

    @property
    def steps(self) -> int:
        return self._first_step + self._collector.steps

    def run(self) -> None:
        while (start := self.steps) < self._total:
            # Segments end at fixed multiples, so rounding up to whole rounds never accumulates.
            stop = min((start // self._segment_steps + 1) * self._segment_steps, self._total)
            self._thread.begin("waiting for the learner", is_timed=False)
            version, is_complete = self.pacer.version(is_last=stop == self._total), False
            edits = self._await_owner()
            try:
                while self.steps < stop:
                    rounds = math.ceil((stop - self.steps) / self._collector.most_steps_per_round)
                    policies = {self._behaviour: version.policy}
                    self._collector.collect(policies, rounds, self.pacer.before_round)
                is_complete = True
            finally:
                is_due = crosses(start, self.steps, self._settings.report_every)
                job = Job(
                    self._collector.cut()[self._behaviour],
                    start,
                    self.steps,
                    version,
                    edits,
                    self._collector.info.take(),
                    ends_report=is_due or self.steps >= self._total,
                    is_complete=is_complete,
                )
                self._reports += job.ends_report
                self.pacer.hand_over(job)

    def _await_owner(self) -> Edits:
        """Run at most one report ahead of the owner, whose edits apply here and so repeat."""
        edits: Edits = {}
        while self._is_ahead_of_owner():
            self._thread.begin(AWAITING_OWNER, is_timed=False)
            edits |= self._control.next_go_ahead()
            self._go_aheads += 1
        return edits

    def _is_ahead_of_owner(self) -> bool:
        if self._settings.pace == "realtime":  # Reports that the learner still owes do not count.
            is_due = self._go_aheads < max(1, self._control.reported)
            return is_due or not self._control.go_aheads.empty()
        return self._go_aheads < max(1, self._reports)

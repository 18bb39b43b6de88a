"""The training loop: each iteration collects some steps and hands them to the learner.

With one learning policy, an iteration collects that policy's whole segment.
"""

import time
from collections.abc import Callable, Mapping

from paceline.actors.policy_snapshot import PolicySnapshot
from paceline.errors import RunError
from paceline.training.build import Components, RunContext
from paceline.training.learner import Learner
from paceline.training.pacer import Pacer
from paceline.training.reports import ReportQueue
from paceline.training.task import LearnerTask, UpdateRequest, crosses

WAITING_FOR_CALLER = "waiting for the loop body"

_MAX_IDLE_ROUNDS = 1000


class Loop:
    def __init__(
        self,
        run: RunContext,
        parts: Components,
        learner: Learner,
        reports: ReportQueue,
        steps_left: Callable[[Mapping[str, int]], float],
    ) -> None:
        """`steps_left` is given each learning policy's own count."""
        self._run, self._settings, self._collector = run, run.config.settings, parts.collector
        self._learner, self._reports, self._steps_left = learner, reports, steps_left
        self._pacer = Pacer(self._settings.pace, self._settings.policy_lag, learner, run.control)
        self._iteration_steps = parts.policy_map.cadence.segment_steps
        self._segment_steps = {k: x.agent.cadence.segment_steps for k, x in parts.learners.items()}
        self._collected = {name: run.counters.policy_steps.get(name, 0) for name in parts.learners}
        self._first_step = sum(self._collected.values()) - self._collector.steps
        self._reports_due = 0

    @property
    def steps(self) -> int:
        """Collected so far. The run's counters follow once the learner has had them."""
        return self._first_step + self._collector.steps

    def run(self) -> None:
        while (left := self._steps_left(self._collected)) > 0 and not self._learner.has_finished:
            start, length = self.steps, self._iteration_steps
            # Iterations end at fixed multiples, so rounding up to whole rounds never accumulates.
            stop = min((start // length + 1) * length, start + left)
            self._run.acting_thread.begin("waiting for the learner", is_timed=False)
            version, is_complete = self._pacer.version(is_last=stop == start + left), False
            acknowledgements = self._wait_for_caller()
            try:
                self._collect(version.snapshot, stop)
                is_complete = True
            finally:  # After a stop too, so that no step is lost.
                batch = self._collector.take_batch()
                spans = {k: range(n, n + batch.steps[k]) for k, n in self._collected.items()}
                self._collected = {name: span.stop for name, span in spans.items()}
                is_last = self._steps_left(self._collected) <= 0
                steps = range(start, self.steps)
                task = LearnerTask(
                    batch,
                    {name: self._request(name, span, is_last) for name, span in spans.items()},
                    steps,
                    version,
                    acknowledgements,
                    ends_report=is_last or crosses(steps, self._settings.report_every),
                    is_last=is_last,
                    is_complete=is_complete,
                )
                self._reports_due += task.ends_report
                self._pacer.submit(task)

    def _collect(self, snapshot: PolicySnapshot, stop: float) -> None:
        collector, time_spent = self._collector, self._run.counters.time_spent
        idle_rounds, idle_since = 0, 0.0
        while (before := self.steps) < stop and not self._learner.has_finished:
            collector.advance(snapshot, stop - before, self._pacer)
            time_spent.update(collector.seconds, waiting=self._pacer.seconds_waited)
            idle_rounds = 0 if self.steps > before else idle_rounds + 1
            if idle_rounds == 1:
                idle_since = time.monotonic()
            elif idle_rounds > _MAX_IDLE_ROUNDS and (
                time.monotonic() - idle_since > self._settings.stall_timeout
            ):
                raise RunError(
                    f"The env runs, but no agent that learns has acted in {idle_rounds:,} rounds. "
                    "Check which agents it asks for actions, or raise stall_timeout."
                )

    def _request(self, name: str, steps: range, is_last: bool) -> UpdateRequest:
        segment, policies = self._segment_steps[name], len(self._segment_steps)
        share = max(len(steps), self._iteration_steps / policies) / segment
        if is_last or policies == 1 or self._settings.pace == "serial":
            share = 1.0
        return UpdateRequest(steps, is_last or crosses(steps, segment), share)

    def _wait_for_caller(self) -> int:
        """Stay at most one report ahead. Returns how many acknowledgements count from here on.

        This is the only wait with no deadline: the caller's loop body takes as long as it likes.
        """
        reports, is_realtime = self._reports, self._settings.pace == "realtime"
        needed = max(1, reports.made if is_realtime else self._reports_due)
        if reports.acknowledgements < needed:
            self._run.acting_thread.begin(WAITING_FOR_CALLER, is_timed=False)
            while not (self._learner.has_finished or reports.wait_for(needed)):
                self._run.control.raise_if_halted()
        return reports.acknowledgements if is_realtime else needed

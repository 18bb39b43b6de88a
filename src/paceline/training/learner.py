"""The learner. Its thread alone changes the agents and their buffers, one task at a time."""

import time
from collections.abc import Sequence
from concurrent.futures import Future

from paceline.training.build import Components, RunContext
from paceline.training.policy_learner import PolicyLearner
from paceline.training.task import Hook, LearnerTask, PolicyVersion, UpdateRequest

_GRACE_SECONDS = 1.0  # How long an update may go on once the run has been told to stop.


class Learner:
    def __init__(self, run: RunContext, parts: Components, hooks: Sequence[Hook] = ()) -> None:
        self._thread, self._control, self._counters = run.learner_thread, run.control, run.counters
        self._policy_map, self._scheduler, self._learners, _ = parts
        self._hooks, self._may_skip = hooks, run.config.settings.pace == "realtime"
        self._frozen = {k: parts.policy_map.agents[k].policy() for k in parts.policy_map.frozen}
        self._newest: dict[str, UpdateRequest] = {}  # Each policy's latest that begins an update.
        self.latest = self._version()
        self.is_stopped = self.was_cut_short = False
        self.has_failed = False
        """Whether an update has raised an exception, and so may have been left half done."""

    @property
    def has_finished(self) -> bool:
        """From then on, tasks are dropped. So a stop condition ends each run at the same step."""
        return self.is_stopped or self.has_failed or bool(self._counters.stopped_by)

    def submit(self, task: LearnerTask) -> Future[PolicyVersion]:
        self._newest |= {name: x for name, x in task.requests.items() if x.begins_update}
        return self._thread.submit("learning", lambda: self._run(task))

    def seconds_left(self, task: LearnerTask) -> float:
        if task.ready_at is None:
            return sum(self._estimates(task))
        # A call that has already run for long is not about to end just because it is due.
        now = time.monotonic()
        return max(task.ready_at - now, (now - self._thread.activity.since) / 3)

    def abandon(self) -> None:
        """Drop the updates that are under way."""
        for learner in self._learners.values():
            self.was_cut_short |= learner.abandon()

    def _run(self, task: LearnerTask) -> PolicyVersion:
        if self.has_finished:
            return self.latest
        began = time.monotonic()
        task.ready_at = began + self.seconds_left(task)
        try:
            for name, learner in self._learners.items():
                if name not in task.acted_with.snapshot.frozen:
                    learner.add(task.batch.segments[name], task.batch.offline_steps)
            for hook in self._hooks:
                hook.before_update(task)
            if not (task.is_complete and not self._is_out_of_time() and self._update(task)):
                self.was_cut_short = True
                self.abandon()
        except BaseException:
            self.has_failed = self.was_cut_short = True
            raise
        self._counters.time_spent["learning"] += time.monotonic() - began
        for hook in self._hooks:
            hook.after_update(task)
        self.latest = self._version()
        return self.latest

    def _update(self, task: LearnerTask) -> bool:
        """Returns False if a stop cut it short."""
        estimates = self._estimates(task)

        def work(learner: PolicyLearner, share: float, seconds_after: float) -> bool:
            for seconds in learner.work(share):
                self._thread.begin("learning")
                task.ready_at = time.monotonic() + seconds + seconds_after
                if seconds and self._is_out_of_time():
                    return False
            return True

        for position, (name, learner) in enumerate(self._learners.items(), 1):
            request, seconds_after = task.requests[name], sum(estimates[position:])
            if request.begins_update:
                if not work(learner, 1.0, seconds_after):  # The rest of the previous one.
                    return False
                if self._may_skip and request is not self._newest[name]:
                    learner.skip()
                else:
                    steps = request.steps if name in self._policy_map.limits else task.steps
                    learner.begin(steps.stop, task.acted_with.updates[name])
            if not work(learner, request.share, seconds_after):
                return False
        return True

    def _estimates(self, task: LearnerTask) -> list[float]:
        """Seconds for each policy."""
        spans = (request.steps for request in task.requests.values())
        return [
            x.agent.cadence.updates_between(steps.start, steps.stop) * x.seconds_per_update
            for x, steps in zip(self._learners.values(), spans, strict=True)
        ]

    def _version(self) -> PolicyVersion:
        policies = self._frozen | {name: x.policy for name, x in self._learners.items()}
        updates = {name: x.version for name, x in self._learners.items()}
        return PolicyVersion(self._scheduler.snapshot(policies), updates)

    def _is_out_of_time(self) -> bool:
        is_late = time.monotonic() > self._control.halted_at + _GRACE_SECONDS
        return is_late or self._control.error is not None

"""The hook that decides when a checkpoint is due, and what goes into it."""

import math
import time
from concurrent.futures import Future

from paceline.core.archive import Archive
from paceline.runs import commands
from paceline.runs.saver import Saver
from paceline.training.build import Components, RunContext
from paceline.training.hooks.evaluation import EvaluationHook
from paceline.training.task import Hook, LearnerTask, crosses

# Keeping a state to fall back on may take this share of the time, averaged over these seconds.
_FALLBACK_SHARE, _FALLBACK_WINDOW = 0.005, 10.0


class CheckpointHook(Hook):
    """It only takes snapshots, which the saver's thread writes. Futures hold any problem."""

    def __init__(
        self, run: RunContext, parts: Components, evaluations: EvaluationHook, saver: Saver
    ) -> None:
        self._run, self._settings, self._parts = run, run.config.settings, parts
        self._evaluations, self._saver = evaluations, saver
        self._saved_at, self._is_due = time.monotonic(), False
        self.first_state = self._fallback_state = self._state()
        self._next_fallback_at = -math.inf
        self.is_requested = False
        """Any thread may set it, to have a checkpoint saved after the next update."""

    def after_update(self, task: LearnerTask) -> None:
        if not task.is_complete:
            return
        is_last = task.is_last or bool(self._run.counters.stopped_by)
        ends_interval = crosses(task.steps, self._settings.checkpoint_every)
        if ends_interval or is_last:
            self._log_images(task.steps.stop)
        if is_last:
            return  # The supervisor saves the last one.
        is_old = time.monotonic() - self._saved_at >= self._settings.checkpoint_time
        self._is_due = self._is_due or ends_interval or is_old
        if self.is_requested:
            self.is_requested, self._is_due = False, True
            self._run.logger.event(commands.saving(task.steps.stop))
        if self._is_due and not self._saver.is_behind:  # A slow disk postpones it.
            self.save()
        else:
            self._keep_fallback()

    def save(self) -> Future[str | None]:
        self._fallback_state = self._state()
        return self.save_fallback()

    def save_fallback(self) -> Future[str | None]:
        """The agents as they were after a recent update. Any thread may call this at any time."""
        self._saved_at, self._is_due = time.monotonic(), False
        learners = self._parts.learners if self._settings.save_replay else {}
        buffers = {name: learner.snapshot_buffer() for name, learner in learners.items()}
        return self._saver.save(self._fallback_state, buffers)

    def _state(self) -> Archive:
        """All of a checkpoint but the replay."""
        state = self._parts.policy_map.to_archive()
        for part in self._parts.scheduler, self._run.counters, self._evaluations:
            state = state.joined(part.to_archive())
        return state

    def _keep_fallback(self) -> None:
        if (began := time.monotonic()) >= self._next_fallback_at:
            self._fallback_state = self._state()
            pause = (time.monotonic() - began) / _FALLBACK_SHARE
            self._next_fallback_at = max(self._next_fallback_at, began - _FALLBACK_WINDOW) + pause

    def _log_images(self, step: int) -> None:
        key = self._parts.policy_map.key
        for name, learner in self._parts.learners.items():
            images = learner.agent.pictures(learner.buffer)
            self._run.logger.images(step, {key(name, tag): x for tag, x in images.items()})

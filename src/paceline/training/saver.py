"""When checkpoints are taken. The learner only takes a snapshot; another thread writes it."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from paceline.data import archive
from paceline.data.archive import Archive, DamagedError
from paceline.data.events import Event
from paceline.data.snapshots import Snapshot
from paceline.runs import divergence
from paceline.runs.background import Background
from paceline.runs.checkpoints import Checkpoints
from paceline.runs.journal import Journal
from paceline.training.config import RunSettings

_MOST_WAITING = 2


class Saver:
    def __init__(
        self, store: Checkpoints, settings: RunSettings, thread: Background, journal: Journal
    ) -> None:
        self._store, self._settings, self._thread, self._journal = store, settings, thread, journal
        self._saved_at, self._is_due = time.monotonic(), False
        self._unwritten_best: list[Archive] = []
        self._has_warned = False
        self.best: dict[str, Any] | None = None
        """The best agent's `score` and `steps`, and what it was `judged_by`."""
        with contextlib.suppress(DamagedError):
            self.best = archive.read(store.best).header["best"]

    def is_due(self, interval_ended: bool) -> bool:
        """A slow disk postpones a checkpoint rather than letting snapshots pile up."""
        is_old = time.monotonic() - self._saved_at >= self._settings.checkpoint_time
        self._is_due = self._is_due or interval_ended or is_old
        return self._is_due and self._thread.backlog < _MOST_WAITING

    def save(self, state: Archive, replays: Mapping[str, Snapshot]) -> Future[str | None]:
        """The future holds what went wrong, if anything did."""
        self._saved_at, self._is_due = time.monotonic(), False
        return self._submit("writing a checkpoint", lambda: self._write(state, replays))

    def roll_back(self, first_state: Archive) -> Future[str | None]:
        """After divergence: make the newest checkpoint one whose weights work.

        `first_state` is what the run started from, in case it has no such checkpoint.
        """

        def roll_back() -> None:
            step = next(filter(self._works, reversed(self._store.steps())), None)
            if step is None and not divergence.has_diverged(first_state):
                self._write(first_state, {})
                step = first_state.header["run"]["steps"]
            if step is None:
                message = "No checkpoint has weights that work. Start a new run."
            else:
                self._store.set_aside_after(step, "diverged")
                message = (
                    f"The run has diverged, and goes back to step {step:,}. Lower the learning "
                    "rate with `paceline set RUN lr=...` (pl.set in Python), and then resume."
                )
            self._journal.event(Event("diverged", message, facts={"at": step}))

        return self._submit("going back to a checkpoint", roll_back)

    def is_best(self, score: float) -> bool:
        """A tie goes to the later agent, which has usually become the steadier."""
        return score >= self.best["score"] if self.best else math.isfinite(score)

    def save_best(self, state: Archive, score: float, steps: int, judged_by: str) -> None:
        self.best = {"score": score, "steps": steps, "judged_by": judged_by}
        # Only the newest of several that are waiting gets written.
        self._unwritten_best[:] = [Archive(state.header | {"best": self.best}, state.arrays)]
        self._submit("writing the best agent", self._write_best)

    def after_writes(self, job: Callable[[], None]) -> None:
        """Do `job` once everything that has been asked for so far is written."""
        self._thread.submit("logging", job)

    def _write(self, state: Archive, replays: Mapping[str, Snapshot]) -> None:
        step, keep = state.header["run"]["steps"], self._settings.keep_checkpoints
        has_diverged = divergence.has_diverged(state)
        state = Archive(state.header | {"diverged": has_diverged}, state.arrays)
        self._store.save(
            step, state, replays, keep, lambda: self._thread.begin("writing a checkpoint")
        )
        self._journal.event(Event("checkpoint", f"Saved step {step:,}.", "record", {"at": step}))
        if has_diverged and not self._has_warned:
            self._has_warned = True
            message = (
                f"By step {step:,} some weights are NaN or over {divergence.MAX_WEIGHT:g}, so "
                "learning has probably diverged. The last checkpoint from before that is kept."
            )
            self._journal.event(Event("large_weights", message))

    def _works(self, step: int) -> bool:
        try:
            return not divergence.has_diverged(archive.read(self._store.path(step)))
        except DamagedError:
            return False

    def _write_best(self) -> None:
        if self._unwritten_best:
            self._store.save_best(self._unwritten_best.pop())

    def _submit(self, label: str, write: Callable[[], None]) -> Future[str | None]:
        def attempt() -> str | None:
            if self._journal.folder is None:
                return "The run folder is no longer this trainer's."
            try:
                write()
            except OSError as error:
                problem = (
                    f"Cannot save a checkpoint: {error.strerror or error}. The earlier ones are "
                    "intact. Free some space, or set save_replay=false next time."
                )
                self._journal.event(Event("save_failed", problem))
                return problem
            return None

        return self._thread.submit(label, attempt)

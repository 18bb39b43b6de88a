"""Writes checkpoints and the best agent on a thread, so that a slow disk holds up nothing."""

import contextlib
import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from paceline.core import archive, files
from paceline.core.archive import Archive, DamagedError
from paceline.core.events import Event, Notify
from paceline.replay.snapshots import BufferSnapshot
from paceline.runs import divergence
from paceline.runs.checkpoints import Checkpoints
from paceline.runs.folder import RunFolder
from paceline.supervision.threads import WatchedThread

_MAX_BACKLOG = 2
_WRITING = "writing a checkpoint"


class Saver:
    def __init__(self, folder: RunFolder, keep: int, thread: WatchedThread, notify: Notify) -> None:
        self.store = store = Checkpoints(folder)
        self._folder, self._keep, self._thread, self._notify = folder, keep, thread, notify
        self._unwritten_best: list[Archive] = []
        self._best_works = False
        self.best: dict[str, Any] | None = None
        """The best agent's `score` and `steps`, and what it was `judged_by`."""
        with contextlib.suppress(DamagedError):
            saved = archive.read(store.best)
            self.best, self._best_works = saved.header["best"], not divergence.has_diverged(saved)

    @property
    def is_behind(self) -> bool:
        return self._thread.backlog >= _MAX_BACKLOG

    def save(self, state: Archive, replays: Mapping[str, BufferSnapshot]) -> Future[str | None]:
        """The future holds what went wrong, if anything did."""
        return self._submit(_WRITING, lambda: self._write(state, replays))

    def roll_back(self, first_state: Archive) -> Future[str | None]:
        """After divergence: make the newest checkpoint one whose weights work.

        `first_state` is what the run started from, in case it has no such checkpoint.
        """

        def roll_back() -> None:
            step = divergence.newest_working(self.store)
            if step is None and not divergence.has_diverged(first_state):
                self._write(first_state, {})
                step = first_state.header["run"]["steps"]
            if step is None:
                message = "No checkpoint has weights that work. Start a new run."
            else:
                self.store.set_aside_after(step, "diverged")
                message = (
                    f"The run has diverged, and goes back to step {step:,}. Lower the learning "
                    "rate with `paceline set RUN lr=...` (pl.set in Python), and then resume."
                )
            self._notify(Event("diverged", message, facts={"at": step}))

        return self._submit("going back to a checkpoint", roll_back)

    def is_best(self, score: float) -> bool:
        """A tie goes to the later agent, which has usually become the steadier."""
        return score >= self.best["score"] if self.best else math.isfinite(score)

    def save_best(self, state: Archive, score: float, steps: int, judged_by: str) -> None:
        """Diverged weights never displace working ones: earlier weights earned the score."""
        works = not divergence.has_diverged(state)
        if self._best_works and not works:
            return
        self._best_works = works
        self.best = {"score": score, "steps": steps, "judged_by": judged_by}
        # Only the newest of several that are waiting gets written.
        self._unwritten_best[:] = [Archive(state.header | {"best": self.best}, state.arrays)]
        self._submit("writing the best agent", self._write_best)

    def after_writes(self, job: Callable[[], None]) -> None:
        """Do `job` once everything that has been asked for so far is written."""
        self._thread.submit("logging", job)

    def _write(self, state: Archive, replays: Mapping[str, BufferSnapshot]) -> None:
        step, thread = state.header["run"]["steps"], self._thread
        has_diverged = divergence.has_diverged(state)
        state = Archive(state.header | {"diverged": has_diverged}, state.arrays)
        self.store.save(step, state, replays, self._keep, lambda: thread.begin(_WRITING))
        self._notify(Event("checkpoint", f"Saved step {step:,}.", "record", {"at": step}))
        if has_diverged:
            message = (
                f"By step {step:,} some weights are NaN or over {divergence.MAX_WEIGHT:g}, so "
                "learning has probably diverged. A resume goes back to before that."
            )
            self._notify(Event("large_weights", message, once=True))

    def _write_best(self) -> None:
        if self._unwritten_best:
            self.store.save_best(self._unwritten_best.pop())

    def _submit(self, label: str, write: Callable[[], None]) -> Future[str | None]:
        def attempt() -> str | None:
            if self._folder.lock is None or not self._folder.lock.is_mine():
                return "The run folder is no longer this trainer's."
            try:
                write()
            except OSError as error:
                fix = files.remedy(error)
                if not isinstance(error, files.FileInUseError):
                    fix += ", or set save_replay=false next time"
                problem = (
                    f"Cannot save a checkpoint: {error.strerror or error}. The earlier ones are "
                    f"intact. {fix}."
                )
                self._notify(Event("save_failed", problem))
                return problem
            return None

        return self._thread.submit(label, attempt)

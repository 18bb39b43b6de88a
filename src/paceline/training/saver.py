"""When checkpoints are taken. The learner only takes a snapshot; another thread writes it."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from paceline.data import archive
from paceline.data.archive import Archive, DamagedError
from paceline.data.buffer import Buffer
from paceline.data.events import Event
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
        self.best: dict[str, Any] | None = None
        """The best agent's `score` and `steps`, and what it was `judged_by`."""
        with contextlib.suppress(DamagedError):
            self.best = archive.read(store.best).header["best"]

    def is_due(self, interval_ended: bool) -> bool:
        """A slow disk postpones a checkpoint rather than letting snapshots pile up."""
        is_old = time.monotonic() - self._saved_at >= self._settings.checkpoint_time
        self._is_due = self._is_due or interval_ended or is_old
        return self._is_due and self._thread.backlog < _MOST_WAITING

    def save(self, state: Archive, buffers: Mapping[str, Buffer], step: int) -> Future[str | None]:
        """The future holds what went wrong, if anything did."""
        self._saved_at, self._is_due = time.monotonic(), False
        snapshots = {k: x.snapshot() for k, x in buffers.items() if self._settings.save_replay}
        label, keep = "writing a checkpoint", self._settings.keep_checkpoints

        def write() -> None:
            self._store.save(step, state, snapshots, keep, lambda: self._thread.begin(label))
            self._journal.event(
                Event("checkpoint", f"Saved step {step:,}.", "record", {"at": step})
            )

        return self._thread.submit(label, lambda: self._attempt(write))

    def is_best(self, score: float) -> bool:
        """A tie goes to the later agent, which has usually become the steadier."""
        return score >= self.best["score"] if self.best else math.isfinite(score)

    def save_best(self, state: Archive, score: float, steps: int, judged_by: str) -> None:
        self.best = {"score": score, "steps": steps, "judged_by": judged_by}
        # Only the newest of several that are waiting gets written.
        self._unwritten_best[:] = [Archive(state.header | {"best": self.best}, state.arrays)]
        self._thread.submit("writing the best agent", lambda: self._attempt(self._write_best))

    def _write_best(self) -> None:
        if self._unwritten_best:
            self._store.save_best(self._unwritten_best.pop())

    def _attempt(self, write: Callable[[], None]) -> str | None:
        if self._journal.folder is None:
            return "The run folder is no longer this trainer's."
        try:
            write()
        except OSError as error:
            problem = (
                f"Cannot save a checkpoint: {error.strerror or error}. "
                "The earlier ones are intact. Free some space, or set save_replay=false next time."
            )
            self._journal.event(Event("save_failed", problem))
            return problem
        return None

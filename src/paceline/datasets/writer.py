"""`EpisodeWriter`: records the steps of a hand-written loop."""

import os
import time
import weakref
from pathlib import Path
from typing import Any, Self

import numpy as np

from paceline.core.policy import Decision, StateSize
from paceline.core.rows import Records, Status
from paceline.core.specs import Spec
from paceline.datasets import native
from paceline.errors import InputError
from paceline.replay import recording
from paceline.replay.adder import Adder
from paceline.replay.recording import Recording
from paceline.replay.staging import Staging

_SAVE_SECONDS = 5.0
_MAX_SAVING_SHARE = 0.05  # Of wall time. Each save rewrites the file, so large ones are saved less.


class EpisodeWriter(Adder):
    """Takes steps as a `Buffer` does, by `add` and `add_batch`.

    The file is saved atomically, every few seconds and on closing.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        observation_space: Any,
        action_space: Any,
        *,
        force: bool = False,
    ) -> None:
        path, spec = Path(path).expanduser(), Spec.from_spaces(observation_space, action_space)
        native.require_unused(path, force)
        self._staging, self._file = Staging(1), _File(path.absolute(), spec)
        self._file.save()
        self._finalizer = weakref.finalize(self, self._file.save)

    def close(self) -> None:
        """An unfinished episode is kept, marked as truncated."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _on_step(self) -> None:
        if not self._finalizer.alive:
            raise InputError("This EpisodeWriter is closed. Open another, with another name.")
        batch = self._staging.take(self._file.spec, StateSize(), lambda *step: Decision(*step[-2:]))
        rows, decisions = batch.segment
        self._file.add(rows, decisions["action"], batch.masks[0] if batch.has_mask[0] else None)


class _File:
    def __init__(self, path: Path, spec: Spec) -> None:
        self._path, self.spec = path, spec
        self._rows, self._actions = bytearray(), bytearray()
        self._latest: dict[tuple[int, int], int] = {}  # The index of each (env, agent)'s last row.
        self._save_at = 0.0

    def add(self, rows: Records, actions: Records, mask: Any) -> None:
        """One step: the row it leads to, after the row it starts from (with `mask`) if new."""
        if len(self._rows) + len(self._actions) + 2 * rows.nbytes > recording.MAX_BYTES - 2**26:
            raise InputError(f"{self._path} is full. Go on in another file of the same folder.")
        slot = int(rows["env"][0]), int(rows["agent"][0])
        if mask is not None and rows["status"][0] != Status.FIRST:
            np.frombuffer(self._rows, rows.dtype)["mask"][self._latest[slot]] = mask
        self._rows += rows.tobytes()
        self._actions += actions.tobytes()
        self._latest[slot] = len(self._rows) // rows.itemsize - 1
        if time.monotonic() >= self._save_at:
            self.save()

    def save(self) -> None:
        began, spec = time.monotonic(), self.spec
        rows = np.frombuffer(self._rows, spec.row_dtype)
        actions = np.frombuffer(self._actions, spec.action_dtype)
        episodes = Recording.of(spec, rows, actions, str(self._path))
        del rows, actions  # A bytearray cannot grow while a view exists, even one in a traceback.
        self._save_at = began + _SAVE_SECONDS
        native.write(self._path, episodes)
        self._save_at = max(self._save_at, began + (time.monotonic() - began) / _MAX_SAVING_SHARE)

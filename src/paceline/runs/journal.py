"""Everything that a run has to say, to the screen and to its folder. Any thread may call."""

import collections
import io
import json
import math
import re
import threading
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from paceline.data.archive import write_atomically
from paceline.data.events import Event
from paceline.data.rows import Array
from paceline.runs import console, notebook, tensorboard
from paceline.runs.background import Background, Inline
from paceline.runs.folder import RunFolder, to_json

MOST_ENV_OUTPUT = 64 * 2**20
"""Characters of the envs' own printing that output.log takes, for each start of the run."""

_WARNINGS_AT_ONCE, _QUIET_SECONDS = 5, 10.0
_LONGEST_BACKLOG = 1000


class Journal:
    """Files are written on `thread`, so a slow or full disk never holds up training."""

    def __init__(
        self, folder: RunFolder | None, is_quiet: bool, thread: Background | Inline
    ) -> None:
        self.folder, self._is_quiet, self._thread = folder, is_quiet, thread
        self.steps: Callable[[], int] = lambda: 0
        """Where the run stands, for the events' records."""
        self.returns: list[dict[str, Any]] = []
        """The records of `metrics`, with nothing but what a notebook draws."""
        self._tensorboard: tensorboard.EventFile | None = None
        self._env_output = 0
        self._lock = threading.Lock()
        self._warned_at: collections.deque[float] = collections.deque(maxlen=_WARNINGS_AT_ONCE)
        self._stacks_shown: collections.deque[str] = collections.deque(maxlen=8)
        self._held_back = 0
        self._failing: set[str] = set()

    def begin_at(self, step: int) -> None:
        """Drop what an earlier attempt logged after `step`, which is about to happen again."""
        if (folder := self.folder) is not None:
            self._tensorboard = tensorboard.EventFile(step)
            self._submit(folder.metrics.name, lambda path: self._trim(path, step))

    def say(self, text: str) -> None:
        self.log(text)
        if not self._is_quiet:
            console.out.line(text)

    def log(self, text: str) -> None:
        if self.folder is not None:
            self._append(self.folder.log, f"{text}\n")

    def event(self, event: Event) -> None:
        if self.folder is not None:
            now = datetime.now(UTC).isoformat(timespec="milliseconds")
            record = {"time": now, "steps": self.steps(), "event": event.kind}
            record |= {"message": event.message, **event.facts}
            self._append_record(self.folder.events, record | {"stack": event.stack or None})
        if event.level == "info":
            self.say(event.message)
        elif event.level == "warning":
            self._warn(event)

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        self.returns.append(notebook.drawn_part({"steps": step, **values}))
        folder, events = self.folder, self._tensorboard
        if folder is not None and events is not None:
            self._append_record(folder.metrics, {"steps": step, **values})
            finite = {key: value for key, value in values.items() if math.isfinite(value)}
            self._submit(events.name, lambda path: append(path, events.scalars(step, finite)))

    def pictures(self, step: int, pictures: Mapping[str, Array]) -> None:
        """Each goes to TensorBoard, and replaces the file of its name in `pictures/`."""
        folder, events = self.folder, self._tensorboard
        if folder is None or events is None or not pictures:
            return

        def write(place: Path) -> None:
            place.mkdir(exist_ok=True)
            for name, pixels in pictures.items():
                png, path = _png(pixels), place / (re.sub(r"[^\w.-]", "_", name) + ".png")
                write_atomically(path, png, durable=False)
                append(folder.root / events.name, events.picture(step, name, png, pixels.shape))

        self._submit(folder.pictures.name, write)

    def env_output(self, text: str) -> None:
        console.out.write(text)
        if self.folder is None or self._thread.backlog > _LONGEST_BACKLOG:
            return
        if self._env_output < MOST_ENV_OUTPUT:
            self._env_output += len(text)
            is_last = self._env_output >= MOST_ENV_OUTPUT
            self._append(self.folder.log, text + "\n[No more env output is kept.]\n" * is_last)

    def replace(self, path: Path, values: Mapping[str, Any], durable: bool) -> None:
        data = to_json(values, 1).encode()
        self._submit(path.name, lambda path: write_atomically(path, data, durable=durable))

    def _warn(self, event: Event) -> None:
        """A storm of faults is summed up on the screen. events.jsonl has every one."""
        with self._lock:
            now = time.monotonic()
            is_storm = len(self._warned_at) == _WARNINGS_AT_ONCE and (
                now - self._warned_at[0] < _QUIET_SECONDS
            )
            is_new = event.stack not in self._stacks_shown
            text = f"Warning: {event.message}" + f"\n{event.stack}" * (bool(event.stack) and is_new)
            self.log(text)
            if is_storm and event.kind in ("fault", "slow"):
                self._held_back += 1
                return
            if self._held_back:
                console.warn(f"({self._held_back} more warnings of this kind were not shown.)")
            self._warned_at.append(now)
            self._stacks_shown.extend([event.stack] * is_new)
            self._held_back = 0
        console.warn(text)

    def _trim(self, path: Path, step: int) -> None:
        kept = [record for record in read_lines(path) if record.get("steps", 0) <= step]
        self.returns[:0] = map(notebook.drawn_part, kept)
        write_atomically(path, "".join(map(to_json, kept)).encode())

    def _append(self, path: Path, text: str) -> None:
        self._submit(path.name, lambda path: append(path, text.encode(errors="replace")))

    def _append_record(self, path: Path, record: Mapping[str, Any]) -> None:
        self._submit(path.name, lambda path: append_record(path, record))

    def _submit(self, name: str, write: Callable[[Path], None]) -> None:
        """`write` is given the path of `name` in the folder, wherever that is by then."""

        def attempt() -> None:
            if (folder := self.folder) is None:
                return
            try:
                write(path := folder.root / name)
            except OSError as error:
                if name not in self._failing:
                    self._failing.add(name)
                    console.warn(f"Warning: Cannot write {path}: {error.strerror}. Going on.")

        self._thread.submit(f"writing {name}", attempt)


def append_record(path: Path, record: Mapping[str, Any]) -> None:
    """To a .jsonl file, on a line of its own even if a kill has cut the last one short."""
    with path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        is_cut = file.read(1) not in (b"", b"\n")
    append(path, (b"\n" if is_cut else b"") + to_json(record).encode())


def append(path: Path, data: bytes) -> None:
    """All of `data` or none, so that a full disk leaves no half record."""
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            while data:
                data = data[file.write(data) :]
        except OSError:
            file.truncate(size)
            raise


def read_lines(
    path: Path, last_bytes: int | None = None, on_damage: Callable[[int], None] | None = None
) -> list[dict[str, Any]]:
    """The whole records of a .jsonl file, or of its end. `on_damage` gets other lines' numbers."""
    records = []
    try:
        with path.open("rb") as file:
            file.seek(0 if last_bytes is None else max(0, path.stat().st_size - last_bytes))
            lines = file.readlines()
    except FileNotFoundError:
        return []
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if isinstance(record, dict):
            records.append(record)
        elif on_damage and line.strip() and line.endswith(b"\n"):  # The last may be on its way.
            on_damage(number)
    return records


def _png(pixels: Array) -> bytes:
    from PIL import Image

    Image.fromarray(pixels).save(data := io.BytesIO(), "PNG")
    return data.getvalue()

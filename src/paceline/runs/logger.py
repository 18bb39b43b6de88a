"""The logger: it prints a run's messages, and passes everything to its sinks. Thread-safe."""

import collections
import dataclasses
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime

from paceline.core.events import Event, Notify
from paceline.core.rows import Array
from paceline.display import console
from paceline.runs.sinks import Record, Sink
from paceline.supervision.threads import WatchedThread

MAX_ENV_OUTPUT = 64 * 2**20
"""How many characters of the envs' own output the sinks get, for each start of the run."""

_MAX_WARNINGS, _WARNING_WINDOW_SECONDS = 5, 10.0
_MAX_BACKLOG = 1000


class Logger:
    def __init__(
        self,
        sinks: Sequence[Sink] = (),
        thread: WatchedThread | None = None,
        is_quiet: bool = True,
        steps: Callable[[], int] = lambda: 0,
        on_event: Notify = lambda event: None,
    ) -> None:
        """Given a `thread`, sinks write on it, so that a slow disk never holds up training.

        `is_quiet` prints only warnings. `steps` gives the step count to record with an event.
        """
        self._sinks, self._thread, self._is_quiet, self._steps = sinks, thread, is_quiet, steps
        self._on_event = on_event
        self._env_output = self._hidden_warnings = 0
        self._lock = threading.Lock()
        self._warned_at: collections.deque[float] = collections.deque(maxlen=_MAX_WARNINGS)
        self._stacks_shown: collections.deque[str] = collections.deque(maxlen=8)
        self._failed, self._first_events = set[Sink](), dict[str, Event]()

    def close(self) -> None:
        """Write nothing more to the sinks, not even what is waiting."""
        self._sinks = ()

    def begin(self, step: int) -> None:
        self._send(lambda sink: sink.begin(step))

    def info(self, text: str) -> None:
        """Log a line, and print it."""
        self.log(text)
        if not self._is_quiet:
            console.out.line(text)

    def log(self, text: str) -> None:
        self._send(lambda sink: sink.text(f"{text}\n"))

    def event(self, event: Event) -> None:
        if event.once and self._first_events.setdefault(event.kind, event) is not event:
            return
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        record = {"time": now, "steps": self._steps(), "event": event.kind}
        record |= {"message": event.message, **event.facts, "stack": event.stack or None}
        self._send(lambda sink: sink.event(record))
        self._on_event(dataclasses.replace(event, steps=event.facts.get("steps", self._steps())))
        if event.level == "info":
            self.info(event.message)
        elif event.level == "warning":
            self._warn(event)

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        copied = dict(values)  # A callback may change the original before it is written.
        self._send(lambda sink: sink.metrics(step, copied))

    def images(self, step: int, images: Mapping[str, Array]) -> None:
        if images:
            self._send(lambda sink: sink.images(step, images))

    def video(self, step: int, suffix: str, data: bytes) -> None:
        self._send(lambda sink: sink.video(step, suffix, data))

    def status(self, record: Record) -> None:
        self._send(lambda sink: sink.status(record))

    def summary(self, record: Record) -> None:
        self._send(lambda sink: sink.summary(record))

    def env_output(self, text: str) -> None:
        console.out.write(text)
        is_behind = self._thread is not None and self._thread.backlog > _MAX_BACKLOG
        if not is_behind and self._env_output < MAX_ENV_OUTPUT:
            self._env_output += len(text)
            if self._env_output >= MAX_ENV_OUTPUT:
                text += "\n[No more env output is kept.]\n"
            self._send(lambda sink: sink.text(text))

    def _warn(self, event: Event) -> None:
        """Frequent faults are only counted on the screen. The sinks get every one."""
        with self._lock:
            now, text = time.monotonic(), f"Warning: {event.message}"
            recent = sum(now - then < _WARNING_WINDOW_SECONDS for then in self._warned_at)
            has_new_stack = event.stack and event.stack not in self._stacks_shown
            if has_new_stack:
                text += f"\n{event.stack}"
            self.log(text)
            if recent == _MAX_WARNINGS and event.kind in ("fault", "slow"):
                self._hidden_warnings += 1
                return
            if hidden := self._hidden_warnings:
                console.warn(f"({hidden} more warnings of this kind were not shown.)")
            if has_new_stack:
                self._stacks_shown.append(event.stack)
            self._warned_at.append(now)
            self._hidden_warnings = 0
        console.warn(text)

    def _send(self, write: Callable[[Sink], None]) -> None:
        def write_to_each() -> None:
            for sink in self._sinks:
                try:
                    write(sink)
                except Exception as error:  # No sink may fail a run.
                    if sink not in self._failed:
                        self._failed.add(sink)
                        console.warn(f"Warning: Cannot write {sink.name}: {error}. Going on.")

        if self._thread is None:
            write_to_each()
        else:
            self._thread.submit("writing the log", write_to_each)

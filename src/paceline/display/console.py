"""Non-blocking printing. If a pipe is full or a terminal is paused, text is queued or dropped."""

import collections
import contextlib
import shutil
import sys
import threading
import time
from typing import Any, Literal, TextIO

_MAX_QUEUED = 2**20  # Characters.
_MAX_QUEUED_FROM_ENVS = 2**18  # Lower, so that an env that prints a lot leaves room for warnings.


class Printer:
    """Writes to one standard stream, from a thread that exists only while there is text."""

    def __init__(self, name: Literal["stdout", "stderr"]) -> None:
        self._name = name
        self._queue: collections.deque[tuple[TextIO, str]] = collections.deque()
        self._queued = 0
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._bar = ""
        self._is_mid_line = False

    @property
    def is_terminal(self) -> bool:
        with contextlib.suppress(AttributeError, ValueError, OSError):
            return bool(getattr(sys, self._name).isatty())
        return False

    def line(self, text: str) -> None:
        self.write(f"\n{text}\n" if self._is_mid_line else f"{text}\n", _MAX_QUEUED)

    def write(self, text: str, limit: int = _MAX_QUEUED_FROM_ENVS) -> None:
        with self._lock:
            if text and self._queued < limit:
                self.bar("")
                self._enqueue(text)
                self._is_mid_line = not text.endswith("\n")

    def bar(self, text: str) -> None:
        """Draw a progress bar on the last line. Other text erases it, until it is drawn again."""
        with self._lock:
            text = text and text[: shutil.get_terminal_size().columns - 1]
            if text != self._bar and not (text and self._queue):
                start = "\n" if self._is_mid_line else "\r"
                self._enqueue(start + text.ljust(len(self._bar)) + ("" if text else "\r"))
                self._bar, self._is_mid_line = text, False

    def flush(self, seconds: float) -> None:
        if (thread := self._thread) is not None:
            thread.join(seconds)

    def _enqueue(self, text: str) -> None:
        self._queue.append((getattr(sys, self._name), text))
        self._queued += len(text)
        if self._thread is None:
            self._thread = threading.Thread(target=self._drain, name="paceline-print", daemon=True)
            try:
                self._thread.start()
            except RuntimeError:  # The interpreter is exiting, and starts no more threads.
                self._thread = None

    def _drain(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._thread = None
                    return
                stream, text = self._queue.popleft()
            with contextlib.suppress(OSError, ValueError, AttributeError):  # Closed, or None.
                _write(stream, text)
            with self._lock:
                self._queued -= len(text)


def _write(stream: TextIO, text: str) -> None:
    if stream not in (sys.__stdout__, sys.__stderr__):
        stream.write(text)
        stream.flush()
        return
    # Bypass the stream's buffer, whose lock would block the interpreter's exit if nobody reads.
    # Not with `os.write`, whose bytes a Windows console would read in its old code page.
    raw: Any = getattr(stream.buffer, "raw", stream.buffer)
    data = text.encode(stream.encoding or "utf-8", errors="replace")
    while data and (written := raw.write(data)):
        data = data[written:]


out, err = Printer("stdout"), Printer("stderr")


def warn(text: str) -> None:
    if err.is_terminal and out.is_terminal:
        out.line(text)  # Both are on one screen, so use the queue that erases the progress bar.
    else:
        err.line(text)


def flush(seconds: float = 1.0) -> None:
    deadline = time.monotonic() + seconds
    for printer in (out, err):
        printer.flush(max(0.1, deadline - time.monotonic()))

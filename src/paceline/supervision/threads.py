"""A thread that works through jobs in order, and can always say what it is doing."""

import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from paceline.workers import stacks

T = TypeVar("T")


class Activity(NamedTuple):
    label: str
    since: float
    is_timed: bool
    """False while waiting for something that has a deadline of its own."""


class WatchedThread:
    """Unlike an executor's threads, this one cannot keep the interpreter from exiting."""

    def __init__(self, name: str, on_error: Callable[[BaseException], None]) -> None:
        self.name, self._on_error = name, on_error
        self.activity = Activity("idle", time.monotonic(), False)
        self._jobs: queue.SimpleQueue[tuple[str, Callable[[], Any], Future[Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=f"paceline-{name}", daemon=True)
        self._thread.start()

    @property
    def backlog(self) -> int:
        """How many jobs wait behind the current one."""
        return self._jobs.qsize()

    def submit(self, label: str, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((label, job, future))
        return future

    def drained(self) -> Future[None]:
        """Done when every job submitted so far is."""
        return self.submit("idle", lambda: None)

    def begin(self, label: str, is_timed: bool = True) -> None:
        """Call from inside a job, as a heartbeat. It restarts the deadline."""
        self.activity = Activity(label, time.monotonic(), is_timed)

    def stack(self) -> stacks.Stack:
        return stacks.of_thread(self._thread.ident)

    def describe(self) -> dict[str, Any]:
        """For status.json."""
        label, since, _ = self.activity
        entry = {"name": f"{self.name} thread", "pid": os.getpid(), "doing": label}
        stack = [] if label == "idle" else self.stack()
        return entry | {"seconds": time.monotonic() - since, "stack": stack}

    def close(self, seconds: float = 0.1) -> None:
        """End the thread after its jobs. One that is still busy is left to finish by itself."""
        self._jobs.put(None)
        self._thread.join(seconds)

    def _work(self) -> None:
        while item := self._jobs.get():
            label, job, future = item
            self.begin(label)
            try:
                future.set_result(job())
            except BaseException as error:
                self._on_error(error)
                future.set_exception(error)
            del item, job, future  # An idle thread must not keep a segment or a snapshot alive.
            self.begin("idle", is_timed=False)

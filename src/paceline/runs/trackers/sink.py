"""The trainer's side of a tracker: a sink that only queues, and a thread that feeds the process."""

import collections
import math
import os
import secrets
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from paceline.core import archive
from paceline.core.events import Event, Notify
from paceline.runs.sinks import Record, Sink
from paceline.runs.trackers import process
from paceline.runs.trackers.interface import Row, TrackedRun
from paceline.supervision.threads import WatchedThread
from paceline.workers import process_tree
from paceline.workers.channel import Channel
from paceline.workers.spawning import Child

_MAX_WAITING_ROWS, _MAX_WAITING_JOBS = 10_000, 8
_ROWS_AT_ONCE = 200
# Both libraries otherwise report their own use to their makers, even in their local modes.
_QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}


class TrackerSink(Sink):
    """Call `open`, and at the end `finish` and `close`. No method waits for the tracker."""

    def __init__(self, kind: str, notify: Notify) -> None:
        self.name, self._notify = kind, notify
        self._rows = collections.deque[Row](maxlen=_MAX_WAITING_ROWS)  # The oldest are dropped.
        self._is_log_queued = threading.Event()
        self._has_warned = self._has_finished = False
        self._process: Child | None = None
        self._mark = secrets.token_hex(8)  # To find the processes that its library starts.
        self.thread = WatchedThread(f"{kind} tracker", lambda error: None)

    def open(self, run: TrackedRun) -> None:
        ours, theirs = socket.socketpair()
        self._run = run._replace(settings=_as_plain(run.settings))
        self._channel = Channel(ours, timeout=None)  # `close` ends any wait on it.
        with theirs:
            environment = _QUIET | dict(os.environ) | {process_tree.MARK_VARIABLE: self._mark}
            self._process = Child(process.__name__, theirs, (), environment, subprocess.DEVNULL)
        self._submit(lambda: self._ask("open"))

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        finite = {key: float(value) for key, value in values.items() if math.isfinite(value)}
        self._rows.append(Row(step, time.time(), finite))
        if self._process is not None and not self._is_log_queued.is_set():
            self._is_log_queued.set()
            self._submit(self._send_rows)

    def video(self, step: int, suffix: str, data: bytes) -> None:
        if self._process is not None and self.thread.backlog < _MAX_WAITING_JOBS:
            self._submit(lambda: self._ask("upload", f"step-{step:012}{suffix}", data))

    def finish(self, summary: Record, agents: archive.Archive | None) -> Future[None]:
        """Done once the tracker has everything."""

        def send_the_rest() -> None:
            self._send_rows()
            if agents is not None:
                self._ask("upload", "agent.safetensors", archive.to_bytes(agents))
            self._ask("end", dict(summary))
            self._has_finished = True

        return self._submit(send_the_rest) if self._process else self.thread.drained()

    def close(self) -> None:
        child, self._process = self._process, None
        if child is not None:
            if not self._has_finished:
                self._warn("It did not answer before the run ended")
            self._channel.close()
            process_tree.kill(self._mark, process_tree.descendants(child.pid), child.pid)
            child.end()
        self.thread.close()

    def _submit(self, job: Callable[[], object]) -> Future[Any]:
        return self.thread.submit("sending", job)

    def _send_rows(self) -> None:
        """Rows that fail stay in the queue, and are sent again with the next."""
        self._is_log_queued.clear()
        while rows := [self._rows.popleft() for _ in range(min(len(self._rows), _ROWS_AT_ONCE))]:
            if not self._ask("log", rows):
                if len(self._rows) + len(rows) <= _MAX_WAITING_ROWS:
                    self._rows.extendleft(reversed(rows))
                return

    def _ask(self, method: str, *arguments: Any) -> bool:
        try:
            self._channel.send((self.name, self._run, method, arguments))
            problem = self._channel.receive()
        except OSError:
            problem = "Its process has ended"
        if problem:
            self._warn(problem)
        return not problem

    def _warn(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned, cause = True, problem.strip().partition("\n")[0][:500].rstrip(".")
            message = f"{self.name} may lack some of this run. {cause}. Training is not affected."
            self._notify(Event("tracker", message))


def _as_plain(value: Any) -> Any:
    """For JSON. config.yaml can also hold tuples, sets, paths and arrays."""
    if isinstance(value, Mapping):
        return {str(key): _as_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_plain(item) for item in value]
    return value if isinstance(value, str | int | float | None) else str(value)

"""A tracker's process: it takes one request at a time from the trainer, and answers each."""

import contextlib
import importlib
import os
import socket
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from paceline.runs.trackers.interface import TrackedRun, Tracker
from paceline.workers import system
from paceline.workers.channel import Channel
from paceline.workers.spawning import is_orphan

CLOSING_SECONDS = 30.0
"""How long a tracker gets to catch up, once its run has ended."""

_CLASSES = {"mlflow": "MLflow", "wandb": "WandB"}


def main(connection: socket.socket) -> None:
    """A request is (kind, run, method, arguments), and its answer is what went wrong, or ""."""
    threading.Thread(target=_end_with_parent, args=[os.getppid()], daemon=True).start()
    channel, tracker = Channel(connection, timeout=None), None
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory() as folder:
        while True:
            kind, run, method, arguments = channel.receive()
            problem = ""
            try:
                tracker = tracker or _open(kind, run)  # Tried again with each request.
                _call(tracker, method, arguments, Path(folder))
            except Exception as error:
                problem = str(error) or repr(error)
            channel.send(problem)
            if method == "end":
                return
    if tracker is not None:
        tracker.end({"status": "interrupted", "reason": "The trainer died."})


def _open(kind: str, run: TrackedRun) -> Tracker:
    module = importlib.import_module(f"{__package__}.{kind}")
    tracker: Tracker = getattr(module, _CLASSES[kind])(run)
    return tracker


def _call(tracker: Tracker, method: str, arguments: Any, folder: Path) -> None:
    if method == "upload":
        name, data = arguments
        (folder / name).write_bytes(data)
        tracker.upload(folder / name)
    elif method != "open":
        getattr(tracker, method)(*arguments)


def _end_with_parent(parent: int) -> None:
    """Even if the tracker's library is stuck on its server."""
    while not is_orphan(parent):
        time.sleep(0.5)
    time.sleep(CLOSING_SECONDS)
    system.kill_group(os.getpid())
    os._exit(1)

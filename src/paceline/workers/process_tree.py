"""Ending a worker together with every process that it started, even after the trainer's death.

Each worker has a random mark in an environment variable, which its descendants inherit. The mark
finds them even when they have left its process group and their parent has died. A descendant with
a fresh environment lacks the mark, so descendants are also listed while their parent is alive.
"""

import contextlib
import os
import secrets
import selectors
import signal
import socket
import subprocess
import time
from collections.abc import Iterable
from typing import Any

from paceline.workers import system
from paceline.workers.spawning import Child, is_orphan

MARK_VARIABLE = "PACELINE_WORKER"
_REAPER_VARIABLE = "PACELINE_REAPER"


def descendants(pid: int) -> list[Any]:
    import psutil

    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


def kill(mark: str, known: Iterable[Any], leader: int | None = None) -> None:
    """Kill the processes that have `mark`, the `known` ones, and the process group of `leader`."""
    import psutil

    members = [*known, *_members(mark)]
    if leader is not None:
        system.kill_group(leader)
    for _ in range(3):  # Again, in case one of them was starting another just then.
        for process in members:
            with contextlib.suppress(psutil.Error):
                if process.is_running():  # False also if a newer process has reused its id.
                    system.kill_group(process.pid)
                    process.kill()
        if members:
            time.sleep(0.005)
            members = _members(mark)


class Reaper:
    """A small process that outlives the trainer just long enough to end its workers."""

    def __init__(self) -> None:
        self.mark = secrets.token_hex(8)
        self._socket, theirs = socket.socketpair()  # Closes when the trainer dies.
        environment = {**os.environ, _REAPER_VARIABLE: self.mark}
        environment.pop(MARK_VARIABLE, None)
        with theirs:
            self._process = Child(__name__, theirs, (), environment, subprocess.DEVNULL)

    def close(self) -> None:
        self._process.end()
        self._socket.close()


def main(connection: socket.socket) -> None:
    for number in system.signals_named("SIGINT", "SIGTERM", "SIGHUP"):
        signal.signal(number, signal.SIG_IGN)
    mark, parent = os.environ[_REAPER_VARIABLE], os.getppid()
    selector = selectors.DefaultSelector()
    selector.register(connection, selectors.EVENT_READ)
    # A child that the trainer forked may hold the socket open, so the parent is watched too.
    while not selector.select(0.25) and not is_orphan(parent):
        pass
    members = _members(mark)
    for process in members:
        system.terminate(process.pid)
    time.sleep(0.5)  # For envs to close, and give back their licences.
    kill(mark, members)


def _members(mark: str) -> list[Any]:
    import psutil

    members = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if process.environ().get(MARK_VARIABLE, "").startswith(mark):
                members += [process, *process.children(recursive=True)]
    return members

"""Jobs take turns at the cores that there are. None ever waits for cores that do not exist."""

import collections
import contextlib
import os
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from paceline.actors.cluster.ray_cluster import Cluster, Lost
from paceline.display import console
from paceline.errors import RunError
from paceline.runs.folder import Claim, RunFolder
from paceline.runs.lock import Lock
from paceline.supervision import signals
from paceline.supervision.control import POLL_SECONDS, Control
from paceline.tools.sweeps.job import SAVING_SECONDS, Job, Outcome, Process
from paceline.tools.sweeps.remote_process import RemoteProcess
from paceline.workers import system

_HERE = ""
_MOST_MOVES = 2


@contextlib.contextmanager
def opened(
    folder: RunFolder,
    cores_each: int,
    most: int | None,
    address: str | None,
    resume: bool = False,
    force: bool = False,
) -> Iterator["Queue"]:
    """A queue that holds `folder`, which is not touched if the cluster cannot serve.

    `most` jobs run at once. By default that is as many as can have `cores_each`, or else one.
    """
    control, cluster = Control(), None
    places = [_HERE] * (most or max(1, system.usable_cores() // cores_each))
    with contextlib.ExitStack() as stack:
        stack.callback(console.flush)
        if address:
            stack.callback((cluster := Cluster(address, control.halt)).leave)
            free = cluster.vacancies(cores_each, "Each run", on_one_node=True).items()
            turns = sorted((n, node) for node, cpus in free for n in range(cpus // cores_each))
            places = [node for _, node in turns][:most]
        stack.callback((lock := Claim(folder, resume, force).lock).release)
        marker = f".visible-{secrets.token_hex(8)}"
        stack.callback(lambda: (folder.root / marker).unlink(missing_ok=True))
        with folder.refusing_if_unwritable():
            (folder.root / marker).touch()
        stack.enter_context(signals.stopping(control))
        yield Queue(places, cores_each, cluster, lock, marker)


class Queue:
    def __init__(
        self, places: list[str], cores_each: int, cluster: Cluster | None, lock: Lock, marker: str
    ) -> None:
        self._places, self._cores, self._cluster = places, cores_each, cluster
        self._lock, self._marker, self.size = lock, marker, len(places)
        self._running: list[tuple[Job, str, Process | RemoteProcess]] = []
        self._waiting = collections.deque[Job]()
        self._folders: dict[str, Path] = {}  # Where each job was told to write.
        self._moves = collections.Counter[str]()

    def run(self, jobs: Sequence[Job], on_end: Callable[[Job, Outcome], None]) -> None:
        """On Ctrl-C, SIGTERM or SIGHUP, the jobs that are running save before this raises."""
        self._waiting.extend(jobs)
        try:
            while self._waiting or self._running:
                while self._waiting and self._places:
                    self._start(self._waiting.popleft(), self._places.pop(0))
                if not self._running:
                    raise RunError("Every node has been lost. Mend the cluster, and resume.")
                time.sleep(POLL_SECONDS)
                self._lock.beat()
                for job, outcome in self._ended():
                    on_end(job, outcome)
        finally:
            self._stop_all()

    def _start(self, job: Job, place: str) -> None:
        root = self._lock.folder()
        placed = job._replace(folder=root / job.name)  # The sweep's folder may have been renamed.
        process = (
            Process(placed)
            if self._cluster is None
            else RemoteProcess(placed, self._cluster, place, self._cores, root / self._marker)
        )
        self._running.append((job, place, process))
        self._folders[job.name] = placed.folder

    def _ended(self) -> list[tuple[Job, Outcome]]:
        ended, lost = [], False
        for job, place, process in list(self._running):
            try:
                if (outcome := process.poll()) is None:
                    continue
                self._move_to_sweep(job)
                ended.append((job, outcome))
            except Lost as cause:
                self._moves[job.name], lost = self._moves[job.name] + 1, True
                if self._moves[job.name] > _MOST_MOVES:
                    ended.append((job, Outcome(error=f"It was lost three times: {cause}")))
                else:
                    console.warn(f"Warning: {job.name} was lost, and will run again: {cause}")
                    self._waiting.append(job)
            self._running.remove((job, place, process))
            self._places.append(place)
        if lost and self._cluster is not None:
            alive = self._cluster.nodes()
            self._places = [place for place in self._places if place in alive]
        return ended

    def _move_to_sweep(self, job: Job) -> None:
        """A job that was starting when the sweep's folder was renamed has used the old path."""
        used, wanted = self._folders[job.name], self._lock.folder() / job.name
        if used != wanted and used.exists():
            try:
                os.renames(used, wanted)
            except OSError as error:
                console.warn(f"Warning: Cannot move {used} to {wanted}: {error.strerror}.")

    def _stop_all(self) -> None:
        """A second Ctrl-C does not wait. The jobs then save once this process has gone."""
        for _, _, process in self._running:
            process.stop("The sweep was stopped.")
        deadline = time.monotonic() + 2 * SAVING_SECONDS
        while self._running and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            self._ended()

"""Runs jobs, as many at once as the cores allow. With too few cores, they run one at a time."""

import collections
import contextlib
import os
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from paceline.actors.cluster.ray_cluster import Cluster, NodeLost
from paceline.display import console
from paceline.errors import RunError
from paceline.runs import commands
from paceline.runs.folder import Claim, RunFolder
from paceline.runs.lock import Lock
from paceline.supervision import signals
from paceline.supervision.control import POLL_SECONDS, Control
from paceline.tools.sweeps.job import SAVING_SECONDS, Job, JobOutcome, JobProcess
from paceline.tools.sweeps.remote_process import RemoteProcess
from paceline.workers import system

_LOCAL_NODE = ""
_MAX_RETRIES = 2  # After a job's node is lost.


@contextlib.contextmanager
def opened(
    folder: RunFolder,
    cores_each: int,
    parallel: int | None,
    address: str | None,
    resume: bool = False,
    force: bool = False,
) -> Iterator["JobQueue"]:
    """A queue that locks `folder`. If the cluster cannot be used, the folder is not touched.

    `parallel` jobs run at once: by default, as many as can have `cores_each`, and at least one.
    """
    control, cluster = Control(), None
    slots = [_LOCAL_NODE] * (parallel or max(1, system.usable_cores() // cores_each))
    with contextlib.ExitStack() as stack:
        stack.callback(console.flush)
        if address:
            stack.callback((cluster := Cluster(address, control.halt)).leave)
            free = cluster.free_cpus(cores_each, "Each run", on_one_node=True).items()
            ranked = sorted((n, node) for node, cpus in free for n in range(cpus // cores_each))
            slots = [node for _, node in ranked][:parallel]  # Round-robin over the nodes.
        stack.callback((lock := Claim(folder, resume, force).lock).release)
        commands.take(folder)  # They were meant for an earlier start.
        marker = f".visible-{secrets.token_hex(8)}"
        stack.callback(lambda: (folder.root / marker).unlink(missing_ok=True))
        with folder.refusing_if_unwritable():
            (folder.root / marker).touch()
        stack.enter_context(signals.stopping(control))
        yield JobQueue(slots, cores_each, cluster, lock, marker)


class JobQueue:
    def __init__(
        self, slots: list[str], cores_each: int, cluster: Cluster | None, lock: Lock, marker: str
    ) -> None:
        """`slots` names a node for each job that can run at once."""
        self._free_slots, self._cores, self._cluster = slots, cores_each, cluster
        self._lock, self._marker, self.size = lock, marker, len(slots)
        self._running: list[tuple[Job, str, JobProcess | RemoteProcess]] = []
        self._waiting = collections.deque[Job]()
        self._folders: dict[str, Path] = {}  # Where each job was told to write.
        self._times_lost = collections.Counter[str]()

    def run(self, jobs: Sequence[Job], on_end: Callable[[Job, JobOutcome], None]) -> None:
        """On Ctrl-C, SIGTERM or SIGHUP, the jobs that are running save before this raises."""
        self._waiting.extend(jobs)
        try:
            while self._waiting or self._running:
                while self._waiting and self._free_slots:
                    self._start(self._waiting.popleft(), self._free_slots.pop(0))
                if not self._running:
                    raise RunError("Every node has been lost. Repair the cluster, and resume.")
                time.sleep(POLL_SECONDS)
                self._lock.beat()
                if "stop" in commands.take(RunFolder(self._lock.folder())):
                    raise RunError("The sweep was asked to stop. Continue it with --resume.")
                for job, outcome in self._ended():
                    on_end(job, outcome)
        finally:
            self._stop_all()

    def put_first(self, jobs: Sequence[Job]) -> None:
        """For `on_end`: run these before the jobs that are waiting."""
        self._waiting.extendleft(reversed(jobs))

    def _start(self, job: Job, node: str) -> None:
        root = self._lock.folder()
        placed = job._replace(folder=root / job.name)  # The sweep's folder may have been renamed.
        process: JobProcess | RemoteProcess
        if self._cluster is None:
            process = JobProcess(placed)
        else:
            process = RemoteProcess(placed, self._cluster, node, self._cores, root / self._marker)
        self._running.append((job, node, process))
        self._folders[job.name] = placed.folder

    def _ended(self) -> list[tuple[Job, JobOutcome]]:
        ended, lost = [], False
        for job, node, process in list(self._running):
            try:
                if (outcome := process.poll()) is None:
                    continue
                self._move_to_sweep(job)
                ended.append((job, outcome))
            except NodeLost as cause:
                self._times_lost[job.name], lost = self._times_lost[job.name] + 1, True
                if self._times_lost[job.name] > _MAX_RETRIES:
                    ended.append((job, JobOutcome(error=f"It was lost three times: {cause}")))
                else:
                    console.warn(f"Warning: {job.name} was lost, and will run again: {cause}")
                    self._waiting.append(job)
            self._running.remove((job, node, process))
            self._free_slots.append(node)
        if lost and self._cluster is not None:
            alive = self._cluster.nodes()
            self._free_slots = [node for node in self._free_slots if node in alive]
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
        """A second Ctrl-C ends this wait. The jobs then save when they see their parent is gone."""
        for _, _, process in self._running:
            process.stop("The sweep was stopped.")
        deadline = time.monotonic() + 2 * SAVING_SECONDS
        while self._running and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            self._ended()

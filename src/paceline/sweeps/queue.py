"""Jobs take turns at the cores that there are. None ever waits for cores that do not exist."""

import collections
import contextlib
import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from paceline.errors import RunError
from paceline.runs import console
from paceline.runs.lock import Lock
from paceline.sweeps.far import FarProcess
from paceline.sweeps.job import SAVING_SECONDS, Job, Outcome, Process
from paceline.training import signals
from paceline.training.cluster.link import Cluster, Lost
from paceline.training.control import POLL_SECONDS, Control
from paceline.workers import system

_HERE = ""
_MOST_MOVES = 2


class Queue:
    def __init__(
        self, folder: Path, cores_each: int, most: int | None, address: str | None
    ) -> None:
        """`most` jobs run at once. By default that is as many as have `cores_each`, or else one."""
        self._control, self._cores = Control(), cores_each
        self._marker = folder.absolute() / f".visible-{secrets.token_hex(8)}"
        self._cluster = Cluster(address, self._control.halt) if address else None
        self._places = [_HERE] * (most or max(1, system.usable_cores() // cores_each))
        if self._cluster is not None:
            try:
                free = self._cluster.vacancies(cores_each, "Each run", on_one_node=True)
            except BaseException:
                self._cluster.leave()
                raise
            turns = sorted(
                (n, node) for node, cpus in free.items() for n in range(cpus // cores_each)
            )
            self._places = [node for _, node in turns][:most]
        self.size = len(self._places)
        self._running: list[tuple[Job, str, Process | FarProcess]] = []
        self._waiting = collections.deque[Job]()
        self._moves = collections.Counter[str]()

    def run(self, jobs: Sequence[Job], on_end: Callable[[Job, Outcome], None], lock: Lock) -> None:
        """On Ctrl-C or SIGTERM, the jobs that are running save before this raises."""
        self._waiting.extend(jobs)
        with signals.stopping(self._control), contextlib.ExitStack() as stack:
            stack.callback(self._marker.unlink, missing_ok=True)
            stack.callback(self._stop_all)
            self._marker.touch()
            while self._waiting or self._running:
                while self._waiting and self._places:
                    self._start(self._waiting.popleft(), self._places.pop(0))
                if not self._running:
                    raise RunError("Every node has been lost. Mend the cluster, and resume.")
                time.sleep(POLL_SECONDS)
                lock.beat()
                for job, outcome in self._ended():
                    on_end(job, outcome)

    def close(self) -> None:
        if self._cluster is not None:
            self._cluster.leave()

    def _start(self, job: Job, place: str) -> None:
        process = (
            Process(job)
            if self._cluster is None
            else FarProcess(job, self._cluster, place, self._cores, self._marker)
        )
        self._running.append((job, place, process))

    def _ended(self) -> list[tuple[Job, Outcome]]:
        ended = []
        for entry in list(self._running):
            job, place, process = entry
            try:
                if (outcome := process.poll()) is None:
                    continue
                ended.append((job, outcome))
                self._places.append(place)
            except Lost as cause:
                self._moves[job.name] += 1
                self._places = [other for other in self._places if other != place]
                if self._moves[job.name] > _MOST_MOVES:
                    ended.append((job, Outcome(error=f"It was lost on three nodes: {cause}")))
                else:
                    console.warn(
                        f"Warning: {job.name} goes to another node. Its own was lost: {cause}"
                    )
                    self._waiting.appendleft(job)
            self._running.remove(entry)
        return ended

    def _stop_all(self) -> None:
        """A second Ctrl-C does not wait. The jobs then save once this process has gone."""
        for _, _, process in self._running:
            process.stop("The sweep was stopped.")
        deadline = time.monotonic() + 2 * SAVING_SECONDS
        while self._running and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            self._ended()

"""A job on another node. If that node cannot see the sweep's folder, the run is sent back."""

import shutil
import tempfile
import time
from pathlib import Path

from paceline.actors.cluster.ray_cluster import Cluster, Lost, Remote
from paceline.errors import RunError
from paceline.tools.sweeps.job import Job, Outcome, Process

_ANSWER_SECONDS = 0.5
_PATIENCE = 60.0


class Attendant:
    """A Ray actor that runs one job."""

    def exchange(
        self, job: Job | None = None, marker: Path | None = None, stop: str = ""
    ) -> tuple[Outcome | None, dict[str, bytes]]:
        """The outcome once there is one, and any files to be put in the job's folder."""
        if job is not None:
            is_shared = marker is not None and marker.exists()
            self._own = None if is_shared else tempfile.TemporaryDirectory(prefix="paceline-")
            folder = job.folder if self._own is None else Path(self._own.name)
            self._process = Process(job._replace(folder=folder))
        if stop:
            self._process.stop(stop)
        deadline = time.monotonic() + _ANSWER_SECONDS
        while (outcome := self._process.poll()) is None and time.monotonic() < deadline:
            time.sleep(0.05)
        if outcome is None or self._own is None:
            return outcome, {}
        with self._own as name:
            paths = (path for path in Path(name).rglob("*") if path.is_file())
            own = {path.relative_to(name): path for path in paths}
            return outcome, {
                k.as_posix(): x.read_bytes() for k, x in own.items() if "replay" not in k.parts
            }


class RemoteProcess:
    """Like `Process`, but `poll` raises Lost if its node is."""

    def __init__(self, job: Job, cluster: Cluster, node: str, cpus: int, marker: Path) -> None:
        """`marker` is a file that a node can see only if it shares this machine's disk."""
        self._folder, self._reason = job.folder, ""
        self._remote = Remote(cluster, Attendant, node, cpus, _PATIENCE)
        self._remote.send(job, marker)

    def poll(self) -> Outcome | None:
        try:
            answer = self._remote.answer()
        except Lost:
            self._remote.end()
            raise
        except RunError as error:
            answer = Outcome(error=str(error)), {}
        if answer is None:
            return None
        outcome: Outcome | None = answer[0]
        if outcome is None:
            self._remote.send(None, None, self._reason)
            return None
        self._remote.end()
        # It began from nothing there, so only a whole run may replace one that is here.
        if answer[1] and not (outcome.error and self._folder.exists()):
            shutil.rmtree(self._folder, ignore_errors=True)
            for name, data in answer[1].items():
                (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                (self._folder / name).write_bytes(data)
        return outcome

    def stop(self, reason: str) -> None:
        self._reason = reason

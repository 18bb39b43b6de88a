"""Runs one job (a run or a trial) in its own process, so that a crash or hang affects no other."""

import contextlib
import os
import shutil
import signal
import socket
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

from paceline.core.clock import AwakeClock
from paceline.envs.source import EnvSource
from paceline.errors import InputError, RunError, describe_exit
from paceline.nets import cache
from paceline.runs import lock
from paceline.supervision.shutdown import exit_code, exit_process
from paceline.workers import system
from paceline.workers.channel import Channel
from paceline.workers.env_factory import PickledEnvFactory
from paceline.workers.spawning import Child, is_orphan

SAVING_SECONDS = 20.0
"""How long a job gets to save and exit, once it has been told to stop."""
_HEARTBEAT_SECONDS = 0.5
_START_SECONDS = 120.0
_OUTPUT_TAIL_BYTES = 2000  # How much of a dead process's output its error quotes.


class Job(NamedTuple):
    name: str
    folder: Path
    work: PickledEnvFactory
    heartbeat_timeout: float
    time_limit: float | None
    is_staged: bool = False
    """Whether it is one of several that continue each other, in one folder."""

    @classmethod
    def of(
        cls, name: str, folder: Path, work: Callable[..., Any], timeout: float, limit: float | None
    ) -> "Job":
        """`work` is called with the folder. It is pickled with the registered envs."""
        return cls(name, folder.absolute(), PickledEnvFactory.pack(EnvSource(work)), timeout, limit)


class JobOutcome(NamedTuple):
    result: Any = None
    error: str = ""
    is_bad_input: bool = False


class JobProcess:
    """The parent's handle on a job's process. No method blocks."""

    def __init__(self, job: Job) -> None:
        ours, theirs = socket.socketpair()
        self._job, self._channel = job, Channel(ours, _START_SECONDS)
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._heartbeat = system.shared_file()
        with theirs:
            files, output = [self._heartbeat], self._output.fileno()
            self._process = Child(__name__, theirs, files, os.environ, output)
        with contextlib.suppress(OSError):  # If it has already died, `poll` reports that.
            self._channel.send(job)
        self._beats, self._silence, self._age, self._clock = 0, 0.0, 0.0, AwakeClock()
        self._kill_at: float | None = None
        self._reason = ""
        self._outcome: JobOutcome | None = None

    def poll(self) -> JobOutcome | None:
        """The outcome, or None while it is running."""
        now, job, elapsed = time.monotonic(), self._job, self._clock.poll()
        beats, self._age = os.fstat(self._heartbeat).st_size, self._age + elapsed
        self._silence = self._silence + elapsed if beats == self._beats else 0.0
        self._beats = beats
        self._receive_outcome()
        if self._process.poll() is not None:
            return self._end()
        if self._silence > (job.heartbeat_timeout if beats else _START_SECONDS):
            self._outcome = self._outcome or JobOutcome(error=f"Frozen for {self._silence:.0f} s.")
            return self._end()
        if job.time_limit is not None and self._age > job.time_limit and self._kill_at is None:
            self.stop(f"It was stopped at its time limit of {job.time_limit:g} s.")
        return self._end() if self._kill_at is not None and now > self._kill_at else None

    def stop(self, reason: str) -> None:
        """Ask it to save and exit. Keep calling `poll`, which kills it after `SAVING_SECONDS`."""
        if self._kill_at is None:
            self._kill_at, self._reason = time.monotonic() + SAVING_SECONDS, reason
            self._process.terminate()

    def _receive_outcome(self) -> None:
        if self._outcome is None and self._channel.has_message():
            with contextlib.suppress(OSError):
                self._outcome = JobOutcome(*self._channel.receive())

    def _save_output(self, output: IO[bytes]) -> None:
        if os.fstat(output.fileno()).st_size:
            output.seek(0)
            with contextlib.suppress(OSError), (self._job.folder / "process.log").open("ab") as log:
                shutil.copyfileobj(output, log)

    def _end(self) -> JobOutcome:
        self._process.end()  # Its reaper then ends its workers.
        with self._output as output:
            self._save_output(output)
            output.seek(max(0, os.fstat(output.fileno()).st_size - _OUTPUT_TAIL_BYTES))
            printed = output.read().decode(errors="replace").strip()
        self._receive_outcome()
        self._channel.close()
        os.close(self._heartbeat)
        if self._outcome is None and self._kill_at is not None:
            return JobOutcome(error=self._reason)
        how = describe_exit(self._process.returncode or 0)
        return self._outcome or JobOutcome(error=f"Its process {how}.\n{printed}".strip())


def main(connection: socket.socket, heartbeat: int) -> None:
    """The entry point of the job's process."""
    channel = Channel(connection, timeout=None)
    arguments = heartbeat, os.getppid()
    threading.Thread(target=_beat, args=arguments, name="paceline-heartbeat", daemon=True).start()
    cache.want()
    try:
        job: Job = channel.receive()
        _wait_until_unlocked(job.folder)
        outcome = JobOutcome(job.work.open().target(job.folder))  # type: ignore[operator]
    except (InputError, RunError) as error:
        outcome = JobOutcome(error=str(error), is_bad_input=isinstance(error, InputError))
    except KeyboardInterrupt:
        exit_process(128 + signal.SIGINT)
    except SystemExit as exit:
        exit_process(exit_code(exit))
    except BaseException:
        outcome = JobOutcome(error=traceback.format_exc().rstrip())
    with contextlib.suppress(OSError):
        channel.send(tuple(outcome))
    channel.close()  # At an exit, Windows resets the connection, and drops what is unread.
    exit_process(0)


def _beat(heartbeat: int, parent: int) -> None:
    """Each heartbeat appends a byte to a file. If the parent dies, the run saves and exits."""
    while not is_orphan(parent):
        os.write(heartbeat, b".")
        time.sleep(_HEARTBEAT_SECONDS)
    signal.raise_signal(signal.SIGTERM)
    time.sleep(SAVING_SECONDS)
    os._exit(1)


def _wait_until_unlocked(folder: Path) -> None:
    """An earlier attempt may still be saving."""
    deadline = time.monotonic() + 2 * SAVING_SECONDS
    while lock.holder(folder) is not None and time.monotonic() < deadline:
        time.sleep(0.2)

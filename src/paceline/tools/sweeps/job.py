"""One run in a process of its own, so that whatever befalls it costs nothing else."""

import contextlib
import functools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

from paceline.core.clock import AwakeClock
from paceline.envs.source import EnvSource
from paceline.errors import InputError, RunError
from paceline.nets import cache
from paceline.runs import lock
from paceline.supervision.shutdown import exit_code, exit_process
from paceline.workers import system
from paceline.workers.channel import Channel
from paceline.workers.env_factory import PickledEnvFactory

SAVING_SECONDS = 20.0
"""What a job gets to save and end, once it has been told to."""
_BEAT_SECONDS = 0.5
_START_SECONDS = 120.0
_LAST_WORDS = 2000


class Job(NamedTuple):
    name: str
    folder: Path
    work: PickledEnvFactory
    patience: float
    """How long its process may show no sign of life."""
    time_limit: float | None = None

    @classmethod
    def of(
        cls,
        name: str,
        folder: Path,
        work: Callable[[Path], Any],
        patience: float,
        time_limit: float | None,
    ) -> "Job":
        """`work` is given the folder. It travels as an env does, with the registered envs."""
        return cls(
            name, folder.absolute(), PickledEnvFactory.pack(EnvSource(work)), patience, time_limit
        )


class Outcome(NamedTuple):
    result: Any = None
    error: str = ""
    is_bad_input: bool = False


class Process:
    """The owner's side. Nothing here blocks."""

    def __init__(self, job: Job) -> None:
        ours, theirs = socket.socketpair()
        self._job, self._channel = job, Channel(ours, _START_SECONDS)
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._pulse = system.shared_file()
        with theirs:
            files, output = [self._pulse], self._output.fileno()
            self._process = system.spawn(__name__, theirs.fileno(), files, os.environ, output)
        with contextlib.suppress(OSError):  # Its death is noticed by `poll`.
            self._channel.send(job)
        self._beats, self._silence, self._age, self._clock = 0, 0.0, 0.0, AwakeClock()
        self._kill_at: float | None = None
        self._reason = ""
        self._outcome: Outcome | None = None

    def poll(self) -> Outcome | None:
        """How it ended, once it has."""
        now, job, elapsed = time.monotonic(), self._job, self._clock.poll()
        beats, self._age = os.fstat(self._pulse).st_size, self._age + elapsed
        self._silence = self._silence + elapsed if beats == self._beats else 0.0
        self._beats = beats
        self._listen()
        if self._process.poll() is not None:
            return self._end()
        if self._silence > (job.patience if beats else _START_SECONDS):
            self._outcome = self._outcome or Outcome(error=f"Frozen for {self._silence:.0f} s.")
            return self._end()
        if job.time_limit is not None and self._age > job.time_limit and self._kill_at is None:
            self.stop(f"It was stopped at its time limit of {job.time_limit:g} s.")
        return self._end() if self._kill_at is not None and now > self._kill_at else None

    def stop(self, reason: str) -> None:
        """It saves first. Go on polling."""
        if self._kill_at is None:
            self._kill_at, self._reason = time.monotonic() + SAVING_SECONDS, reason
            system.interrupt(self._process.pid)

    def _listen(self) -> None:
        if self._outcome is None and self._channel.has_news():
            with contextlib.suppress(OSError):
                self._outcome = Outcome(*self._channel.receive())

    def _keep(self, output: IO[bytes]) -> None:
        if os.fstat(output.fileno()).st_size:
            output.seek(0)
            with (
                contextlib.suppress(OSError),
                (self._job.folder / "process.log").open("ab") as file,
            ):
                shutil.copyfileobj(output, file)

    def _end(self) -> Outcome:
        self._process.kill()  # Its janitor then ends its workers.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        with self._output as output:
            self._keep(output)
            output.seek(max(0, os.fstat(output.fileno()).st_size - _LAST_WORDS))
            printed = output.read().decode(errors="replace").strip()
        self._listen()
        self._channel.close()
        os.close(self._pulse)
        if self._outcome is None and self._kill_at is not None:
            return Outcome(error=self._reason)
        how = system.describe_exit(self._process.returncode or 0)
        return self._outcome or Outcome(error=f"Its process {how}.\n{printed}".strip())


def main(connection: int, pulse: int) -> None:
    """The job's own process."""
    channel, parent = Channel(socket.socket(fileno=connection), timeout=None), os.getppid()
    beat = functools.partial(_beat, system.inherited_file(pulse), parent)
    threading.Thread(target=beat, name="paceline-pulse", daemon=True).start()
    cache.want()
    try:
        job: Job = channel.receive()
        _await_release(job.folder)
        outcome = Outcome(job.work.open().target(job.folder))  # type: ignore[operator]
    except (InputError, RunError) as error:
        outcome = Outcome(error=str(error), is_bad_input=isinstance(error, InputError))
    except KeyboardInterrupt:
        exit_process(128 + signal.SIGINT)
    except SystemExit as exit:
        exit_process(exit_code(exit))
    except BaseException:
        outcome = Outcome(error=traceback.format_exc().rstrip())
    with contextlib.suppress(OSError):
        channel.send(tuple(outcome))
    exit_process(0)


def _beat(pulse: int, parent: int) -> None:
    """Each beat makes the file a byte longer. If the owner dies, the run saves and ends."""
    while os.getppid() == parent:
        os.write(pulse, b".")
        time.sleep(_BEAT_SECONDS)
    system.interrupt(os.getpid())
    time.sleep(SAVING_SECONDS)
    os._exit(1)


def _await_release(folder: Path) -> None:
    """An earlier attempt may still be saving."""
    deadline = time.monotonic() + 2 * SAVING_SECONDS
    while lock.holder(folder) is not None and time.monotonic() < deadline:
        time.sleep(0.2)

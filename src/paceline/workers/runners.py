"""Where an `EnvServer` runs: in a process, which can be killed, or in a thread, which cannot."""

import codecs
import contextlib
import functools
import os
import socket
import subprocess
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from paceline.envs.source import EnvSource
from paceline.workers import process, process_tree, stacks, system
from paceline.workers.channel import Channel
from paceline.workers.env_factory import PickledEnvFactory
from paceline.workers.env_server import EnvServer
from paceline.workers.heartbeat import Call, Heartbeat
from paceline.workers.spawning import Child

_SOCKET_TIMEOUT = 60


class Runner(ABC):
    """One server's socket and shared memory. Its first message, None, says that it is ready."""

    can_be_killed: bool
    pid: int

    def __init__(self, envs: range) -> None:
        ours, self._their_socket = socket.socketpair()
        # Room for a rollout's policy, so that sending never waits for a frozen worker.
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**19)
        self.channel = Channel(ours, _SOCKET_TIMEOUT)
        self.rows_file, self._heartbeat_file = system.shared_file(), system.shared_file()
        self.heartbeat = Heartbeat(self._heartbeat_file, envs)
        self.heartbeat.begin(Call.START)

    @abstractmethod
    def is_alive(self) -> bool: ...

    @abstractmethod
    def stack(self) -> stacks.Stack: ...

    def interrupt(self) -> None:  # noqa: B027
        """Ask a process to abandon its call and close its envs. A thread cannot be asked."""

    def exit_status(self) -> tuple[int | None, stacks.Stack]:
        """The exit code, and the stack at the moment of death where that is known."""
        return None, []

    def track_children(self) -> bool:
        """Whether the envs have started processes. `release` is sure to end those seen here."""
        return False

    def release(self) -> None:
        """End the server, if that can be done, and free what it held."""
        self.channel.close()
        os.close(self.rows_file)
        os.close(self._heartbeat_file)


class ProcessRunner(Runner):
    can_be_killed = True

    def __init__(
        self,
        envs: range,
        env_factory: PickledEnvFactory,
        environment: Mapping[str, str],
        dump_every: float,
        show: Callable[[str], None],
    ) -> None:
        super().__init__(envs)
        self._mark = environment[process_tree.MARK_VARIABLE]
        with self._their_socket as theirs:
            files = self._heartbeat_file, self.rows_file
            self._process = Child(process.__name__, theirs, files, environment, subprocess.PIPE)
        self.pid = self._process.pid
        self._children: set[Any] = set()
        forward = functools.partial(self._forward_output, show)
        self._drain = threading.Thread(target=forward, name="paceline-output", daemon=True)
        self._drain.start()
        with contextlib.suppress(OSError):  # Its death is noticed when the reply is due.
            self.channel.send((env_factory, envs, dump_every))

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def stack(self) -> stacks.Stack:
        return self.heartbeat.stack()

    def interrupt(self) -> None:
        self._process.terminate()

    def exit_status(self) -> tuple[int | None, stacks.Stack]:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1.5)
        _, *final_dumps = process.DEATH_MARK.split(self.heartbeat.dump())
        return self._process.returncode, stacks.from_dump(final_dumps[-1]) if final_dumps else []

    def track_children(self) -> bool:
        self._children = {c for c in self._children if c.is_running()}
        self._children.update(process_tree.descendants(self.pid) if self.is_alive() else ())
        return bool(self._children)

    def release(self) -> None:
        process_tree.kill(self._mark, self._children, self.pid)
        self._process.end()
        self._drain.join(0.05)
        super().release()

    def _forward_output(self, show: Callable[[str], None]) -> None:
        """Keep the pipe empty, so that an env that prints never waits for a reader."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        assert self._process.stdout is not None
        with self._process.stdout as pipe:
            while data := os.read(pipe.fileno(), 65536):
                show(decoder.decode(data))
                if len(data) < 8192:
                    time.sleep(0.01)  # Few large reads disturb the other threads less.


class ThreadRunner(Runner):
    """For `workers=0`. The source is never pickled, and breakpoints work."""

    can_be_killed = False

    def __init__(self, envs: range, source: EnvSource) -> None:
        super().__init__(envs)
        self.pid = os.getpid()
        # Its own descriptor, because a stuck thread outlives `release`.
        serve = functools.partial(self._serve, source, os.dup(self.rows_file), envs)
        self._thread = threading.Thread(target=serve, name="paceline-envs", daemon=True)
        self._thread.start()

    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def stack(self) -> stacks.Stack:
        return stacks.of_thread(self._thread.ident)

    def _serve(self, source: EnvSource, rows_file: int, envs: range) -> None:
        channel = Channel(self._their_socket, timeout=None)  # Ends when the pool disconnects.
        try:
            with contextlib.suppress(OSError):
                channel.send(None)
            size = source.instance_size
            EnvServer(lambda: source, rows_file, self.heartbeat, envs, size).serve(channel)
        finally:
            channel.close()
            os.close(rows_file)

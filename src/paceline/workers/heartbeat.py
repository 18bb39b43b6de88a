"""What a worker is doing, in shared memory, readable even if the worker is stuck or dead."""

import contextlib
import faulthandler
import mmap
import os
import time
from collections.abc import Iterator
from typing import Final, NamedTuple

from paceline.workers import stacks

_STACK_BYTES = 128 * 1024
_CALL_SLOTS = 3
NO_ENV = -1


class Call:
    """What a worker can be in the middle of."""

    START: Final = 0
    CONSTRUCTOR: Final = 1
    WAITING: Final = 2
    """In a constructor, for a game to connect or to show its agents."""
    FIRST_RESET: Final = 3
    RESET: Final = 4
    STEP: Final = 5
    CLOSE: Final = 6
    IDLE: Final = 7
    NAMES: Final = (
        "start-up",
        "constructor",
        "the wait for the game",
        "reset",
        "reset",
        "step",
        "close",
        "idle",
    )


class CurrentCall(NamedTuple):
    since: float
    """When the call began, by `time.monotonic`, which all processes share."""
    call: int
    env: int


class Heartbeat:
    """The file holds the `CurrentCall`, a progress flag for each env, and the last stack dump."""

    def __init__(self, file: int, envs: range) -> None:
        self._file, self._envs = file, envs
        self._header_bytes = 8 * (_CALL_SLOTS + len(envs))
        size = self._header_bytes + _STACK_BYTES
        if os.fstat(file).st_size < size:
            os.ftruncate(file, size)
        self._memory = mmap.mmap(file, size)
        self._slots = memoryview(self._memory)[: self._header_bytes].cast("d")

    def begin(self, call: int, env: int = NO_ENV) -> None:
        slots = self._slots
        slots[0], slots[1], slots[2] = time.monotonic(), call, env

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        _, call, env = self.read()
        self.begin(Call.WAITING, env)
        try:
            yield
        finally:
            self.begin(call, env)

    def restart_timer(self) -> None:
        self._slots[0] = time.monotonic()

    def read(self) -> CurrentCall:
        return CurrentCall(self._slots[0], int(self._slots[1]), int(self._slots[2]))

    def seconds_in_call(self) -> float:
        return time.monotonic() - self._slots[0]

    def mark_progress(self, env: int) -> None:
        self._slots[_CALL_SLOTS + env - self._envs.start] = 1

    def take_progress(self) -> list[int]:
        """The envs that were marked since the last call."""
        marked = [env for slot, env in enumerate(self._envs, _CALL_SLOTS) if self._slots[slot]]
        for env in marked:
            self._slots[_CALL_SLOTS + env - self._envs.start] = 0
        return marked

    def dump_stacks(self) -> None:
        """In the worker: replace the dump. Whatever `faulthandler` writes later follows it."""
        written = os.lseek(self._file, 0, os.SEEK_CUR) - self._header_bytes
        blank = bytes(min(max(written, 0), _STACK_BYTES))
        self._memory[self._header_bytes : self._header_bytes + len(blank)] = blank
        os.lseek(self._file, self._header_bytes, os.SEEK_SET)
        faulthandler.dump_traceback(self._file)

    def dump(self) -> str:
        end = self._memory.find(b"\0", self._header_bytes)
        return self._memory[self._header_bytes : end].decode(errors="replace")

    def stack(self) -> stacks.Stack:
        """The stack of the thread that calls the envs, as of the latest dump."""
        for _ in range(5):
            stack = stacks.from_dump(self.dump())
            if stack and stack[0].file == "<string>":
                break
            time.sleep(0.002)  # Caught between the erasing of one dump and the end of the next.
        return stack

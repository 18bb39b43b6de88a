"""Env faults, the timeouts that detect them, and when to try a failed env again."""

import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

from paceline.core.events import Event, Notify
from paceline.errors import InputError
from paceline.workers import stacks
from paceline.workers.heartbeat import NO_ENV, Call

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0


@dataclass(frozen=True)
class Limits:
    """All in seconds. `config.run_settings.RunSettings` explains each."""

    step_timeout: float = 60
    startup_timeout: float = 600
    warn_after: float = 10
    retry_time: float = 10

    def timeout(self, call: int) -> tuple[str, float]:
        """The name and value of the limit that applies to `call`."""
        if call <= Call.FIRST_RESET:
            return "startup_timeout", self.startup_timeout
        return "step_timeout", self.step_timeout


@dataclass(frozen=True)
class Supervision:
    """What a pool needs from the code that runs it."""

    limits: Limits
    notify: Notify
    show: Callable[[str], None]
    """Receives what the envs print."""
    halt: threading.Event
    """Setting it makes any wait raise Halted."""

    def raise_if_halted(self) -> None:
        if self.halt.is_set():
            raise Halted


class Halted(Exception):
    """A wait was cut short because the run is stopping."""


class ContractError(InputError):
    """An env's output contradicts its own spaces."""


@dataclass(frozen=True)
class Fault:
    kind: Literal["slow", "hang", "crash", "exception", "invalid", "non_finite", "quit"]
    """An "invalid" output contradicts the env's spaces. "slow" is only a warning."""
    env: int
    call: int
    detail: str
    stack: stacks.Stack = field(default_factory=list)
    traceback: str = ""
    count: int = 1
    """How many envs the instance has, from `env` on."""

    @property
    def message(self) -> str:
        who = "A worker" if self.env == NO_ENV else f"Env {self.env}"
        if self.count > 1:
            who = f"Envs {self.env} to {self.env + self.count - 1}"
        frame = stacks.users_frame(self.stack)
        where = f" at {frame.file}:{frame.line}" if frame else ""
        return f"{who}, in {Call.NAMES[self.call]}{where}: {self.detail}"

    @property
    def stack_text(self) -> str:
        return self.traceback or stacks.render(self.stack)

    def event(self, outcome: str = "") -> Event:
        frame = stacks.users_frame(self.stack)
        facts = {
            "fault": self.kind,
            "cause": self.message,
            "env": None if self.env == NO_ENV else self.env,
            "call": Call.NAMES[self.call],
            "file": frame.file if frame else None,
            "line": frame.line if frame else None,
        }
        message = f"{self.message.rstrip('.')}. {outcome}".rstrip()
        kind = "slow" if self.kind == "slow" else "fault"
        return Event(kind, message, facts=facts, stack=self.stack_text)


class Retries:
    """Counts each env's failures since it last made progress."""

    def __init__(self, retry_time: float) -> None:
        self._retry_time = retry_time
        self._streaks: dict[int, tuple[int, float]] = {}  # How many, and when the first was.
        self.has_seen_progress = False
        self.not_before = 0.0

    def progressed(self, envs: Iterable[int]) -> None:
        for env in envs:
            self.clear(env)
            self.has_seen_progress = True

    def clear(self, env: int) -> None:
        self._streaks.pop(env, None)

    def failed(self, env: int) -> int | None:
        """Schedule the next try. If there is to be none, returns the number of failures."""
        now = time.monotonic()
        failures, since = self._streaks.get(env, (0, now))
        self._streaks[env] = failures + 1, since
        if failures >= 2 and now - since >= self._retry_time:
            return failures + 1
        if failures:  # The first retry is immediate.
            pause = min(_FIRST_PAUSE * 2 ** min(failures - 1, 10), _LONGEST_PAUSE)
            self.not_before = max(self.not_before, now + pause)
        return None

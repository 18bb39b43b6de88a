"""Deadlines for the trainer's own threads, as the pool has for the envs."""

import time
from collections.abc import Iterable

from paceline.data.events import Event, Notify
from paceline.errors import RunError
from paceline.runs.background import Background, Doing
from paceline.training.config import RunSettings
from paceline.training.control import Control
from paceline.training.loop import AWAITING_OWNER
from paceline.workers import stacks

_LONGEST_TICK = 0.5  # A longer gap means that this whole process was asleep.
_COMPILING = 12  # Times the usual patience, since it is one long call by nature.


class Watchdog:
    def __init__(
        self, threads: Iterable[Background], settings: RunSettings, control: Control, notify: Notify
    ) -> None:
        self._settings, self._control, self._notify = settings, control, notify
        self._watched: dict[Background, tuple[Doing, float]] = {t: (t.doing, 0.0) for t in threads}
        self._checked_at = time.monotonic()
        self._owners_allowance = settings.warn_after  # Grows, so a slow loop is not nagged.
        self.stalled: set[Background] = set()
        """The threads that nobody should wait for any more."""

    def check(self) -> None:
        now = time.monotonic()
        elapsed, self._checked_at = min(now - self._checked_at, _LONGEST_TICK), now
        for thread, (seen, before) in self._watched.items():
            doing = thread.doing
            waited = before + elapsed if doing is seen else 0.0
            self._watched[thread] = doing, waited
            patience = self._settings.warn_after * (_COMPILING if doing.label == "compiling" else 1)
            is_newly_slow = before < patience <= waited
            if doing.label == AWAITING_OWNER and waited >= self._owners_allowance:
                self._warn_owner(waited)
            elif doing.is_timed and before < self._settings.stall_timeout <= waited:
                self._give_up(thread)
            elif doing.is_timed and is_newly_slow:
                message = (
                    f"The {thread.name} thread has been {doing.label} for {waited:.1f} s with no "
                    f"sign of life. The limit is {self._settings.stall_timeout:g} s "
                    "(stall_timeout)."
                )
                self._notify(Event("slow", message, stack=stacks.render(thread.stack())))

    def _give_up(self, thread: Background) -> None:
        message = (
            f"The {thread.name} thread stalled while {thread.doing.label}: no sign of life for "
            f"{self._settings.stall_timeout:g} s. Raise stall_timeout if it needs that long."
        )
        stack = stacks.render(thread.stack())
        self.stalled.add(thread)
        self._notify(Event("stall", message, "record", stack=stack))
        self._control.fail(RunError(f"{message}\n{stack}"))

    def _warn_owner(self, waited: float) -> None:
        if self._control.owner is not None:
            self._owners_allowance *= 4
            message = (
                f"Training has been paused for {waited:.1f} s, until your loop asks for the next "
                "report. Call close() if you are done with this trainer."
            )
            stack = stacks.render(stacks.of_thread(self._control.owner))
            self._notify(Event("slow", message, stack=stack))

"""Deadlines for the trainer's own threads, as the pool has for the envs."""

from collections.abc import Iterable

from paceline.core.clock import AwakeClock
from paceline.core.events import Event, Notify
from paceline.errors import RunError
from paceline.supervision.control import Control
from paceline.supervision.threads import WatchedThread
from paceline.workers import stacks

_COMPILING_FACTOR = 12  # Compiling is one long call, so its warning comes this much later.


class Watchdog:
    """Call `check` a few times a second. The limits are in seconds, as in `RunSettings`."""

    def __init__(
        self,
        threads: Iterable[WatchedThread],
        warn_after: float,
        stall_timeout: float,
        control: Control,
        notify: Notify,
    ) -> None:
        self._warn_after, self._stall_timeout = warn_after, stall_timeout
        self._control, self._notify, self._clock = control, notify, AwakeClock()
        self._watched = {thread: (thread.activity, 0.0) for thread in threads}
        self.stalled: set[WatchedThread] = set()
        """The threads that nobody should wait for any more."""

    def seconds_in(self, thread: WatchedThread, label: str) -> float:
        """How long `thread` has been in an activity with this label, or zero."""
        activity, seconds = self._watched[thread]
        return seconds if activity.label == label else 0.0

    def check(self) -> None:
        elapsed = self._clock.poll()
        for thread, (seen, before) in self._watched.items():
            activity = thread.activity
            waited = before + elapsed if activity is seen else 0.0
            self._watched[thread] = activity, waited
            factor = _COMPILING_FACTOR if activity.label == "compiling" else 1
            if activity.is_timed and before < self._stall_timeout <= waited:
                self._give_up(thread)
            elif activity.is_timed and before < factor * self._warn_after <= waited:
                message = (
                    f"The {thread.name} thread has been {activity.label} for {waited:.1f} s with "
                    f"no progress. The limit is {self._stall_timeout:g} s (stall_timeout)."
                )
                self._notify(Event("slow", message, stack=stacks.render(thread.stack())))

    def _give_up(self, thread: WatchedThread) -> None:
        message = (
            f"The {thread.name} thread stalled while {thread.activity.label}: no progress for "
            f"{self._stall_timeout:g} s. Raise stall_timeout if it needs that long."
        )
        stack = stacks.render(thread.stack())
        self.stalled.add(thread)
        self._notify(Event("stall", message, "record", stack=stack))
        self._control.fail(RunError(f"{message}\n{stack}"))

"""Ctrl-C, SIGTERM, SIGHUP (a closed terminal) and SIGBREAK (Ctrl-Break): each saves the run."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from paceline.supervision.control import Control
from paceline.supervision.shutdown import exit_process
from paceline.workers import system

_REASONS = {x: x.name for x in system.signals_named("SIGTERM", "SIGHUP", "SIGBREAK")}
_REASONS[signal.SIGINT] = "Ctrl-C"


def raise_outcome(control: Control) -> None:
    """Raise what the program should see, if a signal, an error or `sys.exit` stopped the run."""
    if (error := _exception_for(control.reason) or control.error or control.exit) is not None:
        raise error


def _exception_for(reason: str) -> BaseException | None:
    if reason == "Ctrl-C":
        return KeyboardInterrupt()
    return next((SystemExit(128 + n) for n, name in _REASONS.items() if name == reason), None)


def exit_at_once_outside_runs() -> None:
    """For the command, which has nothing to save then. An exception could be lost in an import."""
    for number, name in _REASONS.items():
        if name != "SIGHUP" or signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, _exit)


@contextlib.contextmanager
def stopping(control: Control) -> Iterator[None]:
    """Make these signals stop the run, and then raise. A handler of the user's own is left alone.

    The run is told first, since an exception is lost if it lands in a finaliser.
    """

    def handle(number: int, frame: FrameType | None) -> None:
        reason = _REASONS[signal.Signals(number)]
        if control.signals and number != signal.SIGINT:
            return  # Schedulers and shells often send one twice, and mean it once.
        control.signals += 1
        control.stop(reason)
        raise _exception_for(reason) or AssertionError()

    replaced: dict[signal.Signals, Any] = {}
    if threading.current_thread() is threading.main_thread():
        for number in _REASONS:
            if signal.getsignal(number) in (signal.default_int_handler, signal.SIG_DFL, _exit):
                replaced[number] = signal.signal(number, handle)
    try:
        yield
    finally:
        for number, previous in replaced.items():
            with contextlib.suppress(ValueError):  # A loop may be abandoned on another thread.
                if signal.getsignal(number) is handle:
                    signal.signal(number, previous)


def _exit(number: int, frame: FrameType | None) -> None:
    exit_process(128 + number)

"""Ctrl-C and SIGTERM: both save the run first."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from paceline.training.control import Control

_REASONS = {signal.SIGINT: "Ctrl-C", signal.SIGTERM: "SIGTERM"}
_DEFAULTS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


def exception_for(reason: str) -> BaseException | None:
    """What the program should see, once a run has stopped for `reason`."""
    return {"Ctrl-C": KeyboardInterrupt(), "SIGTERM": SystemExit(143)}.get(reason)


@contextlib.contextmanager
def stopping(control: Control) -> Iterator[None]:
    """Make both signals stop the run, and then raise. A handler of the user's own is left alone.

    The run is told first, since an exception is lost if it lands in a finaliser.
    """

    def handle(number: int, frame: FrameType | None) -> None:
        reason = _REASONS[signal.Signals(number)]
        if number == signal.SIGTERM and control.reason == reason:
            return  # Schedulers often send it twice, and mean it once.
        control.stop(reason)
        raise exception_for(reason) or AssertionError()

    def swap(old: object, new: object, number: signal.Signals) -> None:
        if (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(number) is old
        ):
            signal.signal(number, new)  # type: ignore[arg-type]

    for number, default in _DEFAULTS.items():
        swap(default, handle, number)
    try:
        yield
    finally:
        for number, default in _DEFAULTS.items():
            swap(handle, default, number)

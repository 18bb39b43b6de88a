"""Keeps the garbage collector and the GIL's switch interval from stalling the acting thread."""

import contextlib
import gc
import sys
import threading
import time
from collections.abc import Iterator

_SWITCH_SECONDS = 0.001  # A round gives up the GIL about ten times, and waits this long for it.
_COLLECTING_SHARE = 0.03  # The most of the time that collections between runs may take.

_lock = threading.Lock()
_runs = 0
_has_frozen, _collect_at = False, 0.0
_usual_switch_seconds = sys.getswitchinterval()


def collect_earlier_runs() -> None:
    """Collect the objects that earlier runs froze. With runs in a loop, nothing else would.

    That is rate-limited, unless a run is still going: its trainer may have been dropped inside a
    reference cycle, and only a collection can close it.
    """
    global _collect_at
    if _has_frozen and ((began := time.monotonic()) >= _collect_at or _runs):
        gc.unfreeze()
        gc.collect()
        _collect_at = began + (time.monotonic() - began) / _COLLECTING_SHARE


@contextlib.contextmanager
def responsive() -> Iterator[None]:
    """With JAX loaded, a full collection takes 0.1 s or more. So freeze all existing objects."""
    global _runs, _has_frozen, _usual_switch_seconds
    with _lock:
        if not _runs:
            _usual_switch_seconds = sys.getswitchinterval()
            sys.setswitchinterval(min(_usual_switch_seconds, _SWITCH_SECONDS))
        _runs, _has_frozen = _runs + 1, True
        gc.freeze()
    try:
        yield
    finally:
        with _lock:
            _runs -= 1
            if not _runs:
                sys.setswitchinterval(_usual_switch_seconds)
                gc.unfreeze()

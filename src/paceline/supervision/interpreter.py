"""Keeps Python's own habits from stalling the acting thread."""

import contextlib
import gc
import sys
import threading
import time
from collections.abc import Iterator

_SWITCH_SECONDS = 0.001  # A round gives up the GIL about ten times, and waits this long for it.
_COLLECTING_SHARE = 0.03  # Of the time, however short the runs are.

_lock = threading.Lock()
_runs = 0
_has_frozen, _collect_at = False, 0.0
_usual_switch_seconds = sys.getswitchinterval()


def collect_earlier_runs() -> None:
    """Runs in a loop leave the garbage collector no other chance at what they have frozen.

    One that is still going may have been dropped inside a cycle, and so cannot wait its turn.
    """
    global _collect_at
    if _has_frozen and ((began := time.monotonic()) >= _collect_at or _runs):
        gc.unfreeze()
        gc.collect()
        _collect_at = began + (time.monotonic() - began) / _COLLECTING_SHARE


@contextlib.contextmanager
def responsive() -> Iterator[None]:
    """With JAX loaded, a full collection takes 0.1 s or more. So what exists now is left out."""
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

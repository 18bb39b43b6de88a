"""Ending one of Paceline's own processes: as Python would, but with a deadline on every part."""

import atexit
import contextlib
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from paceline.display import console
from paceline.workers import system

_THREAD_SECONDS, _HANDLER_SECONDS, _FILE_SECONDS, _STREAM_SECONDS = 3.0, 30.0, 10.0, 1.0
_CONTAINERS = {"zipfile": "ZipFile", "wave": "Wave_write", "shelve": "Shelf"}
"""By module: the standard types that are not streams, but finish a file when Python frees them."""


def exit_code(exit: SystemExit) -> int:
    """As Python does, this prints the argument of `sys.exit("text")`."""
    if isinstance(exit.code, int | None):
        return exit.code or 0
    console.warn(str(exit.code))
    return 1


def exit_process(code: int) -> NoReturn:
    """Wait for the user's threads, run their `atexit` handlers, close their files, and exit.

    Python's own exit could wait for ever, for a thread stuck in an env or a pipe that nobody reads.
    """
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, lambda number, frame: os._exit(code))
        for number in system.signals_named("SIGTERM", "SIGHUP", "SIGBREAK"):  # Often sent twice.
            signal.signal(number, signal.SIG_IGN)
    # multiprocessing ends its children with the same two private functions.
    steps = [
        (threading._shutdown, _THREAD_SECONDS),  # type: ignore[attr-defined]
        (atexit._run_exitfuncs, _HANDLER_SECONDS),
        (_close_files, _FILE_SECONDS),
        (_flush_streams, _STREAM_SECONDS),
    ]
    console.flush()
    _take_steps(steps, code)


def _take_steps(steps: Sequence[tuple[Callable[[], object], float]], code: int) -> NoReturn:
    """If one outlasts its seconds, a timer's thread takes the rest."""
    for done, (step, seconds) in enumerate(steps, 1):
        timer = threading.Timer(seconds, _take_steps, [steps[done:], code])
        timer.daemon = True
        timer.start()
        with contextlib.suppress(Exception):
            step()
        timer.cancel()
    os._exit(code)


def _close_files() -> None:
    """Outermost first, since a text file may write through a gzip file to a buffered one."""
    gc.unfreeze()
    containers = (getattr(sys.modules.get(x), name, None) for x, name in _CONTAINERS.items())
    own = set().union(*map(_subclasses, filter(None, containers)))
    streams = _subclasses(io.IOBase.__base__)
    objects = gc.get_objects()
    for container in (x for x in objects if type(x) in own):
        with contextlib.suppress(Exception):
            container.close()
    files = [x for x in objects if type(x) in streams]
    files.sort(key=lambda x: (not isinstance(x, io.TextIOBase), type(x).__module__ == "_io"))
    for file in files:
        with contextlib.suppress(Exception):
            if not isinstance(file, io.RawIOBase) and file.writable() and file.fileno() > 2:
                file.close()


def _subclasses(kind: Any) -> set[type]:
    return {kind}.union(*map(_subclasses, kind.__subclasses__()))


def _flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()

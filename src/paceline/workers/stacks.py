"""Reads the stacks of other threads and processes, and finds the user's own line in them."""

import contextlib
import gc
import os
import re
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import NamedTuple

_OWN = str(Path(__file__).parents[1]) + os.sep
_STANDARD = (sysconfig.get_path("stdlib"), "<frozen")
_DUMPED_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_ESCAPE = re.compile(r"\\x[a-f][0-9a-f]|\\u[0-9a-f]{4}|\\U000[0-9a-f]{5}")
_reading = threading.RLock()


class StackFrame(NamedTuple):
    file: str
    line: int
    function: str


Stack = list[StackFrame]
"""The outermost call first."""


def of_thread(ident: int | None) -> Stack:
    # Python 3.11 may collect garbage while it makes an object for a frame. That can let the other
    # thread run and leave the frame, whose memory is then read after it has been reused.
    with _reading, contextlib.ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        frame = sys._current_frames().get(ident or 0)
        return [] if frame is None else _plain(traceback.walk_stack(frame))[::-1]


def of_exception(error: BaseException) -> Stack:
    return _plain(traceback.walk_tb(error.__traceback__))


def from_dump(dump: str) -> Stack:
    """The main thread's stack in `faulthandler`'s output, which lists that thread last."""
    block = re.split(r"(?:Current thread|Thread) 0x", dump)[-1]
    frames = [StackFrame(_unescape(f), int(n), name) for f, n, name in _DUMPED_FRAME.findall(block)]
    return frames[::-1]


def users_frame(stack: Stack) -> StackFrame | None:
    """The innermost frame that is likeliest to be the user's: own files, then installed ones."""
    foreign = [frame for frame in reversed(stack) if not _is_own(frame)]
    installed = [frame for frame in foreign if "-packages" in frame.file]
    own = [f for f in foreign if f not in installed and not f.file.startswith(_STANDARD)]
    named = [frame for frame in own + installed if frame.file != "<string>"]
    return next(iter(named + [frame for frame in own if frame.function != "<module>"]), None)


def render(stack: Stack) -> str:
    """As in a traceback."""
    return "".join(traceback.format_list([(*x, None) for x in from_users_code(stack)])).rstrip()


def from_users_code(stack: Stack) -> Stack:
    """Without the frames through which Paceline reached the user's code."""
    if (users := users_frame(stack)) is None:
        return stack
    own = [at for at, frame in enumerate(stack[: stack.index(users)]) if _is_own(frame)]
    return stack[own[-1] + 1 :] if own else stack


def _is_own(frame: StackFrame) -> bool:
    return frame.file.startswith(_OWN)


def _plain(walk: Iterable[tuple[FrameType, int]]) -> Stack:
    return [StackFrame(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in walk]


def _unescape(path: str) -> str:
    """`faulthandler` escapes what is not ASCII, but not the backslashes of a Windows path."""
    if os.path.exists(path):  # noqa: PTH110  Unlike Path's, it takes any text.
        return path
    return _ESCAPE.sub(lambda escape: chr(int(escape[0][2:], 16)), path)

"""Asking a run or a sweep to stop or to save, from any process that sees its folder.

A command is an empty file in the folder, which the trainer removes when it reads it. Unlike an
edit, it is for the trainer that holds the lock now, and never for a later one.
"""

import contextlib
import time
from pathlib import Path
from typing import Literal, get_args

from paceline.core.events import Event
from paceline.errors import InputError, RunError, refusing_os_errors
from paceline.runs import lock
from paceline.runs.folder import HAND_WRITTEN, RunFolder, StrPath

Command = Literal["stop", "save"]

STOP_REASON = "a stop request"
_STOP_SECONDS = 120.0


def stop(run: StrPath) -> str:
    """Have the run or sweep in this folder save and end, as Ctrl-C would, and wait until it has.

    Returns a sentence on what happened.
    """
    folder = RunFolder(run)
    if not send(folder, "stop"):
        return f"{folder.path} is not running."
    deadline = time.monotonic() + _STOP_SECONDS
    while lock.holder(folder.root) is not None:
        if time.monotonic() > deadline:
            raise RunError(
                f"{folder.path} was asked to stop {_STOP_SECONDS:.0f} s ago, and has not yet. "
                "'paceline status --stacks' shows what it is doing."
            )
        time.sleep(0.1)
    return f"{folder.path} has stopped. --resume goes on from there."


def send(folder: RunFolder, command: Command) -> bool:
    """Returns False if nothing is running there."""
    is_run = not folder.sweep_index.exists()
    is_own_loop = is_run and RunFolder.existing(folder.path).read_config().get(HAND_WRITTEN)
    if lock.holder(folder.root) is None:
        return False
    if is_own_loop and command == "stop":
        raise InputError(f"{folder.path} belongs to a loop of your own. Stop that with Ctrl-C.")
    with refusing_os_errors(f"write to {folder.path}", "Check its permissions."):
        _file(folder, command).touch()
    return True


def take(folder: RunFolder) -> set[Command]:
    """For the holder of the lock: the commands that have come since the last call."""
    found = set[Command]()
    for command in get_args(Command):
        with contextlib.suppress(OSError):
            _file(folder, command).unlink()
            found.add(command)
    return found


def saving(steps: int) -> Event:
    return Event("save", "Saving a checkpoint, on request.", "info", {"steps": steps})


def _file(folder: RunFolder, command: Command) -> Path:
    return folder.root / f".{command}"

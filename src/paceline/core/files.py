"""Replacing and removing files, which Windows refuses while another program has them open."""

import contextlib
import errno
import os
import secrets
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_PATIENCE_SECONDS = 2.0  # A virus scanner, or a reader of the run, soon lets go.


class FileInUseError(PermissionError):
    def __init__(self, path: Path) -> None:
        super().__init__(errno.EACCES, f"another program has {path.name} open")


def write_atomically(
    path: Path,
    *parts: bytes | memoryview,
    durable: bool = True,
    patience: float = _PATIENCE_SECONDS,
) -> None:
    with replacing(path, durable, patience) as file:
        file.writelines(parts)


@contextlib.contextmanager
def replacing(
    path: Path, durable: bool = True, patience: float = _PATIENCE_SECONDS
) -> Iterator[IO[bytes]]:
    """After a kill or a full disk, `path` holds all of the old contents or all of the new."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        move(partial, path, patience)
    finally:
        remove_unless_in_use(partial)


def write_even_if_open(path: Path, data: bytes, durable: bool = True) -> None:
    """For text that people keep open. If it cannot be replaced atomically, it is overwritten."""
    try:
        write_atomically(path, data, durable=durable, patience=_PATIENCE_SECONDS if durable else 0)
    except FileInUseError as in_use:
        try:
            path.write_bytes(data)
        except PermissionError:  # As Excel holds a file.
            raise in_use from None


def move(source: Path, target: Path, patience: float = _PATIENCE_SECONDS) -> None:
    """`Path.replace`, tried again for `patience` seconds while either is in use."""
    deadline = time.monotonic() + patience
    while True:
        try:
            source.replace(target)
        except PermissionError:
            if sys.platform != "win32":
                raise
            if time.monotonic() >= deadline:
                raise FileInUseError(target if target.exists() else source) from None
            time.sleep(0.05)
        else:
            return


def remove_unless_in_use(path: Path) -> None:
    with contextlib.suppress(PermissionError):
        path.unlink(missing_ok=True)


def remedy(error: OSError) -> str:
    """What the user can do about a write that failed, as the start of a sentence."""
    if isinstance(error, FileInUseError):
        return "Close that program"
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return "Free some space"
    return "Check the disk and its permissions"

"""One writer for each run folder, on any host that shares the disk.

The holder touches its lock file as a heartbeat. Lock files are numbered, and taking over from a
dead holder means creating the next number, which only one contender can do.
"""

import contextlib
import json
import os
import secrets
import socket
import time
from pathlib import Path
from typing import Any

import psutil

from paceline.errors import InputError

BEAT_SECONDS = 1.0
SILENT_SECONDS = 15.0
"""After this long without a heartbeat, a holder on another host counts as dead."""

_WATCH_SECONDS = 3 * BEAT_SECONDS


class Lock:
    def __init__(self, folder: Path) -> None:
        """Take the lock, or raise InputError."""
        stale = _lock_files(folder)
        refuse_if_held(folder)
        self._path = folder / f".lock.{_number(stale[-1]) + 1 if stale else 1}"
        me = {"host": _host(), "pid": os.getpid(), "started": _start_time(os.getpid())}
        self._contents = json.dumps(me | {"token": secrets.token_hex(4)}).encode()
        try:
            self._file = self._path.open("xb", buffering=0)  # Kept open, to find it if it moves.
        except FileExistsError:
            raise InputError(f"Another trainer has just taken {folder}. Choose another.") from None
        try:
            self._file.write(self._contents)
        except OSError:
            self._file.close()
            self._path.unlink()
            raise
        for path in stale:
            path.unlink(missing_ok=True)

    def folder(self) -> Path:
        """Where the locked folder is now: it may have been renamed."""
        with contextlib.suppress(OSError, ValueError, psutil.Error):
            if not self._is_at(self._path):
                own = self._file.fileno()
                paths = (Path(x.path) for x in psutil.Process().open_files() if x.fd == own)
                self._path = next(filter(self._is_at, paths), self._path)
        return self._path.parent

    def is_mine(self) -> bool:
        """False if the folder is gone, or was taken over while this trainer was suspended."""
        return not self._file.closed and self._is_at(self.folder() / self._path.name)

    def beat(self) -> bool:
        """Write the heartbeat. Returns False if the lock is lost, but not for a disk error."""
        with contextlib.suppress(OSError):
            if not self.is_mine():
                return False
            os.utime(self._path)
        return True

    def release(self) -> None:
        with contextlib.suppress(OSError):
            with self._file:  # Windows cannot remove an open file.
                was_mine = self.is_mine()
            if was_mine:
                self._path.unlink()

    def _is_at(self, path: Path) -> bool:
        try:
            return path.read_bytes() == self._contents
        except (FileNotFoundError, NotADirectoryError):
            return False


def refuse_if_held(folder: Path) -> None:
    if (who := holder(folder)) is not None:
        raise InputError(
            f"{folder} is being written by {who}. Stop that trainer, or choose another --out. "
            f"If it has just died on another host, try again in {SILENT_SECONDS:.0f} s."
        )


def holder(folder: Path, may_wait: bool = True) -> str | None:
    """The process that holds the lock, as text, or None if no living one does."""
    try:
        path = _lock_files(folder)[-1]
        text, beat = path.read_text(), path.stat().st_mtime
    except (IndexError, FileNotFoundError):
        return None
    owner: dict[str, Any] = {"host": "?", "pid": "?"}
    with contextlib.suppress(ValueError, TypeError):  # It may be only half written.
        owner |= json.loads(text)
    if owner["host"] == _host():
        is_alive = _start_time(owner["pid"]) == owner.get("started")
    else:
        is_recent = -2 < time.time() - beat < SILENT_SECONDS
        is_alive = is_recent or (may_wait and _beats_again(path, beat))
    return f"process {owner['pid']} on {owner['host'].partition(' ')[0]}" if is_alive else None


def is_silent(folder: Path) -> bool:
    """Whether the heartbeat has stopped. This takes a few seconds to be sure of."""
    with contextlib.suppress(FileNotFoundError):
        return not any(_beats_again(p, p.stat().st_mtime) for p in _lock_files(folder)[-1:])
    return True


def _beats_again(path: Path, beat: float) -> bool:
    """The other host's clock may be wrong, so watch for a change before trusting the age."""
    deadline = time.monotonic() + _WATCH_SECONDS
    with contextlib.suppress(FileNotFoundError):
        while time.monotonic() < deadline:
            with path.open() as file:  # Opening makes a network disk refresh the time.
                if os.fstat(file.fileno()).st_mtime != beat:
                    return True
            time.sleep(0.1)
    return False


def _host() -> str:
    """Containers can share a host name and yet not see each other's processes."""
    with contextlib.suppress(OSError):
        return f"{socket.gethostname()} {Path('/proc/self/ns/pid').readlink()}"
    return socket.gethostname()


def _start_time(pid: int) -> int | None:
    """Tells a process from a later one with its id. Counted from boot, so clock changes miss it."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            since = psutil.boot_time() if psutil.LINUX else 0
            return round(100 * (process.create_time() - since))
    return None


def _lock_files(folder: Path) -> list[Path]:
    return sorted(folder.glob(".lock.[0-9]*"), key=_number)


def _number(path: Path) -> int:
    return int(path.suffix[1:]) if path.suffix[1:].isdigit() else 0

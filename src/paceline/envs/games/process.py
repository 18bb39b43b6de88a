"""Finds a built game's executable, starts it, and watches it."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paceline.envs.interface import StartInfo
from paceline.errors import EnvQuit, InputError, RunError, describe_exit, refusing_os_errors

POLL_SECONDS = 0.2
_PAUSE_SECONDS, _QUIT_SECONDS = 5.0, 5.0
_SUFFIXES = ".x86_64", ".x86", ".arm64", ".exe", ".app"
_HELPERS = "UnityCrashHandler*", "*.console.exe"  # The engines put these beside a game.


def find_executable(path: str, engine: str) -> Path:
    """A build is named with or without its system's suffix, or by the folder that holds it."""
    stem = next((path.removesuffix(x) for x in _SUFFIXES if path.endswith(x)), path)
    named = map(Path, (path, *(stem + suffix for suffix in _SUFFIXES), stem))
    inside = [x for x in sorted(Path(path).glob("*")) if x.suffix in _SUFFIXES]
    inside = [x for x in inside if not any(map(x.match, _HELPERS))]
    for candidate in (*named, *(inside if len(inside) == 1 else ())):
        for found in sorted(candidate.glob("Contents/MacOS/*")) or [candidate]:
            if found.is_file():
                if not os.access(found, os.X_OK):
                    raise InputError(f"{found} is not executable. Run chmod +x on it.")
                return found
    if inside:
        raise InputError(f"{path} holds {' and '.join(x.name for x in inside)}. Name one of them.")
    raise InputError(
        f"There is no {engine} build at {path}, with or without {', '.join(_SUFFIXES)}. "
        "Check the path."
    )


class GameProcess:
    """A game that Paceline starts, or with no `command` the Editor, which the user starts."""

    def __init__(
        self,
        command: Sequence[str] | None,
        start: StartInfo,
        advice: str,
        stderr: int | None = None,
    ) -> None:
        """`advice` is for a game that exits before it connects. `stderr` is as for `Popen`."""
        self._start, self._advice = start, advice
        self._process: subprocess.Popen[bytes] | None = None
        self._pause_reported_at = 0.0
        self.has_connected = False
        if command is not None:
            with refusing_os_errors(f"start {command[0]}", "Use a build for this system."):
                self._process = _launch(command, stderr)
        self.stderr = self._process.stderr if self._process else None

    @property
    def is_editor(self) -> bool:
        return self._process is None

    def check(self, silent_since: float) -> None:
        """Call this while waiting for the game. The pool enforces the timeout.

        An Editor that has connected may be paused for any time.
        """
        if self._process is not None and self._process.poll() is not None:
            raise self.ending()
        if self.is_editor and self.has_connected:
            self._start.keep_alive()
            if self._pause_reported_at < silent_since < time.monotonic() - _PAUSE_SECONDS:
                self._pause_reported_at = time.monotonic()
                print("The Editor seems to be paused. Waiting for it to go on.", flush=True)

    def ending(self) -> RunError | ChildProcessError:
        """The error for a game that has exited, or has closed its connection."""
        if self._process is None:
            return EnvQuit("the Editor left play mode")
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(POLL_SECONDS)
        code = self._process.returncode
        if not self.has_connected:
            how = describe_exit(code or 0)
            return ChildProcessError(f"The game {how} before it connected. {self._advice}")
        return ChildProcessError(f"The game {describe_exit(code) if code else 'quit by itself'}.")

    def end(self) -> None:
        """Call this once the game has been told to quit. It is killed if it does not."""
        if self._process is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_QUIT_SECONDS if self.has_connected else 0)
            self._process.kill()
            self._process.wait(_QUIT_SECONDS)


def _launch(command: Sequence[str], stderr: int | None) -> subprocess.Popen[bytes]:
    """In a group of its own, so that Ctrl-C reaches the trainer, which then closes the game."""
    options: dict[str, Any] = {"start_new_session": True}
    if sys.platform == "win32":
        options = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=stderr, **options)

"""Reads a game's standard error. Godot prints a script's error there, and carries on."""

import sys
import threading
from typing import IO

_MOST_KINDS = 100


class ScriptErrors:
    """Shows each different message once, since a faulty script repeats its own at every tick."""

    def __init__(self, stream: IO[bytes] | None) -> None:
        self.found: list[str] = []
        """Each with its file and line."""
        self._thread = threading.Thread(target=self._read, args=[stream], daemon=True)
        if stream is not None:
            self._thread.start()

    def finish(self) -> None:
        """Once the game has exited, wait briefly for its last lines."""
        if self._thread.is_alive():
            self._thread.join(1)

    def _read(self, stream: IO[bytes]) -> None:
        """A message is one line, and then indented ones, of which the first says where it arose."""
        seen, is_new, error = set[str](), True, ""
        with stream:
            for line in (data.decode(errors="replace").rstrip() for data in stream):
                if not line[:1].isspace():
                    is_new = line not in seen and len(seen) < _MOST_KINDS
                    seen.update([line] if is_new else [])
                    is_error = is_new and line.startswith("SCRIPT ERROR: ")
                    error = line.removeprefix("SCRIPT ERROR: ") if is_error else ""
                elif error:
                    place, error = f"{line.strip().removeprefix('at: ')}: {error}", ""
                    self.found.append(f"The game has a script error in {place}")
                if is_new:
                    print(line, file=sys.stderr, flush=True)

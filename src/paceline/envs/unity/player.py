"""Finding and starting a built game."""

import os
import subprocess
from pathlib import Path

from paceline.envs.unity.settings import UnityEnv
from paceline.errors import InputError, refusing_os_errors

_SUFFIXES = ".x86_64", ".x86", ".exe", ".app"


def find_executable(path: str) -> Path:
    """A build is named with or without its system's suffix."""
    stem = next((path.removesuffix(x) for x in _SUFFIXES if path.endswith(x)), path)
    for candidate in map(Path, (path, *(stem + suffix for suffix in _SUFFIXES), stem)):
        for found in sorted(candidate.glob("Contents/MacOS/*")) or [candidate]:
            if found.is_file():
                if not os.access(found, os.X_OK):
                    raise InputError(f"{found} is not executable. Run chmod +x on it.")
                return found
    raise InputError(
        f"There is no Unity build at {path}, with or without {', '.join(_SUFFIXES)}. "
        "Check the path."
    )


def launch(game: UnityEnv, executable: Path, port: int, index: int) -> "subprocess.Popen[bytes]":
    command = [str(executable)]
    if game.no_graphics or (game.no_graphics_monitor and index > 0):
        command += ["-nographics", "-batchmode"]
    command += ["--mlagents-port", str(port)]
    if game.log_folder and "-logfile" not in map(str.lower, game.args):
        Path(game.log_folder).mkdir(parents=True, exist_ok=True)
        command += ["-logFile", str(Path(game.log_folder, f"Player-{index}.log"))]
    command += game.args
    with refusing_os_errors(f"start {executable}", "Use a build for this system."):
        # In a session of its own, so that Ctrl-C reaches the trainer, which then closes the game.
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)

"""Starts one game and speaks its protocol: a handshake, then commands and answers in turn."""

import contextlib
import os
import subprocess
import time
from pathlib import Path
from typing import Any

from paceline.core import seeds
from paceline.envs.interface import StartInfo
from paceline.envs.unity import messages, side_channels
from paceline.envs.unity.connection import GameConnection
from paceline.envs.unity.settings import EDITOR_PORT, UnityEnv
from paceline.errors import EnvQuit, InputError, refusing_os_errors

_POLL_SECONDS, _PAUSE_SECONDS, _QUIT_SECONDS = 0.2, 5.0, 5.0
_SUFFIXES = ".x86_64", ".x86", ".exe", ".app"


class EditorRestarted(Exception):
    """Play was pressed again in the Editor, so all its episodes are lost."""


class Communicator:
    def __init__(self, game: UnityEnv, start: StartInfo) -> None:
        self._game, self._start = game, start
        executable = None if game.path is None else _find_executable(game.path)
        port = game.port and game.port + start.envs.start
        self._connection = GameConnection(game.host, port if executable else port or EDITOR_PORT)
        self._process: subprocess.Popen[bytes] | None = None
        self._has_connected, self._unsent = False, b""
        try:
            port = self._connection.port
            if executable is None:
                print(f"Listening on port {port}. Press Play in the Editor.", flush=True)
            else:
                self._process = _launch(game, executable, port, start.envs.start)
            self._handshake(self._receive())
        except BaseException:
            self.close()
            raise

    def exchange(self, command: int, message: Any, side_channel: bytes) -> Any:
        """Returns the game's output. After EditorRestarted, only a reset may follow."""
        message.input.step.command = command
        message.input.step.side_channel = self._unsent + side_channel
        self._unsent = b""
        self._connection.reply(message)
        answer = self._receive()
        if answer.output.about.version and not answer.output.HasField("step"):
            self._handshake(answer)
            raise EditorRestarted
        return answer.output

    def close(self) -> None:
        try:
            self._connection.tell_game_to_stop()
            if self._process is not None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(_QUIT_SECONDS if self._has_connected else 0)
                self._process.kill()
                self._process.wait(_QUIT_SECONDS)
        finally:
            self._connection.close()

    def _handshake(self, hello: Any) -> None:
        about = hello.output.about
        if about.version.split(".")[0] != messages.VERSION.split(".")[0]:
            raise InputError(
                f"The game speaks version {about.version or '?'} of the ML-Agents protocol, and "
                f"Paceline {messages.VERSION}. Use ML-Agents' Unity package 1.0 or later."
            )
        self.package_version: str = about.package_version
        reply = messages.new_message()
        welcome = reply.input.welcome
        welcome.seed = seeds.derive(self._start.seed, "game") % 2**31
        welcome.version, welcome.package_version = messages.VERSION, "1.1.0"
        welcome.num_areas = self._game.num_areas
        for capability in welcome.capabilities.DESCRIPTOR.fields:
            setattr(welcome.capabilities, capability.name, True)
        self._connection.reply(reply)
        self._has_connected, self._unsent = True, side_channels.engine_frames(self._game)
        self._receive()  # It only asks for the first command.

    def _receive(self) -> Any:
        """The pool enforces the timeout. An Editor that has connected may pause for any time."""
        began, has_warned = time.monotonic(), False
        while (message := self._connection.receive(_POLL_SECONDS)) is None:
            if self._process is not None and (code := self._process.poll()) is not None:
                hint = " before it connected. Try no_graphics, or see its log"
                hint = "" if self._has_connected else hint
                raise ChildProcessError(f"The game exited with code {code}{hint}.")
            if self._process is None and self._has_connected:
                self._start.keep_alive()
                if not has_warned and time.monotonic() - began > _PAUSE_SECONDS:
                    has_warned = True
                    print("The Editor seems to be paused. Waiting for it to go on.", flush=True)
        if message.header.status == messages.OK:
            return message
        if self._process is None:
            raise EnvQuit("the Editor left play mode")
        raise ChildProcessError("The game quit by itself.")


def _find_executable(path: str) -> Path:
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


def _launch(game: UnityEnv, executable: Path, port: int, index: int) -> "subprocess.Popen[bytes]":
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

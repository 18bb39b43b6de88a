"""Starts one game and speaks its protocol: a handshake, then commands and answers in turn."""

import contextlib
import time
from pathlib import Path
from typing import Any

from paceline.core import seeds
from paceline.envs.games.process import POLL_SECONDS, GameProcess, find_executable
from paceline.envs.interface import StartInfo
from paceline.envs.unity import messages, side_channels
from paceline.envs.unity.connection import GameConnection
from paceline.envs.unity.settings import EDITOR_PORT, UnityEnv
from paceline.errors import InputError


class EditorRestarted(Exception):
    """Play was pressed again in the Editor, so all its episodes are lost."""


class Communicator:
    def __init__(self, game: UnityEnv, start: StartInfo) -> None:
        self._game, self._start, self._unsent = game, start, b""
        self._connection = GameConnection(game.host, game.port_for(start.envs.start, EDITOR_PORT))
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._connection.close)
            command = _command(game, port := self._connection.port, start.envs.start)
            self._process = GameProcess(command, start, "Try no_graphics, or see its log.")
            on_failure.callback(self.close)
            if self._process.is_editor:
                print(f"Listening on port {port}. Press Play in the Editor.", flush=True)
            with start.waiting() if self._process.is_editor else contextlib.nullcontext():
                hello = self._receive()
            self._handshake(hello)
            on_failure.pop_all()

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
            self._process.end()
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
        self._process.has_connected, self._unsent = True, side_channels.engine_frames(self._game)
        self._receive()  # It only asks for the first command.

    def _receive(self) -> Any:
        began = time.monotonic()
        while (message := self._connection.receive(POLL_SECONDS)) is None:
            self._process.check(began)
        if message.header.status != messages.OK:
            raise self._process.ending()
        return message


def _command(game: UnityEnv, port: int, index: int) -> list[str] | None:
    """None for the Editor."""
    if game.path is None:
        return None
    command = [str(find_executable(game.path, "Unity"))]
    if game.no_graphics or (game.no_graphics_monitor and index > 0):
        command += ["-nographics", "-batchmode"]
    command += ["--mlagents-port", str(port)]
    if game.log_folder and "-logfile" not in map(str.lower, game.args):
        Path(game.log_folder).mkdir(parents=True, exist_ok=True)
        command += ["-logFile", str(Path(game.log_folder, f"Player-{index}.log"))]
    return [*command, *game.args]

"""Starts one game, and exchanges messages with it: each is a byte count, and then a JSON object."""

import contextlib
import json
import re
import socket
import subprocess
import time
from collections.abc import Callable
from typing import Any

from paceline.core import seeds
from paceline.envs.games import ports
from paceline.envs.games.process import POLL_SECONDS, GameProcess
from paceline.envs.godot import launching
from paceline.envs.godot.script_errors import ScriptErrors
from paceline.envs.godot.settings import EDITOR_PORT, GodotEnv
from paceline.envs.interface import StartInfo
from paceline.errors import InputError

MAX_MESSAGE_BYTES = 2**28
_COUNT_BYTES = 4
_HINT_SECONDS = 10
_SYNC_NODE = "Check that its main scene has a Sync node, and agents in training mode."
_MEND_SCRIPT = "Mend that. If a class is not found, open the project once in the Editor."
_NOT_FINITE = re.compile(r"(?<=[\[,:])-?(?:nan|inf)(?=[\]},])")  # Older engines write these.


class Connection:
    def __init__(self, game: GodotEnv, start: StartInfo) -> None:
        # The plugin dials only this address, and only once, so listening must come first.
        with ports.listen("127.0.0.1", game.port_for(start.envs.start, EDITOR_PORT)) as server:
            port, seed = server.getsockname()[1], seeds.derive(start.seed, "game") % 2**31
            advice = "See what it printed." + (
                " A window needs a display." if game.show_window else ""
            )
            command = launching.command(game, port, seed)
            self._process = GameProcess(command, start, advice, subprocess.PIPE)
            self.script_errors = ScriptErrors(self._process.stderr)
            if self._process.is_editor:
                print(f"Listening on port {port}. Press Play in the Editor.", flush=True)
            try:
                with start.waiting():
                    self._socket = self._accept(server)
            except BaseException:
                self._end_process()
                raise
        self._process.has_connected = True
        self._socket.settimeout(POLL_SECONDS)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

    def send(self, kind: str, **fields: Any) -> None:
        rest = memoryview(_framed({"type": kind, **fields}))
        while rest:
            rest = rest[self._when_ready(self._socket.send, rest) :]

    def receive(self, kind: str) -> dict[str, Any]:
        size = int.from_bytes(self._read(_COUNT_BYTES), "little")
        if size > MAX_MESSAGE_BYTES:
            raise InputError(
                f"The game sent a message of {size:,} bytes, and the limit is 256 MiB. Use smaller "
                "images or fewer agents. Or else something other than the plugin has connected."
            )
        message = _decoded(self._read(size))
        if not isinstance(message, dict) or message.get("type") != kind:
            raise InputError(
                f"The game sent {str(message)[:80]} in place of a {kind!r} message. Use the Sync "
                "node of the Godot RL Agents plugin."
            )
        return message

    def close(self) -> None:
        with self._socket:
            with contextlib.suppress(OSError):
                self._socket.sendall(_framed({"type": "close"}))
            self._end_process()

    def _end_process(self) -> None:
        self._process.end()
        self.script_errors.finish()

    def _accept(self, server: socket.socket) -> socket.socket:
        server.settimeout(POLL_SECONDS)
        began, needs_hint = time.monotonic(), not self._process.is_editor
        while True:
            with contextlib.suppress(TimeoutError):
                return server.accept()[0]
            self._process.check(began)
            if needs_hint and time.monotonic() - began > _HINT_SECONDS:
                if errors := self.script_errors.found:
                    raise InputError(f"{errors[0]} It has not connected. {_MEND_SCRIPT}")
                needs_hint = False
                print(f"The game has not connected yet. {_SYNC_NODE}", flush=True)

    def _read(self, size: int) -> bytearray:
        rest = memoryview(data := bytearray(size))
        while rest:
            if not (count := self._when_ready(self._socket.recv_into, rest)):
                raise self._process.ending()
            rest = rest[count:]
        return data

    def _when_ready(self, transfer: Callable[[memoryview], int], buffer: memoryview) -> int:
        began = time.monotonic()
        while True:
            try:
                return transfer(buffer)
            except TimeoutError:
                self._process.check(began)
            except OSError:
                raise self._process.ending() from None


def _framed(message: dict[str, Any]) -> bytes:
    data = json.dumps(message, separators=(",", ":")).encode()
    return len(data).to_bytes(_COUNT_BYTES, "little") + data


def _decoded(data: bytearray) -> Any:
    text = data.decode(errors="replace")
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    try:
        return json.loads(_NOT_FINITE.sub("NaN", text), strict=False)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"The game sent a message that is not JSON ({error}): {text[:80]!r}. Use the Sync node "
            "of the Godot RL Agents plugin."
        ) from None

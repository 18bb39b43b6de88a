"""The gRPC server for one game. The game is the client, and each call waits for our reply."""

import contextlib
import queue
from concurrent import futures
from typing import Any

import grpc

from paceline.envs.games import ports
from paceline.envs.unity import messages
from paceline.errors import InputError

Replies = queue.SimpleQueue[bytes]  # Quicker to wake than a future.


class GameConnection:
    def __init__(self, host: str | None, port: int) -> None:
        """Without a `host` it listens on loopback, and with port 0 on any free one."""
        self._calls: queue.SimpleQueue[tuple[bytes, Replies]] = queue.SimpleQueue()
        self._unanswered: Replies | None = None
        self._is_closed = False
        handlers = {messages.METHOD: grpc.unary_unary_rpc_method_handler(self._serve)}
        self._server = grpc.server(
            futures.ThreadPoolExecutor(4, "paceline-unity"),
            [grpc.method_handlers_generic_handler(messages.SERVICE, handlers)],
            options=[("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", 2**30)],
        )
        self.port = self._listen(host or "127.0.0.1", port)
        if host is None:  # "localhost" may mean either.
            with contextlib.suppress(InputError):
                self._listen("::1", self.port)
        self._server.start()

    def receive(self, seconds: float) -> Any:
        """The game's next message, or None if there is none in that time."""
        try:
            data, self._unanswered = self._calls.get(timeout=seconds)
        except queue.Empty:
            return None
        return messages.Message.FromString(data)

    def reply(self, message: Any) -> None:
        call, self._unanswered = self._unanswered, None
        if call is not None:
            call.put(message.SerializeToString())

    def tell_game_to_stop(self) -> None:
        """Tell the game to stop, now or at its next call."""
        self._is_closed = True
        while True:
            self.reply(messages.new_message(messages.CLOSING))
            if self.receive(0) is None:
                return

    def close(self) -> None:
        self.tell_game_to_stop()
        self._server.stop(0.2).wait(1)

    def _serve(self, request: bytes, context: Any) -> bytes:
        self._calls.put((request, call := Replies()))
        while True:
            with contextlib.suppress(queue.Empty):
                return call.get(timeout=0.5)
            if self._is_closed or not context.is_active():
                return bytes(messages.new_message(messages.CLOSING).SerializeToString())

    def _listen(self, host: str, port: int) -> int:
        ports.listen(host, port).close()  # Tried first: gRPC would only log why it has failed.
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        try:
            return int(self._server.add_insecure_port(address))
        except RuntimeError as error:
            raise InputError(f"Cannot listen on {address}: {error}.") from None

"""Pickled messages between two of Paceline's own processes, over a private socket pair."""

import contextlib
import pickle
import socket
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_LENGTH_BYTES = 8


class Channel:
    """Strictly one message each way in turn. A closed or broken peer raises OSError."""

    def __init__(self, connection: socket.socket, timeout: float | None) -> None:
        self._socket, self._timeout = connection, timeout
        connection.setblocking(timeout is None)
        connection.set_inheritable(False)
        if connection.family == socket.AF_INET:  # On Windows, a socket pair is a TCP connection.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Any) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        rest = memoryview(len(data).to_bytes(_LENGTH_BYTES, "little") + data)
        while rest:
            rest = rest[self._when_ready(self._socket.send, rest) :]

    def has_message(self) -> bool:
        """Whether a message has begun to arrive, or the peer has gone. Needs a timeout."""
        try:
            self._socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def receive(self) -> Any:
        data = bytearray()
        while len(data) < _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little"):
            chunk = self._when_ready(self._socket.recv, 65536)
            if not chunk:
                raise ConnectionError("the other side has gone")
            data += chunk
        return pickle.loads(data[_LENGTH_BYTES:])

    def _when_ready(self, transfer: Callable[[Any], T], argument: Any) -> T:
        """A socket with a timeout polls before each transfer, so it gets one only if needed."""
        try:
            return transfer(argument)
        except BlockingIOError:
            self._socket.settimeout(self._timeout)
            try:
                return transfer(argument)
            finally:
                self._socket.setblocking(False)

    def close(self) -> None:
        # A forked child may hold a copy of the socket, so closing alone is not enough.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

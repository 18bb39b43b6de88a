"""Messages between two of Paceline's own processes, over a private socket pair."""

import contextlib
import pickle
import socket
from typing import Any

_LENGTH_BYTES = 8


class Channel:
    """Strictly one message each way in turn. A closed or broken peer raises OSError."""

    def __init__(self, connection: socket.socket, timeout: float | None) -> None:
        self._socket = connection
        connection.settimeout(timeout)
        connection.set_inheritable(False)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Any) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._socket.sendall(len(data).to_bytes(_LENGTH_BYTES, "little") + data)

    def receive(self) -> Any:
        data = bytearray()
        while len(data) < _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little"):
            chunk = self._socket.recv(65536)
            if not chunk:
                raise ConnectionError("the other side has gone")
            data += chunk
        return pickle.loads(memoryview(data)[_LENGTH_BYTES:])

    def close(self) -> None:
        # A forked child may hold a copy of the socket, so closing alone is not enough.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

"""Listens for a game, and names the process that holds its port."""

import contextlib
import errno
import os
import socket

import psutil

from paceline.errors import InputError


def listen(host: str, port: int) -> socket.socket:
    """Port 0 takes any free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise InputError(f"Cannot listen on port {port} of {host}: {error}.") from None
        raise InputError(
            f"Port {port} is in use by {_holder(port)}. Stop that, or choose another port. The "
            "Editor must be set to the same one."
        ) from None


def _holder(port: int) -> str:
    with contextlib.suppress(psutil.Error, OSError):
        for connection in psutil.net_connections("tcp"):
            is_there = connection.laddr and connection.laddr.port == port
            if is_there and connection.status == psutil.CONN_LISTEN and connection.pid:
                process = psutil.Process(connection.pid)
                if any("paceline" in word for word in process.cmdline()):
                    which = " (this one)" if process.pid == os.getpid() else ""
                    return f"Paceline's process {process.pid}{which}"
                return f"process {process.pid} ({process.name()})"
    return "a process that this user cannot see"

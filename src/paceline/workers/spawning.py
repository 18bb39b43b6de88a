"""Starts Paceline's own child processes, hands them a socket and files, and asks them to stop.

A child stops on SIGTERM. Windows cannot send that signal, so there the request goes over a second
socket, and the child raises the signal itself.
"""

import contextlib
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence

_BOOT = (
    "import json, sys; module, handles, sys.path[:], sys.argv[:] = json.loads(sys.argv[1]); "
    f"from {__name__} import run_child; run_child(module, handles)"
)


class Child(subprocess.Popen[bytes]):
    """Runs `module.main(socket, *files)` in a new interpreter, which does not receive Ctrl-C."""

    def __init__(
        self,
        module: str,
        connection: socket.socket,
        files: Sequence[int],
        environment: Mapping[str, str],
        output: int,
    ) -> None:
        # On Windows a pipe is otherwise in the system's code page, which lacks most characters.
        environment = {**environment, "PYTHONIOENCODING": "utf-8:backslashreplace"}
        if sys.platform == "win32":
            import msvcrt

            handles = [msvcrt.get_osfhandle(file) for file in files]
            for handle in handles:
                os.set_handle_inheritable(handle, True)
            # A virtual environment's python.exe only starts the real one, under another process
            # id. multiprocessing bypasses it in the same way.
            super().__init__(
                _command(sys._base_executable, module, handles),  # type: ignore[attr-defined]
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**environment, "__PYVENV_LAUNCHER__": sys.executable},
                startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
                creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
            )
            self._stop_requests, theirs = socket.socketpair()
            assert self.stdin is not None
            with contextlib.suppress(OSError), self.stdin, theirs:  # It may have died already.
                shared = (x.share(self.pid).hex() for x in (connection, theirs))
                self.stdin.write(" ".join(shared).encode())
        else:
            handles = [connection.fileno(), *files]
            super().__init__(
                _command(sys.executable, module, handles),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=environment,
                pass_fds=handles,
                start_new_session=True,
            )

    def terminate(self) -> None:
        """Ask it to stop. It gets SIGTERM on every system."""
        if sys.platform == "win32":
            self._stop_requests.close()
        else:
            super().terminate()

    def end(self) -> None:
        """Kill it, unless it has exited."""
        self.kill()
        self.terminate()  # On Windows, this closes the second socket.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(5)


def run_child(module: str, handles: list[int]) -> None:
    """The entry point of a `Child`."""
    if sys.platform == "win32":
        import msvcrt

        shared = map(bytes.fromhex, sys.stdin.read().split())
        connection, stop_requests = map(socket.fromshare, shared)
        files = [msvcrt.open_osfhandle(handle, os.O_RDWR) for handle in handles]
        for number in signal.SIGINT, signal.SIGBREAK:  # Ctrl-Break goes to the whole console.
            signal.signal(number, lambda number, frame: None)
        threading.Thread(target=_stop_on_request, args=[stop_requests], daemon=True).start()
    else:
        connection, files = socket.socket(fileno=handles[0]), handles[1:]
    for file in files:
        os.set_inheritable(file, False)
    importlib.import_module(module).main(connection, *files)


def is_orphan(parent: int) -> bool:
    """Whether this process's parent has died. On Windows `os.getppid` never changes."""
    import psutil

    return os.getppid() != parent or not psutil.pid_exists(parent)


def _command(python: str, module: str, handles: Sequence[int]) -> list[str]:
    arguments = json.dumps([module, handles, list(map(str, sys.path)), sys.argv])
    return [python, "-P", "-u", "-c", _BOOT, arguments]


def _stop_on_request(requests: socket.socket) -> None:
    """The parent closes its end to ask for a stop, and so does its death."""
    requests.set_inheritable(False)
    with contextlib.suppress(OSError):
        requests.recv(1)
    signal.raise_signal(signal.SIGTERM)
    signal.raise_signal(signal.SIGINT)  # On Windows only this one wakes a sleeping main thread.

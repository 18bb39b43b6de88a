"""The entry point of a worker process."""

import faulthandler
import functools
import itertools
import os
import re
import signal
import socket
import threading
import time
from types import FrameType
from typing import NoReturn

from paceline.workers import system
from paceline.workers.channel import Channel
from paceline.workers.env_server import EnvServer, Stop
from paceline.workers.heartbeat import Heartbeat

DEATH_MARK = re.compile("Fatal Python error|Windows fatal exception")
"""In a stack dump, what follows this text is the stack at the moment that the process died."""
STOPPED_EXIT_CODE = 143

_exit = os._exit


def main(connection: socket.socket, heartbeat_file: int, rows_file: int) -> None:
    # No timeout is needed: the reaper ends this process if the trainer dies.
    channel = Channel(connection, timeout=None)
    for number in system.signals_named("SIGINT", "SIGHUP"):  # The trainer decides what follows.
        signal.signal(number, lambda number, frame: None)
    try:
        factory, envs, dump_every = channel.receive()
        channel.send(None)
    except OSError:
        return
    heartbeat = Heartbeat(heartbeat_file, envs)
    _keep_stack_visible(heartbeat, heartbeat_file, dump_every)
    source = functools.cache(factory.open)
    server = EnvServer(source, rows_file, heartbeat, envs, factory.instance_size)
    was_stopped = threading.Event()

    def stop(number: int, frame: FrameType | None) -> None:
        if not was_stopped.is_set():
            was_stopped.set()
            if not server.is_closing:
                raise Stop

    signal.signal(signal.SIGTERM, stop)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_forget_worker_role)
    has_closed = server.serve(channel)
    code = STOPPED_EXIT_CODE if was_stopped.is_set() else int(not has_closed)
    was_stopped.set()
    # Exit handlers may run, but a thread that an env left running must not keep the process alive.
    last_resort = threading.Timer(1, _exit, [code])
    last_resort.daemon = True
    last_resort.start()
    raise SystemExit(code)


def _forget_worker_role() -> None:
    """For a process that an env forks, which must answer to `terminate()` as usual."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    faulthandler.disable()
    os._exit = _exit


def _keep_stack_visible(heartbeat: Heartbeat, file: int, every: float) -> None:
    """Keep a fresh dump of the stacks in `heartbeat`, with no signal that could disturb the env."""

    def refresh() -> None:
        for count in itertools.count():
            # Fires only if this thread cannot run again, because C code is holding the GIL.
            faulthandler.dump_traceback_later(2 * every, file=file)
            if heartbeat.seconds_in_call() > every / 2 or count % 10 == 0:
                heartbeat.dump_stacks()
            time.sleep(every)

    def exit_with_stack(status: int) -> NoReturn:
        os.write(file, b"Fatal Python error: os._exit\n")
        faulthandler.dump_traceback(file)
        _exit(status)

    threading.Thread(target=refresh, name="paceline-stacks", daemon=True).start()
    faulthandler.enable(file)
    os._exit = exit_with_stack

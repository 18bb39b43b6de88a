"""Everything about processes that differs between Linux, macOS and Windows."""

import contextlib
import json
import math
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

STOP_SIGNAL: int = getattr(signal, "SIGBREAK", signal.SIGTERM)

_BOOT = (
    "import importlib, json, sys; module, handles, sys.path[:], sys.argv[:] = "
    "json.loads(sys.argv[1]); importlib.import_module(module).main(*handles)"
)


def usable_cores() -> int:
    """The cores that this process may use, given its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for group in _control_groups("cpu"):
        version_1 = _read(group / "cpu.cfs_quota_us") + _read(group / "cpu.cfs_period_us")
        quota = _read(group / "cpu.max") or version_1
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores or 1, math.ceil(int(quota[0]) / int(quota[1])))
    return max(1, cores or 1)


def default_workers(envs: int) -> int:
    """One core is left for the learner."""
    return min(envs, max(1, usable_cores() - 1))


def usable_memory() -> int:
    """The bytes of memory that this process may use, given its container's limit."""
    import psutil

    limits = [int(psutil.virtual_memory().total)]
    for group in _control_groups("memory"):
        words = _read(group / "memory.max") + _read(group / "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


def shared_file() -> int:
    """A descriptor for memory that has no name, so that it cannot outlive its processes."""
    if hasattr(os, "memfd_create"):  # Not subject to the size of /dev/shm.
        return os.memfd_create("paceline")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def spawn(
    module: str, socket: int, files: Sequence[int], environment: Mapping[str, str], output: int
) -> "subprocess.Popen[bytes]":
    """Run `module.main(socket, *files)` in a new interpreter, which does not receive Ctrl-C."""
    options: dict[str, Any]
    if sys.platform == "win32":
        import msvcrt

        handles = [socket, *map(msvcrt.get_osfhandle, files)]
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        options = {
            "startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
            "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP,
        }
    else:
        handles = [socket, *files]
        options = {"pass_fds": handles, "start_new_session": True}
    arguments = json.dumps([module, handles, list(map(str, sys.path)), sys.argv])
    return subprocess.Popen(
        [sys.executable, "-P", "-u", "-c", _BOOT, arguments],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        env=environment,
        **options,
    )


def inherited_file(handle: int) -> int:
    """In a process from `spawn`: the descriptor for one of its `files`."""
    if sys.platform == "win32":
        import msvcrt

        handle = msvcrt.open_osfhandle(handle, os.O_RDWR)
    os.set_inheritable(handle, False)
    return handle


def signals_named(*names: str) -> list[signal.Signals]:
    """Those of the named signals that this system has."""
    return [number for number in signal.Signals if number.name in names]


def interrupt(pid: int) -> None:
    """Ask a process from `spawn` to stop. It receives STOP_SIGNAL."""
    with contextlib.suppress(OSError):
        os.kill(pid, getattr(signal, "CTRL_BREAK_EVENT", signal.SIGTERM))


def kill_group(pid: int) -> None:
    """Kill the process group that `pid` leads or led, where the system has such groups."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)


def select(selector: selectors.BaseSelector, seconds: float) -> list[Any]:
    if sys.platform == "win32" and not selector.get_map():  # Windows refuses to wait on nothing.
        time.sleep(seconds)
        return []
    return selector.select(seconds)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
    hint = " (the system may have run out of memory)" if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"


def _control_groups(controller: str) -> list[Path]:
    """This process's Linux control groups and their ancestors, under either version."""
    root, groups = Path("/sys/fs/cgroup"), []
    for line in _read(Path("/proc/self/cgroup")):
        _, controllers, place = [*line.split(":", 2), "", ""][:3]
        if not controllers or controller in controllers.split(","):
            group = root / controllers / place.lstrip("/")
            groups += [g for g in (group, *group.parents) if g.is_relative_to(root)]
    return groups


def _read(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []

"""The machine's cores, memory and limits, and other calls that differ between systems."""

import contextlib
import math
import os
import selectors
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

_MOST_OPEN_FILES = 10_240  # macOS refuses more, even where its hard limit is infinite.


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


def allow_open_files(count: int) -> None:
    """Raise this process's limit to `count`, if the system lets it. On macOS it starts at 256."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = min(count, _MOST_OPEN_FILES if hard == resource.RLIM_INFINITY else hard)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def signals_named(*names: str) -> list[signal.Signals]:
    """Those of the named signals that this system has."""
    return [number for number in signal.Signals if number.name in names]


def terminate(pid: int) -> None:
    """Send SIGTERM, where the system can. On Windows it would kill at once."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGTERM)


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

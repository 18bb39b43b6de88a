"""What the dashboard shows of one run: its envs and threads, faults, log and videos."""

import contextlib
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from paceline.runs.folder import HAND_WRITTEN, RunFolder
from paceline.runs.status import headline
from paceline.tools.reports.runs import RunData
from paceline.workers import stacks

_STUCK_SECONDS = {"constructor": 30.0, "reset": 2.0, "step": 2.0, "close": 2.0}
_LOG_BYTES, _VIDEOS, _PICTURES = 2**14, 4, 8


class Process(NamedTuple):
    """A worker or a thread, at the run's last heartbeat."""

    name: str
    envs: str
    doing: str
    seconds: float | None
    is_stuck: bool
    """It has been in one call to an env for a while."""
    stack: str

    @classmethod
    def of(cls, entry: Mapping[str, Any]) -> "Process":
        envs, doing, seconds = entry.get("envs") or [], str(entry["doing"]), entry.get("seconds")
        limit = _STUCK_SECONDS.get(doing.partition(" of env ")[0], math.inf)
        is_stuck = bool(envs) and (seconds or 0) >= limit
        # Not `stacks.render`, which would read the source files that the stack names.
        frames = stacks.from_users_code([stacks.StackFrame(*x) for x in entry.get("stack") or ()])
        stack = "\n".join(f"{x.file}:{x.line}, in {x.function}" for x in frames)
        span = f"{envs[0]} to {envs[-1]}" if len(envs) > 1 else "".join(map(str, envs))
        return cls(str(entry["name"]), span, doing, seconds, is_stuck, stack)


class Details(NamedTuple):
    run: RunData
    headline: str
    workers: list[Process]
    threads: list[Process]
    can_stop: bool
    log: str
    media: list[Path]

    @classmethod
    def of(cls, run: RunData, files: Sequence[Path]) -> "Details":
        processes, can_stop = _processes(run), not run.config.get(HAND_WRITTEN)
        workers = sorted((x for x in processes if x.envs), key=lambda x: not x.is_stuck)
        threads = [x for x in processes if not x.envs]
        videos = [x for x in reversed(files) if x.suffix != ".png"][:_VIDEOS]
        pictures = [x for x in files if x.suffix == ".png"][:_PICTURES]
        log = _end_of(run.folder.log)
        return cls(run, headline(run.state), workers, threads, can_stop, log, videos + pictures)


def has_stuck_env(run: RunData) -> bool:
    return run.state["alive"] and any(process.is_stuck for process in _processes(run))


def media(folder: RunFolder) -> Iterator[Path]:
    """Oldest video first. No other kind of file is ever served."""
    videos = (x for x in sorted(folder.videos.glob("*")) if x.suffix in (".gif", ".mp4", ".webm"))
    return (x for x in (*videos, *sorted(folder.pictures.glob("*.png"))) if x.is_file())


def _processes(run: RunData) -> list[Process]:
    with contextlib.suppress(LookupError, TypeError, AttributeError):  # status.json was altered.
        return [Process.of(entry) for entry in run.state["processes"]]
    return []


def _end_of(log: Path) -> str:
    if not log.is_file():
        return ""
    with log.open("rb") as file:
        if file.seek(max(0, file.seek(0, io.SEEK_END) - _LOG_BYTES)):
            file.readline(_LOG_BYTES // 2)
        return file.read(_LOG_BYTES).decode(errors="replace")

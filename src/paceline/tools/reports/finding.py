"""Finds the runs and sweeps in some folders, and keeps what it has read of them up to date."""

import math
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from paceline.errors import InputError
from paceline.runs.folder import RunFolder, StrPath
from paceline.tools.reports.runs import RunData
from paceline.tools.sweeps.folder import SweepFolder
from paceline.tools.sweeps.table import Results

MAX_RUNS = 2000

_MAX_DEPTH = 4
_FIRST_BLOCKS, _LATER_BLOCKS = 2, 64
_UNREADABLE = InputError, OSError, LookupError, TypeError


@dataclass(frozen=True)
class ReportInput:
    runs: list[RunData]
    sweeps: list[Results]
    problems: list[str]
    """What could not be read."""


def find(paths: Sequence[StrPath]) -> ReportInput:
    """Read everything. Each path is a run, a sweep, or a folder with some of those in it."""
    finder = RunFinder(paths)
    for path in finder.paths:
        if not any(finder.folders_in(path, ReportInput([], [], []))):
            raise InputError(f"{path} holds no run. Give the --out of a run or of a sweep.")
    finder.read_more(found := finder.look(), found.runs)
    if not found.runs:
        raise InputError(found.problems[-1])
    return found


class RunFinder:
    def __init__(self, paths: Sequence[StrPath], is_confined: bool = False) -> None:
        """If it `is_confined`, it follows no link that leads out of `paths`."""
        self.paths = [Path(path).expanduser() for path in paths]
        for path in (path for path in self.paths if not path.exists()):
            raise InputError(f"{path} does not exist. Give the --out of a run or of a sweep.")
        self._roots = [path.resolve() for path in self.paths] if is_confined else None
        self._runs: dict[Path, RunData] = {}
        self._sweeps: dict[Path, tuple[int, Results]] = {}

    def look(self) -> ReportInput:
        """The runs that are there now, with their states and the ends of their logs."""
        found = ReportInput([], [], [])
        folders = {x.root.resolve(): x for path in self.paths for x in self.folders_in(path, found)}
        if len(folders) > MAX_RUNS:
            raise InputError(f"That is {len(folders):,} runs. Give at most {MAX_RUNS:,} at once.")
        self._runs = {key: self._runs.get(key) or RunData(x) for key, x in folders.items()}
        found.runs.extend(self._runs.values())
        for run in self._runs.values():
            _attempt(found, run, _read_the_latest)
        return found

    def read_more(
        self, found: ReportInput, wanted: Sequence[RunData], seconds: float = math.inf
    ) -> None:
        """Read the `wanted` runs' configs. Then, for `seconds`, their logs and other configs."""
        deadline, wanted = time.monotonic() + seconds, list(wanted)

        def read_logs(run: RunData) -> None:
            while time.monotonic() < deadline and run.read_logs(_LATER_BLOCKS):
                pass
            found.problems.extend(filter(None, (run.metrics.problem, run.events.problem)))

        for read in RunData.read_config, read_logs:
            for run in wanted:
                _attempt(found, run, read)
        for run in list(found.runs):
            if time.monotonic() < deadline:
                _attempt(found, run, RunData.read_config)

    def may_read(self, path: Path) -> bool:
        return self._roots is None or any(map(path.resolve().is_relative_to, self._roots))

    def folders_in(self, path: Path, found: ReportInput, depth: int = 0) -> Iterator[RunFolder]:
        if not (path.is_dir() and os.access(path, os.R_OK | os.X_OK)):
            return
        # Other programs write a config.yaml too, so in subfolders a run.json is required.
        folder = RunFolder(path)
        if folder.config.is_file() and (not depth or folder.identity.exists()):
            yield from [folder] if self._stays_inside(path, found) else []
        elif folder.sweep_index.is_file() and (results := self._sweep_in(path, found)):
            found.sweeps.append(results)
            for run in (run for trial in results.trials for run in trial.runs):
                yield from self.folders_in(run.out, found, _MAX_DEPTH)
        elif depth < _MAX_DEPTH and self.may_read(path):
            for inner in sorted(path.glob("[!.]*"), key=_natural_order):
                yield from self.folders_in(inner, found, depth + 1)

    def _stays_inside(self, folder: Path, found: ReportInput) -> bool:
        if self._roots is None:
            return True
        links = (entry for entry in folder.glob("*") if entry.is_symlink())
        for path in (path for path in (folder, *links) if not self.may_read(path)):
            found.problems.append(f"{path} leads out of the given folders, so its run is left out.")
            return False
        return True

    def _sweep_in(self, path: Path, found: ReportInput) -> Results | None:
        sweep = SweepFolder(path)
        try:
            changed_at = sweep.index.stat().st_mtime_ns
            if path not in self._sweeps or self._sweeps[path][0] != changed_at:
                if not self._stays_inside(path, found):
                    return None
                sweep.load()
                if not all(self._stays_inside(run, found) for run in sweep.run_folders()):
                    return None
                self._sweeps[path] = changed_at, sweep.results()
        except _UNREADABLE:
            found.problems.append(f"{sweep.index} cannot be read, so its runs are not ranked.")
            return None
        return self._sweeps[path][1]


def _read_the_latest(run: RunData) -> None:
    run.read_state()
    run.read_logs(_FIRST_BLOCKS)


def _attempt(found: ReportInput, run: RunData, read: Callable[[RunData], None]) -> None:
    """A run that cannot be read is named, and left out."""
    try:
        if run in found.runs:
            read(run)
    except _UNREADABLE as error:
        found.runs.remove(run)
        found.problems.append(f"{run.path} is left out. {error}")


def _natural_order(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)

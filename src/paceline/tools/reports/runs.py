"""Finding run folders, and reading what a report needs of each. A run may still be going."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.display.chart import Mark, is_number
from paceline.errors import InputError
from paceline.runs.folder import RunFolder, StrPath
from paceline.runs.lines import read_lines
from paceline.runs.status import status
from paceline.tools.sweeps.folder import SweepFolder
from paceline.tools.sweeps.table import Results

MAX_RUNS = 2000

_MAX_DEPTH = 4
_MARK_KINDS = {"fault": "fault", "failed": "fault", "set": "edit", "resume": "resume"}


@dataclass(frozen=True)
class RunData:
    path: Path
    config: dict[str, Any]
    status: str
    reason: str
    records: list[dict[str, Any]]
    """The lines of metrics.jsonl, with their numbers only."""
    marks: list[Mark]

    @classmethod
    def read(cls, folder: RunFolder, problems: list[str]) -> "RunData":
        config, lines = folder.read_config(), _valid_lines(folder.metrics, problems)
        records = [{key: x for key, x in line.items() if is_number(x)} for line in lines]
        state, marks = status(folder.root), list(_marks(_valid_lines(folder.events, problems)))
        return cls(folder.path, config, state["status"], str(state["reason"] or ""), records, marks)

    @property
    def seed(self) -> Any:
        return self.config.get("seed")

    def last(self, key: str) -> float | None:
        return next((record[key] for record in reversed(self.records) if key in record), None)

    def total(self, key: str) -> float:
        return float(sum(record.get(key, 0) for record in self.records))

    def ratio(self, key: str, per: str) -> float | None:
        """Of two counts, at the latest report that has both."""
        both = (x for x in reversed(self.records) if key in x and x.get(per))
        return next((record[key] / record[per] for record in both), None)


@dataclass(frozen=True)
class ReportInput:
    runs: list[RunData]
    sweeps: list[Results]
    problems: list[str]
    """What could not be read."""


def find(paths: Sequence[StrPath]) -> ReportInput:
    """Each path is a run, a sweep, or a folder with some of those in it."""
    found, folders = ReportInput([], [], []), dict[Path, RunFolder]()
    for path in (Path(path).expanduser() for path in paths):
        if not (inside := list(_folders_in(path, found))):
            problem = "holds no run" if path.exists() else "does not exist"
            raise InputError(f"{path} {problem}. Give the --out of a run or of a sweep.")
        folders |= {folder.root.resolve(): folder for folder in inside}
    if len(folders) > MAX_RUNS:
        raise InputError(f"That is {len(folders):,} runs. Give at most {MAX_RUNS:,} at once.")
    for folder in folders.values():
        try:
            found.runs.append(RunData.read(folder, found.problems))
        except (InputError, OSError) as error:
            found.problems.append(f"{folder.path} is left out. {error}")
    if not found.runs:
        raise InputError(found.problems[-1])
    return found


def _folders_in(path: Path, found: ReportInput, depth: int = 0) -> Iterator[RunFolder]:
    # Other programs write a config.yaml too, so in subfolders the run's identity file is required.
    folder = RunFolder(path)
    if folder.config.is_file() and (not depth or folder.identity.exists()):
        yield folder
    elif results := _sweep_in(path, found):
        found.sweeps.append(results)
        runs = (RunFolder(run.out) for trial in results.trials for run in trial.runs)
        yield from (run for run in runs if run.config.is_file())
    elif depth < _MAX_DEPTH and path.is_dir() and os.access(path, os.R_OK | os.X_OK):
        for inner in sorted(path.iterdir(), key=_natural_order):
            if not inner.name.startswith(".") and inner.is_dir():
                yield from _folders_in(inner, found, depth + 1)


def _sweep_in(path: Path, found: ReportInput) -> Results | None:
    if not (sweep := SweepFolder(path)).index.is_file():
        return None
    try:
        sweep.load()
        return sweep.results()
    except (InputError, LookupError, TypeError):
        found.problems.append(f"{sweep.index} cannot be read, so its runs are not ranked.")
        return None


def _natural_order(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)


def _valid_lines(path: Path, problems: list[str]) -> list[dict[str, Any]]:
    damaged: list[int] = []
    records = read_lines(path, on_damage=damaged.append)
    if damaged:
        others = f", with {len(damaged) - 1:,} more" if len(damaged) > 1 else ""
        problems.append(f"{path}:{damaged[0]} is no JSON record, and is left out{others}.")
    return records


def _marks(events: list[dict[str, Any]]) -> Iterator[Mark]:
    for event in events:
        if (kind := _MARK_KINDS.get(str(event.get("event")))) and is_number(event.get("steps")):
            yield Mark(event["steps"], kind, str(event.get("message")))

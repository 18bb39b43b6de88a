"""`report`: checks its arguments, and writes the HTML page and the CSV file."""

import codecs
import contextlib
import csv as csv_format
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from paceline.core.files import replacing
from paceline.display import console
from paceline.display.chart import is_number
from paceline.errors import InputError, refusing_os_errors
from paceline.runs.folder import StrPath
from paceline.runs.lines import each_record
from paceline.tools.reports import page
from paceline.tools.reports.finding import find
from paceline.tools.reports.groups import Group, by_seed
from paceline.tools.sweeps.folder import SweepFolder
from paceline.tools.sweeps.table import csv_cell

_LEADING = "run", "group", "seed"


def report(*runs: Any, out: StrPath | None = None, csv: StrPath | None = None) -> Path:
    """Write one HTML file that works offline. Returns its path, or the CSV's if there is no other.

    Args:
        runs: Run folders, sweeps' folders, folders of those, or what `train` or `sweep` returned.
        out: The .html file. Without it or `csv`, that is report.html.
        csv: A .csv file for the numbers, with a row for each report of each run.
    """
    if out is None and csv is None:
        out = "report.html"
    page_path = None if out is None else _target(out, "--out", ".html", ".htm")
    table_path = None if csv is None else _target(csv, "--csv", ".csv")
    given: list[Any] = []
    for run in runs:
        given += run if isinstance(run, Iterable) and not isinstance(run, str | bytes) else [run]
    if not given:
        raise InputError("Name at least one run or sweep to report on.")
    found = find([_folder(run) for run in given])
    for problem in found.problems:
        console.warn(f"Warning: {problem}")
    groups = by_seed(found.runs)
    if table_path is not None:
        with _writing(table_path) as file:
            csv_format.writer(file).writerows(_rows(groups))
    if page_path is not None:
        with _writing(page_path) as file:
            file.write(page.page(found, groups))
    console.flush()
    return next(path for path in (page_path, table_path) if path is not None)


def _folder(run: Any) -> StrPath:
    if not isinstance(folder := getattr(run, "out", run), str | os.PathLike):
        problem = "was trained without a folder" if folder is None else "is no folder"
        raise InputError(f"This {type(run).__name__} {problem}. Train with out=, and report that.")
    return folder


def _target(file: StrPath, flag: str, *suffixes: str) -> Path:
    """Requires the suffix, so that a typing mistake cannot overwrite one of a run's own files."""
    if (path := Path(file).expanduser()).suffix.lower() not in suffixes or path.is_dir():
        hint = " For the numbers, use --csv." if path.suffix.lower() == ".csv" else ""
        raise InputError(f"{flag} is {path}. Give the name of a {suffixes[0]} file.{hint}")
    if (sweep := SweepFolder(path.parent)).index.exists() and path.name == sweep.table.name:
        raise InputError(f"{path} is the sweep's own table. Choose another name.")
    return path


def _rows(groups: Sequence[Group]) -> Iterator[list[Any]]:
    """The files are read twice, since the first row must name every metric."""
    runs = [(group, run) for group in groups for run in group.runs]
    records = (record for _, run in runs for record in each_record(run.folder.metrics))
    keys = dict.fromkeys(key for record in records for key, x in record.items() if is_number(x))
    yield [csv_cell(x) for x in (*_LEADING, *(f"metric/{k}" if k in _LEADING else k for k in keys))]
    for group, run in runs:
        head = [csv_cell(value) for value in (str(run.path), group.name, run.seed)]
        for record in each_record(run.folder.metrics):
            yield [*head, *(x if is_number(x) else None for x in map(record.get, keys))]


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[codecs.StreamWriter]:
    with refusing_os_errors(f"write {path}", "Choose another place."):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, durable=False) as file:
            yield codecs.getwriter("utf-8")(file, "replace")

"""`report`: checks its arguments, and writes the HTML page and the CSV file."""

import csv as csv_format
import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from paceline.core.files import write_atomically
from paceline.display import console
from paceline.errors import InputError, refusing_os_errors
from paceline.runs.folder import StrPath
from paceline.tools.reports import page
from paceline.tools.reports.groups import Group, by_seed
from paceline.tools.reports.runs import find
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
        _write(table_path, _table(groups))
    if page_path is not None:
        _write(page_path, page.page(found, groups))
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


def _table(groups: Sequence[Group]) -> str:
    text, keys = io.StringIO(), page.metric_names(groups)
    writer = csv_format.writer(text)
    titles = (f"metric/{key}" if key in _LEADING else key for key in keys)
    writer.writerow(map(csv_cell, [*_LEADING, *titles]))
    for group in groups:
        for run in group.runs:
            head = [csv_cell(value) for value in (str(run.path), group.name, run.seed)]
            writer.writerows([*head, *map(record.get, keys)] for record in run.records)
    return text.getvalue()


def _write(path: Path, text: str) -> None:
    with refusing_os_errors(f"write {path}", "Choose another place."):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text.encode(errors="replace"), durable=False)

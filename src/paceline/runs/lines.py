"""Appending to log files, and reading .jsonl files, where a kill may have cut a line short."""

import contextlib
import io
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from paceline.runs.folder import to_json

Locate = Callable[[], Path]
"""Gives a file's path, which changes if its run folder is renamed."""


def append_record(locate: Locate, record: Mapping[str, Any]) -> None:
    """To a .jsonl file, on a line of its own even if a kill has cut the last one short."""
    with _opened(locate) as file:
        file.seek(max(0, file.seek(0, io.SEEK_END) - 1))
        is_cut = file.read(1) not in (b"", b"\n")
        _write(file, (b"\n" if is_cut else b"") + to_json(record).encode())


def append(locate: Locate, data: bytes) -> None:
    with _opened(locate) as file:
        _write(file, data)


def _opened(locate: Locate) -> io.FileIO:
    try:
        return locate().open("r+b", buffering=0)
    except FileNotFoundError:  # It is new, or else its folder was renamed at this very moment.
        return locate().open("a+b", buffering=0)


def _write(file: io.FileIO, data: bytes) -> None:
    """All of `data` or none, so that a full disk leaves no half record."""
    size = file.seek(0, io.SEEK_END)
    try:
        while data:
            data = data[file.write(data) :]
    except OSError:
        file.truncate(size)
        raise


def read_lines(path: Path, last_bytes: int | None = None) -> list[dict[str, Any]]:
    """The whole records of a .jsonl file, or of its end."""
    return list(each_record(path, last_bytes))


def each_record(path: Path, last_bytes: int | None = None) -> Iterator[dict[str, Any]]:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(0 if last_bytes is None else max(0, path.stat().st_size - last_bytes))
        yield from (record for line in file if (record := parse_record(line)) is not None)


def parse_record(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None

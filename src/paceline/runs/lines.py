"""Appending to log files, and reading .jsonl files, where a kill may have cut a line short."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from paceline.runs.folder import to_json


def append_record(path: Path, record: Mapping[str, Any]) -> None:
    """To a .jsonl file, on a line of its own even if a kill has cut the last one short."""
    with path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        is_cut = file.read(1) not in (b"", b"\n")
    append(path, (b"\n" if is_cut else b"") + to_json(record).encode())


def append(path: Path, data: bytes) -> None:
    """All of `data` or none, so that a full disk leaves no half record."""
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            while data:
                data = data[file.write(data) :]
        except OSError:
            file.truncate(size)
            raise


def read_lines(
    path: Path, last_bytes: int | None = None, on_damage: Callable[[int], None] | None = None
) -> list[dict[str, Any]]:
    """The whole records of a .jsonl file, or of its end. `on_damage` gets other lines' numbers."""
    records = []
    try:
        with path.open("rb") as file:
            file.seek(0 if last_bytes is None else max(0, path.stat().st_size - last_bytes))
            lines = file.readlines()
    except FileNotFoundError:
        return []
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if isinstance(record, dict):
            records.append(record)
        elif on_damage and line.strip() and line.endswith(b"\n"):  # The last may be on its way.
            on_damage(number)
    return records

"""Reads a run's .jsonl files a piece at a time, and sums them up in bounded memory.

A file is read in blocks: the last one first, and then the rest in a shuffled order. So the first
few blocks of a long file already give its latest values, and the outline of each curve.
"""

import collections
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from paceline.core.rows import Array
from paceline.display.chart import Mark, is_number
from paceline.runs.lines import parse_record

MAX_POINTS, MAX_METRICS, MAX_MARKS = 400, 1000, 500

_BLOCK_BYTES, _LONGEST_LINE, _CHECKED_BYTES = 2**14, 2**20, 128
_MARK_KINDS = {
    **dict.fromkeys(("fault", "stall", "failed"), "fault"),
    "set": "edit",
    "save": "save",
    "interrupted": "stop",
    "resume": "resume",
}

Line = tuple[int, dict[str, Any]]
"""Its place in the file, in bytes, and its record."""


class LogReader(ABC):
    """The file may be growing. If it is rewritten, as by a resume, reading starts again."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.changes = 0
        """It grows whenever what has been read does."""
        self._start_again()

    def _start_again(self) -> None:
        self._size, self._last_bytes = 0, b""
        self._unread: list[tuple[int, int]] = []  # Spans of bytes. The next to read is last.
        self._unfinished: list[tuple[int, int]] = []  # The start of a line that is being written.
        self._damaged = self._first_damaged = 0
        self._damaged_line: int | None = None

    @property
    def share_read(self) -> float:
        return max(0.0, 1 - len(self._unread) * _BLOCK_BYTES / (self._size + _BLOCK_BYTES))

    @property
    def problem(self) -> str:
        if not self._damaged:
            return ""
        if self._damaged_line is None:
            with self.path.open("rb") as file:
                sizes = (
                    min(_LONGEST_LINE, x) for x in range(self._first_damaged, 0, -_LONGEST_LINE)
                )
                self._damaged_line = 1 + sum(file.read(size).count(b"\n") for size in sizes)
        others = f", with {self._damaged - 1:,} more" if self._damaged > 1 else ""
        return f"{self.path}:{self._damaged_line} is no JSON record, and is left out{others}."

    def read(self, blocks: int) -> bool:
        """Read up to this many blocks. Returns whether more are left."""
        if not self.path.is_file():
            self._start_again()
            return False
        with self.path.open("rb") as file:
            self._find_new_blocks(file)
            spans, self._unread = self._unread[-blocks:], self._unread[:-blocks]
            spans, self._unfinished = sorted(spans + self._unfinished), []
            if lines := [line for span in spans for line in self._lines(file, *span)]:
                self._add(lines)
                self.changes += 1
        return bool(self._unread)

    @abstractmethod
    def _add(self, lines: list[Line]) -> None:
        """They are in order, but a later call may bring earlier ones."""

    def _find_new_blocks(self, file: IO[bytes]) -> None:
        if _bytes_before(file, self._size) != self._last_bytes:
            self._start_again()
        if (size := file.seek(0, 2)) > self._size:
            ends = np.arange(size, self._size, -_BLOCK_BYTES)
            np.random.default_rng(0).shuffle(ends[1:])
            self._unread += [(max(self._size, x - _BLOCK_BYTES), x) for x in ends[::-1].tolist()]
            self._size, self._last_bytes = size, _bytes_before(file, size)

    def _lines(self, file: IO[bytes], start: int, stop: int) -> Iterator[Line]:
        """Those that begin in this span."""
        file.seek(max(0, start - 1))
        if start and not file.readline(stop - start).endswith(b"\n"):
            return
        while (place := file.tell()) < stop and (line := file.readline(_LONGEST_LINE)):
            if (record := parse_record(line)) is not None:
                yield place, record
            elif not line.endswith(b"\n") and len(line) < _LONGEST_LINE:
                self._unfinished.append((place, place + 1))
            elif line.strip():
                if not self._damaged or place < self._first_damaged:
                    self._first_damaged, self._damaged_line = place, None
                self._damaged += 1


class Curve:
    """One metric against steps. A long one is kept as its means over equal ranges of steps."""

    def __init__(self) -> None:
        self._bins = np.zeros((0, 3))  # Each has its count, its sum of steps, and of values.
        self._width = 0.0  # Always a power of two, so that wider bins are made of whole ones.
        self._last_place, self.last_steps, self.last = -1, 0.0, 0.0

    @property
    def points(self) -> Array:
        """[N, 2]: steps and values, in order."""
        points: Array = self._bins[:, 1:] / self._bins[:, :1]
        return points[np.argsort(points[:, 0], kind="stable")]

    @property
    def total(self) -> float:
        return float(self._bins[:, 2].sum())

    def add(self, points: Array) -> None:
        """[N, 3]: places in the file, in order, with steps and values."""
        if points[-1, 0] > self._last_place:
            self._last_place, self.last_steps, self.last = points[-1].tolist()
        self._bins = bins = np.concatenate([self._bins, points])
        bins[-len(points) :, 0] = 1
        if self._width or len(bins) > MAX_POINTS:
            steps = bins[:, 1] / bins[:, 0]
            least = max(1.0, float(np.ptp(steps)) / (MAX_POINTS - 1))
            self._width = max(self._width, 2.0 ** math.ceil(math.log2(least)))
            index = np.unique(steps // self._width, return_inverse=True)[1]
            self._bins = np.stack([np.bincount(index, column) for column in bins.T], axis=1)


class MetricsLog(LogReader):
    curves: dict[str, Curve]

    def _start_again(self) -> None:
        super()._start_again()
        self.curves = {}

    def _add(self, lines: list[Line]) -> None:
        tables = collections.defaultdict[tuple[str, ...], list[list[float]]](list)  # By their keys.
        for place, record in lines:
            if is_number(steps := record.get("steps")):
                values = [x if is_number(x) else math.nan for x in record.values()]
                tables[tuple(record)].append([place, steps, *values])
        for keys, rows in tables.items():
            table = np.array(rows, np.float64)
            for column, key in enumerate(keys, 2):
                points = table[:, [0, 1, column]][~np.isnan(table[:, column])]
                if len(points) and (key in self.curves or len(self.curves) < MAX_METRICS):
                    self.curves.setdefault(key, Curve()).add(points)


class EventLog(LogReader):
    """The latest `MAX_MARKS` of each kind of event that a chart marks."""

    counts: collections.Counter[str]
    """By kind, of them all."""

    @property
    def marks(self) -> list[Mark]:
        return [mark for _, mark in sorted(x for own in self._marks.values() for x in own)]

    def _start_again(self) -> None:
        super()._start_again()
        self.counts, self._marks = collections.Counter(), dict[str, list[tuple[int, Mark]]]()

    def _add(self, lines: list[Line]) -> None:
        for place, event in lines:
            if (kind := _MARK_KINDS.get(str(event.get("event")))) and is_number(event.get("steps")):
                self.counts[kind] += 1
                mark = Mark(event["steps"], kind, str(event.get("message"))[:2000])
                self._marks.setdefault(kind, []).append((place, mark))
        self._marks = {kind: sorted(own)[-MAX_MARKS:] for kind, own in self._marks.items()}


def _bytes_before(file: IO[bytes], place: int) -> bytes:
    return file.read(place - file.seek(max(0, place - _CHECKED_BYTES)))

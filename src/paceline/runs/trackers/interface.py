"""What a tracker's process is given, and what each kind of tracker does with it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple


class TrackedRun(NamedTuple):
    id: str
    """The same after every resume, so that the tracker's run goes on too."""
    name: str
    settings: dict[str, Any]
    """As in config.yaml."""


class Row(NamedTuple):
    step: int
    time: float
    values: dict[str, float]


class Tracker(ABC):
    @abstractmethod
    def __init__(self, run: TrackedRun) -> None:
        """Begin the tracker's run, or continue it."""

    @abstractmethod
    def log(self, rows: Sequence[Row]) -> None:
        """An evaluation's row may come after those of later steps."""

    @abstractmethod
    def upload(self, file: Path) -> None: ...

    @abstractmethod
    def end(self, summary: Mapping[str, Any]) -> None:
        """`summary` is that of summary.json."""

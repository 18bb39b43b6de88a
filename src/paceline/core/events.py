"""Things that happen during a run, which the user may want to know about."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Event:
    kind: str
    message: str
    level: Literal["record", "info", "warning"] = "warning"
    """A "record" goes into the run folder only. The others are shown as well."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """Values for programs to read, fit for JSON."""
    stack: str = ""
    once: bool = False
    """Only the first such event of its kind is logged."""
    steps: int = 0
    """The run's step count, which the logger fills in."""


Notify = Callable[[Event], None]

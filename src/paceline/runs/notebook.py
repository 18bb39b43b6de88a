"""What a run shows in a notebook: a line of progress, and its curve."""

import importlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from paceline.runs.folder import RunFolder
from paceline.runs.lines import read_lines
from paceline.runs.sinks import Sink
from paceline.supervision.threads import WatchedThread

_CURVES = {"return_mean": "training return", "eval/return_mean": "evaluation return"}

Records = Sequence[Mapping[str, Any]]


def is_open() -> bool:
    """Whether this process is a notebook's kernel. IPython in a terminal has none."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


class Curve(Sink):
    """Keeps the metrics that a notebook draws, with those of earlier starts."""

    name = "the notebook's curve"

    def __init__(self, folder: RunFolder | None) -> None:
        self._folder, self.records = folder, list[dict[str, Any]]()

    def begin(self, step: int) -> None:
        for record in read_lines(self._folder.metrics) if self._folder else ():
            self.metrics(record.get("steps", 0), record)

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        returns = {key: values[key] for key in _CURVES if key in values}
        self.records.append({"steps": step, **returns})


def card(text: str, records: Records, share: float | None = None) -> str:
    """HTML. `share` is how much of the run is done, for a bar."""
    from paceline.display import chart

    points = {name: chart.points_of(records, key) for key, name in _CURVES.items()}
    lines = enumerate((name, chart.line_of([own])) for name, own in points.items())
    series = [chart.Series(name, line, rank) for rank, (name, line) in lines if line]
    values = {"text": text, "share": share, "legend": [(own.name, own.rank) for own in series]}
    drawn = chart.draw("Return", series, size=(560, 220)) if series else ""
    return str(chart.render("display", "card.html", chart=drawn, **values))


class Display:
    """One output that is redrawn in place, on a thread, so that a slow browser costs nothing."""

    def __init__(self) -> None:
        self._thread = WatchedThread("display", lambda error: None)
        self._handle: Any = None

    def show(self, text: str, records: Records, share: float | None, is_last: bool) -> None:
        if is_last or not self._thread.backlog:
            self._thread.submit("drawing", lambda: self._draw(text, card(text, records, share)))

    def close(self) -> None:
        self._thread.close(seconds=2)

    def _draw(self, text: str, html: str) -> None:
        forms = {"text/plain": text, "text/html": html}
        if self._handle is None:
            display = importlib.import_module("IPython.display").display
            self._handle = display(forms, raw=True, display_id=True)
        else:
            self._handle.update(forms, raw=True)

"""Line charts as inline SVG, for reports and notebooks. Templates escape what they are given."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

import jinja2
import numpy as np
from markupsafe import Markup

from paceline.core.rows import Array
from paceline.display import units

COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8460c4", "#8c6d31"
GREY = "#a8adb3"

_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 18, 8, 38
_LOG_SPAN = 1000  # Above this max/min ratio, use a log axis, so a diverged run flattens no other.
_NUMBERS = int, float
_LARGEST = 1e250  # So that the difference of any two values is finite.


class Line(NamedTuple):
    """The mean of some runs, and their range. Every array is [points]."""

    x: Array
    mean: Array
    low: Array
    high: Array


class Series(NamedTuple):
    name: str
    line: Line
    rank: int = 0
    """The index of its colour. Beyond `COLOURS`, it is grey and has no min-max band."""


class Mark(NamedTuple):
    """An event, marked on the x axis."""

    x: float
    kind: str
    """"fault", "edit", "save", "stop" or "resume"."""
    text: str


class Axis(NamedTuple):
    low: float
    high: float
    start: float
    stop: float
    """The pixels at which `low` and `high` lie."""
    is_log: bool = False
    """If so, `low` and `high` are exponents of ten."""

    @classmethod
    def around(cls, values: Array, start: float, stop: float, margin: float = 0.0) -> "Axis":
        low, high = float(values.min()), float(values.max())
        is_flat = high - low <= 1e-6 * abs(high) + 1e-30
        scale = abs(high) if abs(high) >= 1e-30 else 1.0
        spare = 0.1 * scale if is_flat else margin * (high - low)
        return cls(low - spare, high + spare, start, stop)

    def pixel(self, value: Any) -> Any:
        share = ((np.log10(value) if self.is_log else value) - self.low) / (self.high - self.low)
        return np.round(self.start + share * (self.stop - self.start), 1)

    def ticks(self, max_count: int) -> list[tuple[float, str]]:
        """(pixel, label) for each tick. Ticks are 1, 2 or 5 times a power of ten apart."""
        least = (self.high - self.low) / max_count
        power = 10.0 ** math.floor(math.log10(least))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
        step = math.ceil(step) if self.is_log else step
        counts = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        values = (10.0 ** (n * step) if self.is_log else n * step for n in counts)
        return [(self.pixel(value), units.short(value)) for value in values]


def colour(rank: int) -> str:
    return COLOURS[rank] if rank < len(COLOURS) else GREY


def is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, _NUMBERS) and abs(value) < _LARGEST


def points_of(records: Iterable[Mapping[str, Any]], key: str) -> Array:
    """[N, 2]: steps and the values of `key`, in order."""
    pairs = ((record.get("steps"), record.get(key)) for record in records)
    return np.array(sorted(x for x in pairs if all(map(is_number, x))), np.float64).reshape(-1, 2)


def line_of(runs: Iterable[Array], max_points: int = 200) -> Line | None:
    """From each run's points, [N, 2]. Each point of the line is over the runs that got that far."""
    if not (curves := [_downsampled(points, max_points).T for points in runs if len(points)]):
        return None
    x = np.unique(np.concatenate([steps for steps, _ in curves]))
    x = x[np.linspace(0, len(x) - 1, min(len(x), max_points)).round().astype(int)]
    values = np.array([np.interp(x, steps, y, np.nan, np.nan) for steps, y in curves])
    return Line(x, *(reduce(values, axis=0) for reduce in (np.nanmean, np.nanmin, np.nanmax)))


def draw(
    title: str,
    series: Sequence[Series],
    marks: Iterable[Mark] = (),
    against: str = "steps",
    size: tuple[int, int] = (560, 280),
    may_be_log: bool = False,
) -> Markup:
    (width, height), marks = size, list(marks)
    xs = np.concatenate([[0.0, *(mark.x for mark in marks)], *(s.line.x for s in series)])
    ys = np.concatenate([part for s in series for part in s.line[1:]])
    x = Axis.around(xs, _LEFT, width - _RIGHT)
    is_log = may_be_log and 0 < _LOG_SPAN * ys.min() < ys.max()
    y = Axis.around(np.log10(ys) if is_log else ys, height - _BOTTOM, _TOP, margin=0.05)
    y = y._replace(is_log=bool(is_log))

    def points(across: Array, up: Array) -> str:
        return " ".join(f"{a:g},{b:g}" for a, b in zip(x.pixel(across), y.pixel(up), strict=True))

    lines = []
    for name, line, rank in reversed(series):  # The best is drawn last, on top.
        count, band = max(2, len(line.x)), ""  # A single point is drawn as a line of length 0.
        if rank < len(COLOURS) and (line.low < line.high).any():
            band = points(np.r_[line.x, line.x[::-1]], np.r_[line.low, line.high[::-1]])
        drawn = {"name": name, "rank": rank, "colour": colour(rank), "is_point": len(line.x) == 1}
        path = points(np.resize(line.x, count), np.resize(line.mean, count))
        values = " ".join(f"{a:.10g},{b:.5g}" for a, b in zip(line.x, line.mean, strict=True))
        lines.append(drawn | {"points": path, "values": values, "band": band})
    by_pixel: dict[tuple[int, str], list[str]] = {}  # Marks that overlap share one tooltip.
    for mark in marks:
        by_pixel.setdefault((round(x.pixel(mark.x)), mark.kind), []).append(mark.text)
    frame = {"title": title, "against": against, "width": width, "height": height, "x": x, "y": y}
    return render("display", "chart.svg", lines=lines, marks=by_pixel, **frame)


def render(package: str, template: str, **values: Any) -> Markup:
    """Fill a template from the `templates` folder of one of Paceline's packages."""
    return Markup(_templates(package).get_template(template).render(values))


@functools.cache
def _templates(package: str) -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(f"paceline.{package}"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"number": units.number, "duration": units.duration, "colour": colour}
    return templates


def _downsampled(points: Array, max_points: int) -> Array:
    """[N, 2] -> [at most `max_points`, 2], by averaging neighbours."""
    if len(points) <= max_points:
        return points
    edges = np.arange(max_points + 1) * len(points) // max_points
    return np.asarray(np.add.reduceat(points, edges[:-1]) / np.diff(edges)[:, None])

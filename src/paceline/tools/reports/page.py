"""The HTML page: which charts and tables it has. `templates/sections.html` lays them out."""

import base64
import collections
import hashlib
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup

import paceline
from paceline.display import chart
from paceline.tools.reports import groups as grouping
from paceline.tools.reports.finding import ReportInput
from paceline.tools.reports.groups import Group
from paceline.tools.sweeps.table import format_value

_TEMPLATES = Path(__file__).parent / "templates"
SCRIPT = (_TEMPLATES / "page.js").read_text("utf-8")
STYLE = Markup((_TEMPLATES / "page.css").read_text("utf-8"))

_TITLES = {
    "return_mean": "Training return",
    "eval/return_mean": "Evaluation return",
    "success_rate": "Training success rate",
    "eval/success_rate": "Evaluation success rate",
}
_SCORES = dict(zip(_TITLES, ("Return", "Evaluation", "Success", "Evaluation success"), strict=True))
_SECTIONS = {  # A metric goes to the first section whose pattern it matches. None is not drawn.
    None: r"^time/|^(steps|seconds)$|(^|/)(updates|episodes|capped)$",
    "Learning": r"^(?!info/).*(return_mean|success_rate|elo)$",
    "Losses": r"^(?!info/).*(loss|entropy|kl|clip_fraction|value_mean|temperature)$",
    "Other metrics": "",
}
_TIMES = {"env": "The envs", "acting": "Choosing actions", "waiting": "Waiting for the learner"}
_LARGE, _SMALL = (560, 290), (370, 200)
_MAX_CHARTS, _MAX_EVENTS = 60, 200
_POINTS_IN_A_CHART = 3000


class TitledChart(NamedTuple):
    title: str
    svg: Markup


class EventRow(NamedTuple):
    """Identical events of one run, as one row of the events table."""

    run: Path
    kind: str
    text: str
    first: float
    times: int


def page(found: ReportInput, groups: Sequence[Group]) -> str:
    title = groups[0].name if len(groups) == 1 else f"{len(found.runs)} runs"
    return chart.render(
        "tools.reports",
        "page.html",
        title=found.sweeps[0].out if len(found.sweeps) == 1 else title,
        problems=found.problems,
        sections=sections(found, groups),
        version=paceline.__version__,
        style=STYLE,
        script=Markup(SCRIPT),
        content_policy=f"{content_policy(SCRIPT)}; img-src data:",
    )


def content_policy(script: str) -> str:
    """No other script may run, and nothing may be fetched."""
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"


def sections(found: ReportInput, groups: Sequence[Group]) -> Markup:
    """The tables and charts, which the dashboard shows too."""
    marks = [
        mark._replace(text=f"{run.path}, step {mark.x:,.0f}: {mark.text}")
        for run in found.runs
        for mark in run.marks
    ]
    charts, left_out = _charts_by_section(groups, marks)
    events = _events(found)
    # Faults can be many, so they are the first to be dropped from a list that is too long.
    listed = sorted(events, key=lambda event: event.kind == "fault")[:_MAX_EVENTS]
    differing = grouping.differing(groups)
    return chart.render(
        "tools.reports",
        "sections.html",
        found=found,
        groups=groups,
        scores={
            k: x for k, x in _SCORES.items() if k == "return_mean" or k in metric_names(groups)
        },
        states=[_states(group) for group in groups],
        faults=[sum(run.events.counts["fault"] for run in x.runs) for x in groups],
        cautions=list(grouping.cautions(groups)),
        differing=[key for key in differing if not grouping.is_algorithm_specific(key, groups)],
        particular=[key for key in differing if grouping.is_algorithm_specific(key, groups)],
        shared={key: x for key, x in groups[0].settings.items() if key not in differing},
        absent=grouping.ABSENT,
        format_value=format_value,
        sections=charts,
        charts_left_out=left_out,
        times=[_time(group) for group in groups],
        time_names=_TIMES,
        events=sorted(listed, key=lambda event: event.first),
        events_left_out=len(events) - len(listed),
    )


def metric_names(groups: Sequence[Group]) -> list[str]:
    runs = (run for group in groups for run in group.runs)
    return list(dict.fromkeys(key for run in runs for key in run.metrics.curves))


def _charts_by_section(
    groups: Sequence[Group], marks: Sequence[chart.Mark]
) -> tuple[dict[str, list[TitledChart]], int]:
    """Returns each section's charts, and the number of charts that were over the limit."""
    names: dict[str | None, list[str]] = {section: [] for section in _SECTIONS}
    for key in sorted(metric_names(groups), key=lambda key: key not in _TITLES):
        names[next(x for x, pattern in _SECTIONS.items() if re.search(pattern, key))].append(key)
    sections = {
        section: list(_charts(groups, keys[:_MAX_CHARTS], marks, section == "Learning"))
        for section, keys in names.items()
        if section
    }
    return sections, sum(len(keys[_MAX_CHARTS:]) for section, keys in names.items() if section)


def _charts(
    groups: Sequence[Group], keys: Sequence[str], marks: Sequence[chart.Mark], is_main: bool
) -> Iterator[TitledChart]:
    max_points = min(200, max(30, _POINTS_IN_A_CHART // len(groups)))
    size = _LARGE if is_main else _SMALL
    for key in keys:
        if series := _series(groups, key, max_points):
            end = math.inf if is_main else max(s.line.x[-1] for s in series)
            title, in_range = _TITLES.get(key, key), [mark for mark in marks if mark.x <= end]
            svg = chart.draw(title, series, in_range, "steps", size, may_be_log=not is_main)
            yield TitledChart(title, svg)
    if is_main and (series := _return_by_time(groups, max_points)):
        title = "Training return, by the clock"
        yield TitledChart(title, chart.draw(title, series, (), "seconds", size))


def _series(groups: Sequence[Group], key: str, max_points: int) -> list[chart.Series]:
    curves = ([run.metrics.curves.get(key) for run in group.runs] for group in groups)
    lines = (chart.line_of([x.points for x in own if x], max_points) for own in curves)
    return [chart.Series(groups[rank].name, line, rank) for rank, line in enumerate(lines) if line]


def _return_by_time(groups: Sequence[Group], max_points: int) -> list[chart.Series]:
    """Seeds run at different speeds, so both return and time are averaged at equal steps."""
    seconds = {s.rank: s.line for s in _series(groups, "seconds", max_points)}
    return [
        s._replace(line=s.line._replace(x=np.interp(s.line.x, *seconds[s.rank][:2])))
        for s in _series(groups, "return_mean", max_points)
        if s.rank in seconds
    ]


def _events(found: ReportInput) -> list[EventRow]:
    steps: dict[tuple[Path, str, str], list[float]] = {}
    for run in found.runs:
        for mark in run.marks:
            steps.setdefault((run.path, mark.kind, mark.text), []).append(mark.x)
    return [EventRow(*event, at[0], len(at)) for event, at in steps.items()]


def _states(group: Group) -> str:
    counts = collections.Counter(run.status for run in group.runs)
    return ", ".join(f"{n} {state}" if len(counts) > 1 else state for state, n in counts.items())


def _time(group: Group) -> dict[str, Any] | None:
    """Mean seconds by activity. None for a hand-written loop, which does not measure them."""
    parts = {key: group.total(f"time/{key}_s") for key in _TIMES}
    if not (measured := sum(parts.values())):
        return None
    whole = max(measured, group.last("seconds") or 0)
    parts["other"] = whole - measured
    return {"whole": whole, "parts": parts, "learning": group.total("time/learning_s")}

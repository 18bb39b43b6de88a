"""The HTML page: which charts and tables it has. `templates/page.html` lays them out."""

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
from paceline.tools.reports.groups import Group
from paceline.tools.reports.runs import Found
from paceline.tools.sweeps.table import shown

_TITLES = {"return_mean": "Training return", "eval/return_mean": "Evaluation return"}
_SECTIONS = {  # The first that matches a metric's name takes it.
    None: r"^time/|^(steps|seconds)$|(^|/)(updates|episodes|capped)$",
    "Learning": r"^(?!info/).*(return_mean|elo)$",
    "Losses": r"^(?!info/).*(loss|entropy|kl|clip_fraction|value_mean|temperature)$",
    "Other figures": "",
}
_TIMES = {"env": "The envs", "acting": "Choosing actions", "waiting": "Waiting for the learner"}
_LARGE, _SMALL = (560, 290), (370, 200)
_MOST_CHARTS, _MOST_EVENTS = 60, 200
_POINTS_IN_A_CHART = 3000


class Figure(NamedTuple):
    title: str
    svg: Markup


class Happening(NamedTuple):
    """Marks of one run that say the same."""

    run: Path
    kind: str
    text: str
    first: float
    times: int


def page(found: Found, groups: Sequence[Group]) -> str:
    marks = [
        mark._replace(text=f"{run.path}, step {mark.x:,.0f}: {mark.text}")
        for run in found.histories
        for mark in run.marks
    ]
    sections, left_out = _sections(groups, marks)
    events = _events(found)
    # Edits are few and faults can be many, so a long list loses only faults.
    listed = sorted(events, key=lambda event: event.kind == "fault")[:_MOST_EVENTS]
    differing = grouping.differing(groups)
    script = (Path(__file__).parent / "templates" / "page.js").read_text()
    return chart.render(
        "tools.reports",
        "page.html",
        version=paceline.__version__,
        found=found,
        groups=groups,
        evaluated=any(group.last("eval/return_mean") is not None for group in groups),
        states=[_states(group) for group in groups],
        faults=[sum(m.kind == "fault" for run in x.runs for m in run.marks) for x in groups],
        cautions=list(grouping.cautions(groups)),
        differing=[key for key in differing if not grouping.is_particular(key, groups)],
        particular=[key for key in differing if grouping.is_particular(key, groups)],
        shared={key: x for key, x in groups[0].settings.items() if key not in differing},
        absent=grouping.ABSENT,
        shown=shown,
        sections=sections,
        charts_left_out=left_out,
        times=[_time(group) for group in groups],
        time_names=_TIMES,
        events=sorted(listed, key=lambda event: event.first),
        events_left_out=len(events) - len(listed),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def metric_names(groups: Sequence[Group]) -> list[str]:
    runs = (run for group in groups for run in group.runs)
    return list(dict.fromkeys(key for run in runs for record in run.records for key in record))


def _sections(
    groups: Sequence[Group], marks: Sequence[chart.Mark]
) -> tuple[dict[str, list[Figure]], int]:
    """Each section's charts, and how many more there was no room for."""
    names: dict[str | None, list[str]] = {section: [] for section in _SECTIONS}
    for key in sorted(metric_names(groups), key=lambda key: key not in _TITLES):
        names[next(x for x, pattern in _SECTIONS.items() if re.search(pattern, key))].append(key)
    sections = {
        section: list(_figures(groups, keys[:_MOST_CHARTS], marks, section == "Learning"))
        for section, keys in names.items()
        if section
    }
    return sections, sum(len(keys[_MOST_CHARTS:]) for section, keys in names.items() if section)


def _figures(
    groups: Sequence[Group], keys: Sequence[str], marks: Sequence[chart.Mark], is_main: bool
) -> Iterator[Figure]:
    most, size = min(200, max(30, _POINTS_IN_A_CHART // len(groups))), _LARGE if is_main else _SMALL
    for key in keys:
        if series := _series(groups, key, most):
            end = math.inf if is_main else max(own.line.x[-1] for own in series)
            title, own = _TITLES.get(key, key), [mark for mark in marks if mark.x <= end]
            yield Figure(title, chart.draw(title, series, own, "steps", size, not is_main))
    if is_main and (series := _by_the_clock(groups, most)):
        title = "Training return, by the clock"
        yield Figure(title, chart.draw(title, series, (), "seconds", size))


def _series(groups: Sequence[Group], key: str, most: int) -> list[chart.Series]:
    lines = (chart.line_of([run.records for run in group.runs], key, most) for group in groups)
    return [chart.Series(groups[rank].name, line, rank) for rank, line in enumerate(lines) if line]


def _by_the_clock(groups: Sequence[Group], most: int) -> list[chart.Series]:
    """Seeds are averaged at equal steps, with their seconds, since their clocks differ."""
    clocks = {own.rank: own.line for own in _series(groups, "seconds", most)}
    return [
        own._replace(line=own.line._replace(x=np.interp(own.line.x, *clocks[own.rank][:2])))
        for own in _series(groups, "return_mean", most)
        if own.rank in clocks
    ]


def _events(found: Found) -> list[Happening]:
    steps: dict[tuple[Path, str, str], list[float]] = {}
    for run in found.histories:
        for mark in run.marks:
            steps.setdefault((run.path, mark.kind, mark.text), []).append(mark.x)
    return [Happening(*what, own[0], len(own)) for what, own in steps.items()]


def _states(group: Group) -> str:
    counts = collections.Counter(run.status for run in group.runs)
    return ", ".join(f"{n} {state}" if len(counts) > 1 else state for state, n in counts.items())


def _time(group: Group) -> dict[str, Any] | None:
    """Mean seconds. None for a loop of the user's own, which does not measure them."""
    parts = {key: group.total(f"time/{key}_s") for key in _TIMES}
    if not (measured := sum(parts.values())):
        return None
    whole = max(measured, group.last("seconds") or 0)
    return {
        "whole": whole,
        "parts": parts | {"other": whole - measured},
        "learning": group.total("time/learning_s"),
    }

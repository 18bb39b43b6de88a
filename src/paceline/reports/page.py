"""The HTML page: which charts and tables it has. `templates/page.html` lays them out."""

import base64
import collections
import hashlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from markupsafe import Markup

import paceline
from paceline.reports import groups as grouping
from paceline.reports.groups import Group
from paceline.reports.histories import Found
from paceline.runs import chart
from paceline.sweeps.table import shown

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


def page(found: Found, groups: Sequence[Group]) -> str:
    marks = [
        mark._replace(text=f"{run.path}, step {mark.x:,.0f}: {mark.text}")
        for run in found.histories
        for mark in run.marks
    ]
    sections, left_out = _sections(groups, marks)
    events = [(run, mark) for run in found.histories for mark in run.marks]
    # Edits are few and faults can be many, so a long list loses only faults.
    listed = sorted(events, key=lambda event: event[1].kind == "fault")[:_MOST_EVENTS]
    differing = grouping.differing(groups)
    script = (Path(__file__).parent / "templates" / "page.js").read_text()
    return chart.render(
        "reports",
        "page.html",
        version=paceline.__version__,
        found=found,
        groups=groups,
        evaluated=any(group.last("eval/return_mean") is not None for group in groups),
        states=[_states(group) for group in groups],
        faults=[sum(m.kind == "fault" for run in x.runs for m in run.marks) for x in groups],
        cautions=list(grouping.cautions(groups)),
        differing=differing,
        shared={key: x for key, x in groups[0].settings.items() if key not in differing},
        absent=grouping.ABSENT,
        shown=shown,
        sections=sections,
        charts_left_out=left_out,
        times=[_time(group) for group in groups],
        time_names=_TIMES,
        events=sorted(listed, key=lambda event: event[1].x),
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
    wanted = [(_TITLES.get(key, key), key, "steps") for key in keys]
    wanted += [("Training return, by the clock", "return_mean", "seconds")] * is_main
    for title, key, against in wanted:
        lines = (chart.line_of([run.records for run in x.runs], key, against, most) for x in groups)
        series = [
            chart.Series(groups[rank].name, line, rank) for rank, line in enumerate(lines) if line
        ]
        if series:
            own = marks if against == "steps" else ()
            yield Figure(title, chart.draw(title, series, own, against, size))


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

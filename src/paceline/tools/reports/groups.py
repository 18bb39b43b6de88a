"""Groups runs that differ only by seed, and finds how the groups' settings differ."""

import json
import os
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from paceline.display import units
from paceline.tools.reports.runs import RunData

ABSENT = "-"

_MAX_FAIR_RATIO = 1.1  # Budgets that differ by more than this get a caution.
_LISTED_FIRST = "env", "algo", "live edits"


@dataclass(frozen=True)
class Group:
    name: str
    settings: dict[str, str]
    runs: list[RunData]

    def values(self, metric: Callable[[RunData], float | None]) -> list[float]:
        return [value for run in self.runs if (value := metric(run)) is not None]

    def mean(self, metric: Callable[[RunData], float | None]) -> float | None:
        return statistics.fmean(values) if (values := self.values(metric)) else None

    def last(self, key: str) -> float | None:
        return self.mean(lambda run: run.last(key))

    @property
    def uneven_steps(self) -> str:
        """The range of the seeds' lengths, or "" if they are about equal."""
        steps = [run.last("steps") or 0 for run in self.runs]
        is_uneven = max(steps) > _MAX_FAIR_RATIO * min(steps)
        return f"{min(steps):,.0f} to {max(steps):,.0f}" if is_uneven else ""

    def each(self, key: str) -> list[float]:
        """Each seed's last value."""
        return self.values(lambda run: run.last(key))

    def policy_keys(self, key: str) -> dict[str, str]:
        """With several policies: for each, its own form of the metric `key`."""
        prefix, slash, name = key.rpartition("/")
        policies = (policy for run in self.runs for policy in run.by_policy(key))
        return {policy: f"{prefix}{slash}{policy}/{name}" for policy in policies}

    def total(self, key: str) -> float:
        return statistics.fmean(run.total(key) for run in self.runs)

    @property
    def updates_per_step(self) -> float | None:
        return self.mean(lambda run: run.updates_per_step)

    @property
    def steps_per_second(self) -> float | None:
        return self.mean(lambda run: run.steps_per_second)


def by_seed(all_runs: Sequence[RunData]) -> list[Group]:
    """In the order given. A repeated seed is not an independent sample, so it starts a group."""
    found: list[tuple[dict[str, str], list[RunData]]] = []
    for run in all_runs:
        settings = _settings(run)
        alike = (runs for shared, runs in found if shared == settings)
        if runs := next((x for x in alike if all(run.seed != other.seed for other in x)), None):
            runs.append(run)
        else:
            found.append((settings, [run]))
    root = Path(os.path.commonpath([run.path.absolute().parent for run in all_runs]))
    groups = [Group(_name(runs, root), settings, runs) for settings, runs in found]
    return [replace(group, name=_unique_name(group, groups)) for group in groups]


def differing(groups: Sequence[Group]) -> list[str]:
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    found = [key for key in keys if len({x.settings.get(key, ABSENT) for x in groups}) > 1]
    return sorted(found, key=lambda key: not key.startswith(_LISTED_FIRST))


def is_algorithm_specific(key: str, groups: Sequence[Group]) -> bool:
    """Whether `key` differs only in that some of the algorithms have no such setting."""
    having = [group.settings for group in groups if key in group.settings]
    algorithms = {settings.get("algo") for settings in having}
    lacking = (group.settings.get("algo") for group in groups if key not in group.settings)
    is_alike = len({settings[key] for settings in having}) == 1
    return is_alike and algorithms.isdisjoint(lacking) and not key.startswith(_LISTED_FIRST)


def cautions(groups: Sequence[Group]) -> Iterator[str]:
    """Reasons why the groups' curves may not be comparable."""
    for group in groups:
        if span := group.uneven_steps:
            yield f"The seeds of {group.name} stop at {span} steps, so fewer count at the end."
    if len(groups) < 2:
        return
    env_keys = "env_kwargs", "env_params"
    if any(key == "env" or key.startswith(env_keys) for key in differing(groups)):
        yield "The envs differ, so their returns may not compare."
    budgets = {
        "steps": [group.last("steps") for group in groups],
        "updates a step": [group.updates_per_step for group in groups],
    }
    for name, values in budgets.items():
        known = [value for value in values if value is not None]
        if known and max(known) > _MAX_FAIR_RATIO * min(known):
            yield f"They took from {units.number(min(known))} to {units.number(max(known))} {name}."
    if single := sum(len(group.runs) == 1 for group in groups):
        yield f"{single} of the {len(groups)} had only one seed, so a gap may be luck."


def _settings(run: RunData) -> dict[str, str]:
    settings = dict(_flattened({key: x for key, x in run.config.items() if key != "seed"}))
    edits = [f"At {mark.x:,.0f}: {mark.text}" for mark in run.marks if mark.kind == "edit"]
    return settings | ({"live edits": " ".join(edits)} if edits else {})


def _flattened(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, Mapping) and not {"start", "end"} <= value.keys():
            yield from _flattened(value, f"{prefix}{key}.")
        elif isinstance(value, Mapping):  # A schedule.
            yield f"{prefix}{key}", ", ".join(f"{k} {x}" for k, x in value.items() if x is not None)
        elif value is not None:
            text = value if isinstance(value, str) else json.dumps(value, default=str)
            yield f"{prefix}{key}", text


def _name(runs: Sequence[RunData], root: Path) -> str:
    """The run's folder, or the common prefix of several runs' folders."""
    paths = [os.path.relpath(run.path.absolute(), root) for run in runs]
    if len(paths) == 1:
        return root.name if paths[0] == "." else paths[0]
    common = os.path.commonprefix(paths)  # noqa: RUF071 (by character, as is wanted)
    return f"{common}*" if common else f"{paths[0]} and {len(paths) - 1} more"


def _unique_name(group: Group, groups: Sequence[Group]) -> str:
    """The group's name, plus its first run's path if another group has the same name."""
    is_shared = sum(other.name == group.name for other in groups) > 1
    return f"{group.name} ({group.runs[0].path}, ...)" if is_shared else group.name

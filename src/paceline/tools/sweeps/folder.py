"""A sweep's folder: `sweep.json`, `results.csv`, and a run folder for each trial and seed."""

import collections
import contextlib
import dataclasses
import enum
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from paceline.agents.agent import Algorithm
from paceline.config import stop_conditions
from paceline.config.run_settings import CHANGEABLE_ON_RESUME, RunSettings
from paceline.core.files import FileInUseError, write_even_if_open
from paceline.display import units
from paceline.errors import InputError
from paceline.runs.folder import FORMAT_VERSION, RunFolder, StrPath, check_version, entry, to_json
from paceline.runs.lines import read_lines
from paceline.settings import names
from paceline.tools.sweeps.table import Results, Run, Trial

_LENGTHS = "steps", "policy_steps", "max_time", "stop"
_KEYS = {"settings", "metric", "mode", "seeds", "trials", "listed", "runs"}
_TAIL_BYTES = 2**13, 2**20  # The first nearly always has the last value.


class SweepFolder(RunFolder):
    index = RunFolder.sweep_index
    table: Path = entry("results.csv")

    def __init__(self, path: StrPath) -> None:
        super().__init__(path)
        self._state: dict[str, Any] = {}
        self._finished: dict[str, Run] = {}

    def load(self) -> None:
        if state := self.read_json(self.index):
            check_version(state.get("version"), self.index)
        if not state or not state.keys() >= _KEYS:
            raise InputError(f"{self.path} holds no sweep that can be read. Choose another folder.")
        self._state = state

    def require_resumable(self, resume: bool, fixed: Mapping[str, Any]) -> None:
        if not resume or not any(x for x in self.root.glob("*") if not x.name.startswith(".")):
            return
        self.load()
        before, now = self._state["settings"], _plain(fixed)
        for key in (before.keys() | now.keys()) - {*CHANGEABLE_ON_RESUME}:
            if before.get(key) != now.get(key):
                raise InputError(
                    f"--resume cannot change {key}: the sweep has {before.get(key)}, and you gave "
                    f"{now.get(key)}. Put it back, or choose another --out."
                )
        self._require_no_shorter(before, now)
        if any(before.get(key) != now.get(key) for key in _LENGTHS):
            self._state["runs"] = {}  # Resume every run, since any may now have more to do.

    def begin(
        self,
        fixed: Mapping[str, Any],
        trials: Sequence[Mapping[str, Any]],
        seeds: Sequence[int],
        metric: str,
        mode: str,
        scheduler: Any = None,
        sampler: Any = None,
    ) -> list[str]:
        """Returns the trials' names. On resume, an existing trial keeps its name and its runs."""
        known: dict[str, Any] = self._state.get("trials", {})
        listed = _name_trials(trials, known)
        before = self._state
        self._state = {
            "version": FORMAT_VERSION,
            "settings": _plain(fixed),
            "metric": metric,
            "mode": mode,
            "seeds": list(seeds),
            "trials": known,
            "listed": listed,
            "runs": before.get("runs", {}),
            "scheduler": _plain(scheduler),
            "scheduled": before.get("scheduled", {}),
            "sampler": _plain(sampler),
            "sampled": before.get("sampled", []),
        }
        if before and (scheduler or before.get("scheduler")):
            _require_same_schedule(before, self._state)
        with self.refusing_if_unwritable():
            self._save()
        return list(listed)

    def sampled(self, sampler: Any) -> list[dict[str, Any]]:
        """The points that `add_sampled` has stored. `sampler` is all that they depend on."""
        if self._state and self._state.get("sampler") != _plain(sampler):
            raise InputError(
                "--resume cannot change the sampler of a sweep, nor a sampler's search or "
                "search_seed. Put it back, or choose another --out."
            )
        return list(self._state.get("sampled", []))

    def add_sampled(self, points: Sequence[Any], trials: Sequence[Mapping[str, Any]]) -> list[str]:
        """Add the trials that a sampler has chosen, all at once. Returns their names."""
        first = len(self._state["trials"]) + 1
        added = {f"trial-{number}": _plain(x) for number, x in enumerate(trials, first)}
        self._state["trials"] |= added
        self._state["listed"] += added
        self._state["sampled"] += points
        self._save()
        return list(added)

    def milestone_scores(self, trial: str) -> list[float | None]:
        return list(self._scheduled(trial).get("scores", []))

    @property
    def seeds(self) -> list[int]:
        return list(self._state["seeds"])

    @property
    def scheduled_trials(self) -> list[dict[str, Any]]:
        """What `record_schedule` was last given."""
        return list(self._state["scheduled"].values())

    def record_schedule(self, trials: list[dict[str, Any]]) -> None:
        """A `TrialState` for each listed trial."""
        self._state["scheduled"] = dict(zip(self._state["listed"], _plain(trials), strict=True))
        self._save()

    def is_done(self, run: str) -> bool:
        return self._state["runs"].get(run) == "" and (self.root / run / "summary.json").exists()

    def record_end(self, run: str, error: str) -> None:
        """`error` is "" if the run finished."""
        self._state["runs"][run] = error
        self._finished.pop(run, None)
        self._save()

    def score(self, run: str, metric: str | None = None) -> float | None:
        for size in _TAIL_BYTES:
            records = read_lines(RunFolder(self.root / run).metrics, size)
            values = (record.get(metric or self._state["metric"]) for record in reversed(records))
            if (last := next((x for x in values if x is not None), None)) is not None:
                return float(last)
        return None

    def run_folders(self) -> list[Path]:
        return [
            self.root / x / f"seed-{seed}" for x in self._state["listed"] for seed in self.seeds
        ]

    def values_of(self, trial: str) -> dict[str, Any]:
        """Of the searched settings, as the scheduler has last changed them."""
        return dict(self._scheduled(trial).get("values", self._state["trials"][trial]))

    def results(self) -> Results:
        state = self._state
        trials = [
            Trial(name, self.values_of(name), [self._run(name, seed) for seed in state["seeds"]])
            for name in state["listed"]
        ]
        return Results.ranked(self.path, state["metric"], state["mode"], trials)

    def _require_no_shorter(self, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        """A sweep cannot be shortened: runs that have gone further would not be comparable."""
        old, new = (RunSettings(**{k: x[k] for k in _LENGTHS if k in x}) for x in (before, now))
        why = "since its runs would no longer compare. Put it back, or choose another --out."
        for key in "steps", "policy_steps":
            length, wanted = getattr(old, key), getattr(new, key)
            if wanted and not length:  # Each run used its own default.
                runs = (RunFolder(x.parent) for x in self.root.glob("trial-*/*/config.yaml"))
                length = max((_length_of(run, key) for run in runs), default=0)
            if length and (wanted or 0) < length:
                raise InputError(f"--resume needs the sweep's {key} of {length:,} or more, {why}")
        if (new.max_time or math.inf) < (old.max_time or math.inf):
            limit = (
                f"of {units.duration(old.max_time)} or more" if old.max_time else "to stay unset"
            )
            raise InputError(f"--resume needs the sweep's max_time {limit}, {why}")
        if met_sooner := stop_conditions.first_easier(new.stop, old.stop):
            raise InputError(f"--resume cannot have the sweep stop sooner, at {met_sooner}, {why}")

    def _scheduled(self, trial: str) -> dict[str, Any]:
        return dict(self._state.get("scheduled", {}).get(trial, {}))

    def _run(self, trial: str, seed: int) -> Run:
        is_pruned = self._scheduled(trial).get("status") == "pruned"
        error = self._state["runs"].get(name := f"{trial}/seed-{seed}")
        if is_pruned and name not in self._finished:
            self._finished[name] = Run(self.path / name, seed, "pruned", self.score(name))
        if error is None and not is_pruned:
            return Run(self.path / name, seed, "unfinished", None)
        if error:
            return Run(self.path / name, seed, "failed", None, error)
        if name not in self._finished:
            summary = self.read_json(RunFolder(self.root / name).summary) or {}
            met = summary.get("reason") if summary.get("status") == "finished" else None
            score = self.score(name)
            self._finished[name] = Run(self.path / name, seed, "finished", score, "", met or "")
        return self._finished[name]

    def _save(self) -> None:
        write_even_if_open(self.index, to_json(self._state, 1).encode())
        with contextlib.suppress(FileInUseError):  # It is written again after the next run.
            write_even_if_open(self.table, self.results().to_csv().encode(), durable=False)


def _require_same_schedule(before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """A scheduler's decisions so far rest on all of these."""

    def facts(state: Mapping[str, Any]) -> dict[str, Any]:
        own = {
            "scheduler": state.get("scheduler"),
            "seeds": state["seeds"],
            "search": state["listed"],
        }
        return own | {key: state["settings"].get(key) for key in _LENGTHS}

    for key in (key for key, value in facts(before).items() if value != facts(now)[key]):
        problem = f"--resume cannot change {key} in a sweep with a scheduler."
        raise InputError(f"{problem} Put it back, or choose another --out.")


def _name_trials(trials: Sequence[Mapping[str, Any]], known: dict[str, Any]) -> list[str]:
    """Returns their names, and adds the new ones to `known`."""
    earlier = collections.defaultdict[str, list[str]](list)
    for name, values in known.items():
        earlier[json.dumps(values, sort_keys=True)].append(name)
    # Objects with the same stored form, such as lambdas, are told apart only by their order.
    plain = [_plain(values) for values in trials]
    keys = [json.dumps(values, sort_keys=True) for values in plain]
    for key, count in collections.Counter(keys).items():
        if names.UNSTORED in key and len(earlier[key]) not in (0, count):
            raise InputError(
                f"--resume cannot tell which trials it has run with {key}: there were "
                f"{len(earlier[key])}, and now there are {count}. Search the same list, or "
                "choose another --out."
            )
    listed = []
    for key, values in zip(keys, plain, strict=True):
        name = earlier[key].pop(0) if earlier[key] else f"trial-{len(known) + 1}"
        known[name] = values
        listed.append(name)
    return listed


def _length_of(run: RunFolder, key: str) -> int:
    config = run.read_config()
    if key == "steps" and not (config.get("steps") or config.get("policy_steps")):
        # With only a time limit, its length is the steps that it reached.
        return int((run.read_json(run.summary) or {}).get("steps") or 0)
    return int(config.get(key) or 0)


def _plain(value: Any, parents: tuple[int, ...] = ()) -> Any:
    """`value` as it would be read back from JSON. Classes and functions become their names."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, type) or id(value) in parents:  # The second is a reference cycle.
        return names.name_of(value)
    parents += (id(value),)
    if isinstance(value, Algorithm):
        value = {"algo": value.name, **value.model_dump(mode="json", exclude_unset=True)}
    elif hasattr(value, "model_dump"):
        value = value.model_dump(mode="json", exclude_none=True)
    elif dataclasses.is_dataclass(value):
        fields = {x.name: getattr(value, x.name, None) for x in dataclasses.fields(value) if x.init}
        value = {type(value).__name__: fields}
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item, parents) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, parents) for item in value]
    if isinstance(value, str | int | float | None):
        return json.loads(to_json(value))
    return str(value) if hasattr(value, "__fspath__") else names.name_of(value)

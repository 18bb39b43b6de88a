"""A sweep's folder: `sweep.json`, `results.csv`, and a run folder for each trial and seed."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from paceline.data.algorithm import Algorithm
from paceline.data.archive import write_atomically
from paceline.errors import InputError
from paceline.runs.folder import FORMAT_VERSION, RunFolder, StrPath, check_version, to_json
from paceline.runs.journal import read_lines
from paceline.settings import names
from paceline.sweeps.table import Results, Run, Trial
from paceline.training.config import CHANGEABLE_ON_RESUME, RunSettings

_LENGTHS = "steps", "policy_steps", "max_time", "stop"
_TAIL_BYTES = 2**20


class SweepFolder(RunFolder):
    def __init__(self, path: StrPath) -> None:
        super().__init__(path)
        self.index, self.table = self.root / "sweep.json", self.root / "results.csv"
        self._state: dict[str, Any] = {}
        self._finished: dict[str, Run] = {}

    def load(self) -> None:
        if (state := self.read_json(self.index)) is None:
            raise InputError(f"{self.path} holds no sweep that can be read. Choose another folder.")
        check_version(state.get("version"), self.index)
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
        lengths = [RunSettings(steps=x.get("steps")).steps for x in (before, now)]
        if lengths[0] and lengths[1] and lengths[1] < lengths[0]:
            raise InputError(
                f"--resume cannot lower steps from {lengths[0]:,}, since the runs that have ended "
                "would not compare with the rest. Choose another --out."
            )
        if any(before.get(key) != now.get(key) for key in _LENGTHS):
            self._state["runs"] = {}  # Each run decides anew whether it has more to do.

    def begin(
        self,
        fixed: Mapping[str, Any],
        trials: Sequence[Mapping[str, Any]],
        seeds: Sequence[int],
        metric: str,
        mode: str,
    ) -> list[str]:
        """Returns the trials' names. One that was here before keeps its name, and its runs."""
        known: dict[str, Any] = self._state.get("trials", {})
        by_values = {json.dumps(values, sort_keys=True): name for name, values in known.items()}
        listed = []
        for values in map(_plain, trials):
            name = by_values.pop(json.dumps(values, sort_keys=True), f"trial-{len(known) + 1}")
            known[name] = values
            listed.append(name)
        self._state = {
            "version": FORMAT_VERSION,
            "settings": _plain(fixed),
            "metric": metric,
            "mode": mode,
            "seeds": list(seeds),
            "trials": known,
            "listed": listed,
            "runs": self._state.get("runs", {}),
        }
        self._save()
        return listed

    def is_done(self, run: str) -> bool:
        return self._state["runs"].get(run) == "" and (self.root / run / "summary.json").exists()

    def note(self, run: str, error: str) -> None:
        self._state["runs"][run] = error
        self._finished.pop(run, None)
        self._save()

    def score(self, run: str) -> float | None:
        records = read_lines(RunFolder(self.root / run).metrics, _TAIL_BYTES)
        values = (record.get(self._state["metric"]) for record in reversed(records))
        return next((x for x in values if x is not None), None)

    def results(self) -> Results:
        state = self._state
        trials = [
            Trial(name, state["trials"][name], [self._run(name, seed) for seed in state["seeds"]])
            for name in state["listed"]
        ]
        return Results.ranked(self.path, state["metric"], state["mode"], trials)

    def _run(self, trial: str, seed: int) -> Run:
        error = self._state["runs"].get(name := f"{trial}/seed-{seed}")
        if error is None:
            return Run(self.path / name, seed, "unfinished", None)
        if error:
            return Run(self.path / name, seed, "failed", None, error)
        if name not in self._finished:
            summary = self.read_json(RunFolder(self.root / name).summary) or {}
            met = summary.get("reason") if summary.get("status") == "finished" else None
            self._finished[name] = Run(
                self.path / name, seed, "finished", self.score(name), "", met or ""
            )
        return self._finished[name]

    def _save(self) -> None:
        write_atomically(self.index, to_json(self._state, 1).encode())
        write_atomically(self.table, self.results().to_csv().encode(), durable=False)


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON gives them back. The user's own code leaves its name."""

    def describe(value: Any) -> Any:
        if isinstance(value, Algorithm):
            return {"algo": value.name, **value.model_dump(mode="json", exclude_unset=True)}
        if hasattr(value, "model_dump"):
            return value.model_dump(mode="json", exclude_none=True)
        if hasattr(value, "tolist") and not isinstance(value, type):
            return value.tolist()
        return str(value) if hasattr(value, "__fspath__") else names.name_of(value)

    return dict(json.loads(to_json(json.loads(json.dumps(values, default=describe)))))

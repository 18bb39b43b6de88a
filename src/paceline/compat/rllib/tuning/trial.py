"""One stage of a `Tuner`'s trial, in the trial's own process."""

import contextlib
import math
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from paceline.compat.rllib import checkpoints, results, session
from paceline.compat.rllib.algorithm import Algorithm, TrialStart
from paceline.compat.rllib.config import AlgorithmConfig
from paceline.compat.rllib.tuning.air import CheckpointConfig
from paceline.compat.rllib.tuning.result_grid import RESULT_FILE, ranked_checkpoints
from paceline.core.files import write_even_if_open
from paceline.runs.checkpoints import Checkpoints
from paceline.runs.folder import RunFolder, to_json
from paceline.runs.lines import append_record, read_lines


class Stage(NamedTuple):
    config: AlgorithmConfig
    start: TrialStart
    registry: session.Registry
    stop: Any
    limits: Mapping[str, float]
    """The scheduler's own stop conditions."""
    saving: CheckpointConfig
    ends_at: float
    keeps_config: bool
    """False under PBT, which may change options that a run cannot."""

    def run(self, folder: Path) -> dict[str, Any]:
        """Returns the last result. It is not "done" if the trial has only paused."""
        for own, given in zip(session.registry, self.registry, strict=True):
            own.update(given)  # type: ignore[attr-defined]
        earlier = read_lines(folder / RESULT_FILE)
        if time.time() >= self.ends_at:
            return earlier[-1] | {"done": True} if earlier else {}
        with contextlib.ExitStack() as stack:
            algorithm = Algorithm(self.config, logdir=folder, _start=self._newest_state(folder))
            stack.callback(algorithm.stop)
            result = _rewind(algorithm, folder, earlier)
            stack.callback(self._save, algorithm, folder)  # After a failure or Ctrl-C too.
            while not (result.get("done") or self._has_paused(result)):
                try:
                    result = algorithm.train()
                except StopIteration:  # The run has ended at the milestone.
                    break
                is_over = time.time() >= self.ends_at or self._should_stop(folder.name, result)
                result["done"] = bool(result.get("done")) or is_over
                result.pop("config", None)  # The parent has it, and it may not be picklable.
                append_record(lambda: folder / RESULT_FILE, results.brief(result))
                if not algorithm.iteration % (self.saving.checkpoint_frequency or math.inf):
                    self._save(algorithm, folder)
        return result

    def _newest_state(self, folder: Path) -> TrialStart:
        """The run has the replay buffer too, so it is resumed unless a checkpoint is newer."""
        if not checkpoints.inside(folder):
            return self.start
        latest, saved = checkpoints.read(folder), Checkpoints(RunFolder(folder)).steps()
        if self.keeps_config and 0 < latest.totals.run_steps <= max(saved, default=0):
            return self.start
        return self.start._replace(checkpoint=latest.weights.parent)

    def _has_paused(self, result: dict[str, Any]) -> bool:
        return _has_reached(result, dict([self.start.pause_at] if self.start.pause_at else []))

    def _should_stop(self, trial: str, result: dict[str, Any]) -> bool:
        stop = self.stop or {}
        is_met = stop(trial, result) if callable(stop) else _has_reached(result, stop)
        return bool(is_met) or _has_reached(result, self.limits)

    def _save(self, algorithm: Algorithm, folder: Path) -> None:
        if not algorithm.iteration:
            return
        latest, saving = algorithm.save(folder), self.saving
        ranked = checkpoints.inside(folder)[::-1]
        if metric := saving.checkpoint_score_attribute:
            ranked = ranked_checkpoints(folder, metric, saving.checkpoint_score_order)
        for old in ranked[saving.num_to_keep or len(ranked) :]:
            if Path(old).name != Path(latest).name:
                shutil.rmtree(old)


def _rewind(algorithm: Algorithm, folder: Path, lines: list[dict[str, Any]]) -> dict[str, Any]:
    """Forget what came after the state that the algorithm started from. Returns the last result."""
    kept = algorithm._continue_after(lines)
    if len(kept) < len(lines):
        write_even_if_open(folder / RESULT_FILE, "".join(map(to_json, kept)).encode())
    return kept[-1] if kept else {}


def _has_reached(result: Mapping[str, Any], limits: Mapping[str, Any]) -> bool:
    values = dict(results.flattened(result))
    return any(
        (x := values.get(key)) is not None and x >= float(limit) for key, limit in limits.items()
    )

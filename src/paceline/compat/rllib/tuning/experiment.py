"""What a `Tuner` was asked to do and how far it has come, as its folder stores it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from paceline.compat.rllib import checkpoints, encoding
from paceline.compat.rllib.tuning import schedulers
from paceline.compat.rllib.tuning.air import CheckpointConfig, RunConfig, TuneConfig
from paceline.core.files import write_even_if_open
from paceline.errors import InputError
from paceline.runs.folder import FORMAT_VERSION, check_version
from paceline.tools.sweeps.schedulers import TrialState

FILE = "tuner.json"
_GIVEN_AS = {"stop": "run_config", "scheduler": "tune_config"}


@dataclass
class Experiment:
    algorithm: str
    config: dict[str, Any]
    """The first trial's options. Each trial's `values` replace some of them."""
    run: RunConfig
    tune: TuneConfig
    trials: list[TrialState]
    errors: dict[int, str] = field(default_factory=dict)
    lost: list[str] = field(default_factory=list)
    """What held an object that could not be stored: options, "values", "stop" or "scheduler"."""
    first_weights: str | None = None
    """The checkpoint that every trial starts from, for `tune.run(restore=...)`."""
    key: str = ""
    """From `encoding.remember`."""

    def require_whole(self) -> None:
        """Its results can be read without the objects, but its trials cannot go on."""
        for key in self.lost if any(x.status == "active" for x in self.trials) else ():
            raise InputError(
                f"The experiment could not store its {key}, which holds an object of your own. "
                f"Give Tuner.restore the {_GIVEN_AS.get(key, 'param_space')}."
            )

    def write(self, folder: Path) -> None:
        scheduler = type(self.tune.scheduler).__name__, vars(self.tune.scheduler)
        given = self.config | {"stop": self.run.stop, "scheduler": scheduler}
        given["values"] = [trial.values for trial in self.trials]
        self.key = self.key or encoding.remember(given)
        state = {
            "version": FORMAT_VERSION,
            "algorithm": self.algorithm,
            "given": given,
            "key": self.key,
            "checkpoint_config": vars(self.run.checkpoint_config),
            "verbose": self.run.verbose,
            "tune": {key: value for key, value in vars(self.tune).items() if key != "scheduler"},
            "trials": [vars(trial) | {"values": {}} for trial in self.trials],
            "first_weights": self.first_weights,
            "errors": self.errors,
        }
        write_even_if_open(folder / FILE, json.dumps(encoding.encoded(state), indent=1).encode())

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (path := folder / FILE).is_file():
            raise InputError(f"{folder} has no {FILE}. Give a Tuner's experiment_path.")
        try:
            state = dict(encoding.loads(path.read_bytes()))
            check_version(state["version"], path)
            given, lost = encoding.revived(state["given"], state["key"])
            kept = _from_a_checkpoint(folder, lost)
            given, lost = given | kept, [key for key in lost if key not in kept]
            kind, fields = given.pop("scheduler", ("FIFOScheduler", {}))
            tune = TuneConfig(**state["tune"], scheduler=getattr(schedulers, kind)(**fields))
            saving, stop = CheckpointConfig(**state["checkpoint_config"]), given.pop("stop", None)
            run = RunConfig(stop=stop, checkpoint_config=saving, verbose=state["verbose"])
            trials = [TrialState(**trial) for trial in state["trials"]]
            for trial, values in zip(trials, given.pop("values", ()), strict=False):
                trial.values = values
            progress = trials, state["errors"], lost, state["first_weights"]
            return cls(state["algorithm"], given, run, tune, *progress)
        except InputError:
            raise
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            fix = "Algorithm.from_checkpoint still reads its trials' checkpoints."
            raise InputError(f"{path} is damaged. {fix}") from None


def _from_a_checkpoint(folder: Path, keys: list[str]) -> dict[str, Any]:
    """A checkpoint has data in place of the usual lambdas, since its algorithm has met the env."""
    trials = [trial for trial in sorted(folder.glob("trial-*")) if checkpoints.inside(trial)]
    options = (
        encoding.revived(checkpoints.read(trials[0]).options, "")[0] if keys and trials else {}
    )
    return {key: options[key] for key in keys if key in options}

"""Weights & Biases. Its own environment variables choose the project, the login and the mode."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import wandb

from paceline.runs.trackers.interface import Row, TrackedRun, Tracker


class WandB(Tracker):
    def __init__(self, run: TrackedRun) -> None:
        # The rest would describe this process, and not the trainer.
        settings = wandb.Settings(console="off", x_disable_meta=True, quiet=True)
        project = os.environ.get("WANDB_PROJECT", "paceline")
        self._run = wandb.init(
            project=project, id=run.id, name=run.name, resume="allow", settings=settings
        )
        self._run.config.update(run.settings, allow_val_change=True)
        # Its own step may only rise, which would drop evaluations and what a resume repeats.
        self._run.define_metric("*", step_metric="steps")

    def log(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self._run.log({**row.values, "steps": row.step})

    def upload(self, file: Path) -> None:
        if file.suffix == ".safetensors":
            self._run.log_artifact(str(file), name=f"agent-{self._run.id}", type="model")
        else:
            self._run.log({"video": wandb.Video(str(file), format=file.suffix[1:])})

    def end(self, summary: Mapping[str, Any]) -> None:
        self._run.summary.update({key: summary[key] for key in ("status", "reason")})
        self._run.finish(exit_code=int(summary["status"] == "failed"))

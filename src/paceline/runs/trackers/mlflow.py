"""MLflow. Its own environment variables choose the server and the experiment."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Param

from paceline.runs.trackers.interface import Row, TrackedRun, Tracker

_ID_TAG = "paceline.run_id"
_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
_LONGEST_NAME, _LONGEST_VALUE = 250, 6000  # MLflow's limits.


class MLflow(Tracker):
    def __init__(self, run: TrackedRun) -> None:
        self._client = client = MlflowClient()
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or self._experiment()
        if earlier := client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{run.id}'"):
            found = earlier[0]
            client.update_run(found.info.run_id, status="RUNNING")
        else:
            found = client.create_run(experiment, tags={_ID_TAG: run.id}, run_name=run.name)
        self._id, logged = found.info.run_id, found.data.params
        texts = {_name(key): _text(value) for key, value in run.settings.items()}
        client.log_batch(self._id, params=[Param(*x) for x in texts.items() if x[0] not in logged])
        # A parameter can never change, so what a resume has changed goes into a tag.
        for key in (key for key in texts if logged.get(key, texts[key]) != texts[key]):
            client.set_tag(self._id, f"resumed_with.{key}", texts[key])

    def log(self, rows: Sequence[Row]) -> None:
        metrics = [
            Metric(_name(key), value, round(1000 * row.time), row.step)
            for row in rows
            for key, value in row.values.items()
        ]
        self._client.log_batch(self._id, metrics=metrics)

    def upload(self, file: Path) -> None:
        self._client.log_artifact(self._id, str(file))

    def end(self, summary: Mapping[str, Any]) -> None:
        self._client.set_terminated(self._id, _STATUSES[summary["status"]])

    def _experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "paceline")
        try:
            return str(self._client.create_experiment(name))
        except MlflowException:
            if (found := self._client.get_experiment_by_name(name)) is None:
                raise
            return str(found.experiment_id)


def _name(key: str) -> str:
    """MLflow refuses a whole batch for one name with other characters, or like a relative path."""
    parts = (part.strip(".") or "_" for part in re.sub(r"[^\w./ -]", "_", key).split("/"))
    return "/".join(parts)[:_LONGEST_NAME]


def _text(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value))[:_LONGEST_VALUE]

"""What a report or the dashboard knows of one run, which may still be going."""

import math
import re
from pathlib import Path
from typing import Any

from paceline.display.chart import Mark
from paceline.runs.folder import RunFolder
from paceline.runs.status import read_status
from paceline.tools.reports.logs import EventLog, MetricsLog


class RunData:
    """Each method reads only what has changed since it was last called."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.path = folder, folder.path
        self.metrics, self.events = MetricsLog(folder.metrics), EventLog(folder.events)
        self.config: dict[str, Any] = {}
        """Empty until `read_config`."""
        self.state: dict[str, Any] = {}
        """As `paceline.status` gives it."""
        self.changed_at = -math.inf
        self._config_changed_at = -math.inf

    def read_state(self) -> None:
        # A trainer that starts or ends changes the folder. One that is killed does not.
        if (changed_at := _changed_at(self.folder.root)) != self.changed_at or self.state["alive"]:
            self.state, self.changed_at = read_status(self.folder, may_wait=False), changed_at

    def read_config(self) -> None:
        if (changed_at := _changed_at(self.folder.config)) != self._config_changed_at:
            self.config, self._config_changed_at = self.folder.read_config(), changed_at

    def read_logs(self, blocks: int) -> bool:
        """Returns whether more is left."""
        return self.metrics.read(blocks) | self.events.read(blocks)

    @property
    def version(self) -> tuple[Any, ...]:
        """It changes whenever something that a report shows does."""
        logs = self.metrics.changes, self.events.changes
        return self.path, self.status, self._config_changed_at, *logs

    @property
    def status(self) -> str:
        return str(self.state["status"])

    @property
    def reason(self) -> str:
        return str(self.state["reason"] or "")

    @property
    def seed(self) -> Any:
        return self.config.get("seed")

    @property
    def marks(self) -> list[Mark]:
        return self.events.marks

    def last(self, key: str) -> float | None:
        return curve.last if (curve := self.metrics.curves.get(key)) else None

    def by_policy(self, key: str) -> dict[str, float]:
        """With several policies, each one's last value of a metric such as "eval/return_mean"."""
        prefix, slash, name = key.rpartition("/")
        pattern = re.compile(rf"{prefix}{slash}(?!eval/|info/)([^/]+)/{name}")
        return {
            found[1]: x.last
            for own, x in self.metrics.curves.items()
            if (found := pattern.fullmatch(own))
        }

    def total(self, key: str) -> float:
        """An estimate, until the whole file has been read."""
        curve = self.metrics.curves.get(key)
        return curve.total / self.metrics.share_read if curve else 0.0

    @property
    def updates_per_step(self) -> float | None:
        curve = self.metrics.curves.get("updates")
        return curve.last / curve.last_steps if curve and curve.last_steps else None

    @property
    def steps_per_second(self) -> float | None:
        curve = self.metrics.curves.get("seconds")
        return curve.last_steps / curve.last if curve and curve.last else None


def _changed_at(path: Path) -> float:
    return path.stat().st_mtime_ns

"""A run's trackers, from the first step to the upload of its agents."""

import math
import time
from collections.abc import Sequence

from paceline.core.events import Notify
from paceline.runs.sinks import Record
from paceline.runs.trackers.interface import TrackedRun
from paceline.runs.trackers.process import CLOSING_SECONDS
from paceline.runs.trackers.sink import TrackerSink
from paceline.training.build import RunContext
from paceline.training.monitor import Monitor
from paceline.training.policy_map import PolicyMap

_SECONDS_AFTER_A_SIGNAL = 10.0


class Trackers:
    def __init__(self, kinds: Sequence[str], notify: Notify) -> None:
        self.sinks = [TrackerSink(kind, notify) for kind in kinds]

    def open(self, run: RunContext) -> None:
        config, folder = run.config, run.folder
        name = folder.path.as_posix() if folder else f"{config.title} on {config.source.name}"
        for sink in self.sinks:
            sink.open(TrackedRun(run.counters.run_id, name, config.to_config()))

    def finish(
        self, run: RunContext, summary: Record, policy_map: PolicyMap | None, monitor: Monitor
    ) -> None:
        """The run is saved by now, so a tracker that is too slow loses only its own copy."""
        if not self.sinks:
            return
        agents = None if run.control.error or policy_map is None else policy_map.to_archive()
        sent = [sink.finish(summary, agents) for sink in self.sinks]
        seconds = _SECONDS_AFTER_A_SIGNAL if run.control.signals else CLOSING_SECONDS
        deadline = time.monotonic() + seconds
        for sink, future in zip(self.sinks, sent, strict=True):
            monitor.wait(sink.thread, future, math.inf, deadline)

    def close(self) -> None:
        for sink in self.sinks:
            sink.close()

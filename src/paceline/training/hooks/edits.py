"""Live edits of settings: those that wait, and the hook that applies them."""

import math
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from paceline.runs.edits import EditLog
from paceline.training.build import RunContext
from paceline.training.policy_map import PolicyMap
from paceline.training.task import Hook, LearnerTask


class Edit(NamedTuple):
    settings: Mapping[str, Any]
    report: int = -1
    """It applies once the caller is done with this report, counting from 1, so it repeats exactly.
    0 is before the first step, and -1 is at the next update."""
    request: str = ""
    """The name of its file, if it came from `paceline set`."""


class PendingEdits:
    """From the caller, from callbacks and from other processes. Thread-safe."""

    def __init__(self) -> None:
        self._edits: list[Edit] = []
        self._lock = threading.Lock()

    def add(self, edit: Edit) -> None:
        with self._lock:
            self._edits.append(edit)

    def take(self, acknowledgements: float) -> list[Edit]:
        """Those that are due, by report. Edits from other processes come last, and so win."""
        with self._lock:
            due = [x for x in self._edits if x.report < acknowledgements]
            self._edits = [x for x in self._edits if x.report >= acknowledgements]
        return sorted(due, key=lambda edit: (bool(edit.request), edit.report))


class EditHook(Hook):
    def __init__(self, run: RunContext, policy_map: PolicyMap, pending: PendingEdits) -> None:
        self._counters, self._policy_map, self._pending = run.counters, policy_map, pending
        has_several = len(policy_map.agents) > 1
        self._logs = {
            name: EditLog(agent.algorithm, run.logger.event, name if has_several else "")
            for name, agent in policy_map.learning.items()
        }

    def before_update(self, task: LearnerTask) -> None:
        self.apply(task.acknowledgements)

    def apply(self, acknowledgements: float = math.inf) -> None:
        # The empty edit logs whatever the user has set on an agent directly.
        for settings, _, request in (Edit({}), *self._pending.take(acknowledgements)):
            routed = self._policy_map.route(settings)
            for name, agent in self._policy_map.learning.items():
                if own := routed.get(name, {}):
                    agent.set(**own)
                self._logs[name].note(agent.algorithm, self._counters.steps, own, request)
            if request:
                self._counters.applied_requests.append(request)

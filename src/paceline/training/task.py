"""What the loop hands the learner after each iteration, and the hooks that run around it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from paceline.actors.collector import RolloutBatch
from paceline.actors.policy_snapshot import PolicySnapshot


class PolicyVersion(NamedTuple):
    snapshot: PolicySnapshot
    updates: Mapping[str, int]
    """For each learning policy, how many whole updates its weights have had."""


class UpdateRequest(NamedTuple):
    """One learning policy's part of a task."""

    steps: range
    """In that policy's own count."""
    begins_update: bool
    share: float
    """How much of an update to do."""


@dataclass
class LearnerTask:
    batch: RolloutBatch
    requests: Mapping[str, UpdateRequest]
    steps: range
    """The run's step count before and after the batch."""
    acted_with: PolicyVersion
    acknowledgements: int
    """`ReportQueue.acknowledgements` that the loop had waited for. It decides which edits apply."""
    ends_report: bool
    is_last: bool
    is_complete: bool
    """False for what was left over at a stop. Its steps are stored, for a resume to learn from."""
    ready_at: float | None = None
    """The learner's latest estimate of when it will be done, by `time.monotonic`."""

    @property
    def policy_steps(self) -> dict[str, int]:
        """Each learning policy's own count after the batch."""
        return {name: request.steps.stop for name, request in self.requests.items()}


class Hook:
    """Called on the learner's thread, when the agents are between two gradient steps."""

    def before_update(self, task: LearnerTask) -> None: ...

    def after_update(self, task: LearnerTask) -> None: ...


def crosses(steps: range, interval: int | None) -> bool:
    """Whether a multiple of `interval` lies after the start of `steps`, up to and with its end."""
    return interval is not None and steps.stop // interval > steps.start // interval

"""Runs trials on a job queue, stage by stage, as a scheduler decides."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from paceline.errors import RunError
from paceline.tools.sweeps.job import Job, JobOutcome
from paceline.tools.sweeps.queue import JobQueue
from paceline.tools.sweeps.schedulers import Scheduler, Status, TrialState


class StagedTrials(ABC):
    """A subclass says what a stage's jobs are, and stores `states` so that a kill loses nothing."""

    def __init__(self, scheduler: Scheduler, states: Sequence[TrialState]) -> None:
        self.scheduler, self.states = scheduler, states
        self._outcomes: dict[int, dict[str, JobOutcome | None]] = {}  # Of the running stages.

    @abstractmethod
    def folder(self, trial: int) -> Path: ...

    @abstractmethod
    def jobs(self, trial: int, milestone: float | None) -> list[Job]:
        """They continue from what is in the trial's folder, and pause at `milestone`."""

    @abstractmethod
    def judge(self, trial: int, outcomes: dict[str, JobOutcome]) -> tuple[Status, float | None]:
        """After a stage, from its jobs by name: "active" and a score, or how the trial ended."""

    @abstractmethod
    def save(self) -> None: ...

    @abstractmethod
    def report(self, trial: int, source: int | None = None) -> None:
        """The trial has ended or been pruned, or has copied `source`."""

    def run(self, queue: JobQueue) -> None:
        def on_end(job: Job, outcome: JobOutcome) -> None:
            trial = next(trial for trial, own in self._outcomes.items() if job.name in own)
            self._outcomes[trial][job.name] = outcome
            ended = {name: x for name, x in self._outcomes[trial].items() if x is not None}
            if len(ended) == len(self._outcomes[trial]):
                del self._outcomes[trial]
                self._record(trial, ended)
                queue.put_first(self._next_jobs())

        queue.run(self._next_jobs(), on_end)

    def _record(self, trial: int, outcomes: dict[str, JobOutcome]) -> None:
        state = self.states[trial]
        state.status, score = self.judge(trial, outcomes)
        if state.status == "active":
            state.scores.append(score)
        else:
            self.report(trial)

    def _next_jobs(self) -> list[Job]:
        active = [trial for trial, state in enumerate(self.states) if state.status == "active"]
        self.scheduler.decide(self.states)
        self.save()
        jobs = []
        for trial in active:
            if (source := self.states[trial].source) is not None:
                _replace_folder(self.folder(trial), self.folder(source))
                self.states[trial].source = None
                self.save()
                self.report(trial, source)
        for trial in active:
            if (state := self.states[trial]).status == "pruned":
                self.report(trial)
            elif not state.is_paused and trial not in self._outcomes:
                milestone = self.scheduler.milestone(len(state.scores))
                own = [
                    x._replace(is_staged=milestone is not None) for x in self.jobs(trial, milestone)
                ]
                self._outcomes[trial] = dict.fromkeys(job.name for job in own)
                jobs += own
        return jobs


def _replace_folder(target: Path, source: Path) -> None:
    """If a kill cuts this short, the resume does it again."""
    try:
        shutil.rmtree(target, ignore_errors=True)
        # Without its run.json the copy gets an id of its own, and so its own run in a tracker.
        shutil.copytree(source, target, ignore=shutil.ignore_patterns(".lock.*", "run.json"))
    except OSError as error:
        raise RunError(
            f"Cannot copy {source} to {target}: {error}. Mend that, and resume."
        ) from None

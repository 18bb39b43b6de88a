"""The evaluations during training, which are made in order on a thread of their own.

None is ever skipped, so that the best agent does not depend on the machine's speed. Those that
still wait are part of each checkpoint, and a resume makes them.
"""

from collections.abc import Mapping
from concurrent.futures import Future
from typing import NamedTuple

from paceline.data import seeds
from paceline.data.agent import Agent
from paceline.data.archive import Archive
from paceline.data.events import Event
from paceline.data.policy import Policy
from paceline.data.rows import Array
from paceline.errors import InputError, RunError
from paceline.runs import units
from paceline.runs.background import Background
from paceline.runs.journal import Journal, read_lines
from paceline.training.config import RunSettings
from paceline.training.evaluation import Evaluator, Trial
from paceline.training.roster import Roster
from paceline.training.saver import Saver

MAX_WAITING = 4
"""Each holds a copy of the agents. At this many, the learner waits."""


class _Waiting(NamedTuple):
    steps: int
    state: Archive
    made: Future[None]


class EvaluationQueue:
    def __init__(
        self,
        settings: RunSettings,
        evaluator: Evaluator,
        thread: Background,
        journal: Journal,
        saver: Saver | None,
    ) -> None:
        self._settings, self._evaluator, self._thread = settings, evaluator, thread
        self._journal, self._saver = journal, saver
        self._submitted: list[_Waiting] = []
        self._restored: dict[int, Archive] = {}
        self._has_warned = False

    @property
    def waiting(self) -> list[_Waiting]:
        """Oldest first, with the one under way and any that a stop has cut short."""
        return [x for x in self._submitted if not x.made.done() or x.made.exception()]

    @property
    def is_empty(self) -> bool:
        return not (self.waiting or self._restored)

    def add(self, roster: Roster, steps: int) -> Future[None] | None:
        """Evaluate the agents as they are now. If the queue is full, returns what to wait for."""
        self._submit(roster, roster.agents, roster.to_archive(), steps)
        if len(self._submitted) <= MAX_WAITING:
            return None
        if not self._has_warned:
            self._has_warned = True
            message = (
                "Evaluation is slower than training, which now waits for it. Raise eval_every, or "
                "lower eval_episodes."
            )
            self._journal.event(Event("bottleneck", message, "info"))
        return self._submitted[0].made

    def to_archive(self, steps: int) -> Archive:
        """For a checkpoint at `steps`, whose own agents serve for an evaluation at that step."""
        headers, arrays = {}, dict[str, Array]()
        for at, state, _ in self.waiting:
            headers[str(at)] = None if at == steps else state.header
            if at != steps:
                arrays |= {f"evaluations/{at}/{key}": x for key, x in state.arrays.items()}
        return Archive({"evaluations": headers}, arrays)

    def restore(self, checkpoint: Archive) -> None:
        """Takes those that were not made after the checkpoint was written."""
        folder, headers = self._journal.folder, checkpoint.header.get("evaluations", {})
        records = read_lines(folder.metrics) if folder and headers else []
        made = {record.get("steps") for record in records if "eval/return_mean" in record}
        self._restored = {
            int(at): Archive(header, checkpoint.within(f"evaluations/{at}/"))
            if header
            else checkpoint
            for at, header in headers.items()
            if int(at) not in made
        }

    def submit_restored(self, roster: Roster) -> None:
        for steps, state in self._restored.items():
            agents = roster.copies(state)
            self._submit(roster, agents, Roster.archive_of(agents), steps)
        self._restored = {}

    def _submit(
        self, roster: Roster, agents: Mapping[str, Agent], state: Archive, steps: int
    ) -> None:
        policies = {name: agent.policy() for name, agent in agents.items()}
        made = self._thread.submit(
            "evaluating", lambda: self._evaluate(roster, policies, state, steps)
        )
        self._submitted = [*self.waiting, _Waiting(steps, state, made)]

    def _evaluate(
        self, roster: Roster, policies: Mapping[str, Policy], state: Archive, steps: int
    ) -> None:
        settings = self._settings
        seed = seeds.derive(settings.seed, "evaluation") % 2**30
        trial = Trial(settings.eval_episodes, seed, True, settings.eval_max_steps)
        try:
            result = self._evaluator.play(roster.agents, policies, roster.frozen, trial)
        except (InputError, RunError) as error:
            self._evaluator.close()
            self._journal.event(Event("evaluation_failed", f"Evaluation failed. {error}"))
            return
        score = result.return_mean
        metrics = {roster.key(k, "return_mean"): x.return_mean for k, x in result.policies.items()}
        metrics |= {"return_mean": score, "return_std": result.return_std, "capped": result.capped}

        def log() -> None:
            self._journal.metrics(steps, {f"eval/{key}": x for key, x in metrics.items()})
            self._journal.say(f"Evaluation at step {steps:,}: return {units.number(score)}")

        if self._saver is None:
            log()
            return
        if settings.self_play is None and self._saver.is_best(score):
            self._saver.save_best(state, score, steps, "evaluation")
        # Its line in metrics.jsonl marks it as made, so that must follow the best agent's file.
        self._saver.after_writes(log)

"""The hook that evaluates the agents during training, in order, on a thread of its own.

No evaluation is skipped, so that the best agent does not depend on the machine's speed. Those that
still wait are part of each checkpoint, and a resume makes them.
"""

import contextlib
from collections.abc import Mapping
from concurrent.futures import Future
from typing import NamedTuple

from paceline.actors.evaluator import EvaluationRequest, Evaluator
from paceline.agents.agent import Agent
from paceline.core import seeds
from paceline.core.archive import Archive
from paceline.core.events import Event
from paceline.core.policy import Policy
from paceline.core.rows import Array
from paceline.display import units
from paceline.errors import InputError, RunError
from paceline.runs.lines import read_lines
from paceline.runs.saver import Saver
from paceline.training.build import RunContext
from paceline.training.policy_map import PolicyMap, archive_of
from paceline.training.task import Hook, LearnerTask, crosses
from paceline.workers.faults import Halted

MAX_WAITING = 4
"""Each holds a copy of the agents. With more than this, the learner waits."""


class _Waiting(NamedTuple):
    steps: int
    state: Archive
    made: Future[None]


class EvaluationHook(Hook):
    def __init__(
        self, run: RunContext, policy_map: PolicyMap, evaluator: Evaluator, saver: Saver | None
    ) -> None:
        self._run, self._settings, self._policy_map = run, run.config.settings, policy_map
        self._evaluator, self._saver = evaluator, saver
        self._submitted: list[_Waiting] = []

    @property
    def waiting(self) -> list[_Waiting]:
        """Oldest first, with the one under way and any that a stop has cut short."""
        return [x for x in self._submitted if not x.made.done() or x.made.exception()]

    def after_update(self, task: LearnerTask) -> None:
        every, counters = self._settings.eval_every, self._run.counters
        is_due = task.is_last or counters.stopped_by or crosses(task.steps, every)
        if every and task.is_complete and is_due:
            self._submit(self._policy_map.agents, counters.steps)
            if len(self._submitted) > MAX_WAITING:
                self._wait_for_oldest()

    def to_archive(self) -> Archive:
        """An evaluation of the current step needs no copy: the checkpoint's own agents serve."""
        headers, arrays, now = {}, dict[str, Array](), self._run.counters.steps
        for steps, state, _ in self.waiting:
            headers[str(steps)] = None if steps == now else state.header
            if steps != now:
                arrays |= {f"evaluations/{steps}/{key}": x for key, x in state.arrays.items()}
        return Archive({"evaluations": headers}, arrays)

    def restore(self, checkpoint: Archive) -> None:
        """Start those that were not made after the checkpoint was written."""
        folder, headers = self._run.folder, checkpoint.header.get("evaluations", {})
        records = read_lines(folder.metrics) if folder and headers else []
        made = {record.get("steps") for record in records if "eval/return_mean" in record}
        for steps, header in headers.items():
            if int(steps) not in made:
                own = Archive(header, checkpoint.within(f"evaluations/{steps}/"))
                self._submit(self._policy_map.copies(own if header else checkpoint), int(steps))

    def _submit(self, agents: Mapping[str, Agent], steps: int) -> None:
        policies, state = {name: x.policy() for name, x in agents.items()}, archive_of(agents)
        thread = self._evaluator.thread
        made = thread.submit("evaluating", lambda: self._evaluate(policies, state, steps))
        self._submitted = [*self.waiting, _Waiting(steps, state, made)]

    def _wait_for_oldest(self) -> None:
        message = "Training now waits for evaluation. Raise eval_every, or lower eval_episodes."
        self._run.logger.event(Event("bottleneck", message, "info", once=True))
        self._run.learner_thread.begin("waiting for an evaluation", is_timed=False)
        with contextlib.suppress(Halted):
            self._run.control.result(self._submitted[0].made)
        self._run.learner_thread.begin("learning")

    def _evaluate(self, policies: Mapping[str, Policy], state: Archive, steps: int) -> None:
        settings, policy_map, logger = self._settings, self._policy_map, self._run.logger
        seed = seeds.derive(settings.seed, "evaluation") % 2**30
        request = EvaluationRequest(
            episodes=settings.eval_episodes, seed=seed, max_steps=settings.eval_max_steps
        )
        try:
            result = self._evaluator.play(policy_map.agents, policies, policy_map.frozen, request)
        except (InputError, RunError) as error:
            self._evaluator.close()
            self._run.warn("evaluation_failed", f"Evaluation failed. {error}")
            return
        score, own = result.return_mean, result.policies.items()
        metrics = {policy_map.key(name, "return_mean"): x.return_mean for name, x in own}
        metrics |= {"return_mean": score, "return_std": result.return_std, "capped": result.capped}

        def log() -> None:
            logger.metrics(steps, {f"eval/{key}": x for key, x in metrics.items()})
            logger.info(f"Evaluation at step {steps:,}: return {units.number(score)}")

        if self._saver is None:
            log()
            return
        if settings.self_play is None and self._saver.is_best(score):
            self._saver.save_best(state, score, steps, "evaluation")
        # Its line in metrics.jsonl marks it as made, so that must follow the best agent's file.
        self._saver.after_writes(log)

"""The hook that evaluates the agents during training, in order, on a thread of its own.

No evaluation is skipped, so that the best agent does not depend on the machine's speed. Those that
still wait are part of each checkpoint, and a resume makes them.

Step counts alone decide which report carries a result: the first that comes half of `eval_every`
later. Training goes on in the meantime, and then waits for the result if it must.
"""

import contextlib
import dataclasses
import io
from collections.abc import Mapping
from concurrent.futures import Future
from typing import NamedTuple

from paceline.actors.evaluator import Evaluation, EvaluationRequest, Evaluator
from paceline.agents.agent import Agent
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

Result = Future[Evaluation | None]
"""None if the evaluation failed."""


class _Waiting(NamedTuple):
    steps: int
    state: Archive
    made: Result


class EvaluationHook(Hook):
    def __init__(
        self, run: RunContext, policy_map: PolicyMap, evaluator: Evaluator, saver: Saver | None
    ) -> None:
        self._run, self._settings, self._policy_map = run, run.config.settings, policy_map
        self._evaluator, self._saver = evaluator, saver
        self._submitted: list[_Waiting] = []
        self._unreported: dict[int, Result] = {}  # By step, oldest first.
        self._latest_step = -1

    @property
    def waiting(self) -> list[_Waiting]:
        """Oldest first, with the one under way and any that a stop has cut short."""
        return [x for x in self._submitted if not x.made.done() or x.made.exception()]

    def after_update(self, task: LearnerTask) -> None:
        if task.is_complete and (task.is_last or crosses(task.steps, self._settings.eval_every)):
            self.evaluate_now()

    def evaluate_now(self) -> None:
        """Begin an evaluation of the current step, unless it has one."""
        if self._settings.eval_every and self._latest_step < self._run.counters.steps:
            self._submit(self._policy_map.agents, self._run.counters.steps)
            if len(self._submitted) > MAX_WAITING:
                self._wait_for(self._submitted[0].made)

    def take_due(self, is_last_report: bool) -> list[Evaluation]:
        """For the report of the current step. Under `realtime`, only the last report waits."""
        newest = self._run.counters.steps - max(1, (self._settings.eval_every or 0) // 2)
        due = [steps for steps in self._unreported if is_last_report or steps <= newest]
        if due and (is_last_report or self._settings.pace != "realtime"):
            self._wait_for(self._unreported[due[-1]], is_expected=is_last_report)
        return self._take(due)

    def take_made(self) -> list[Evaluation]:
        """Those that no report has carried, without any wait."""
        return self._take(list(self._unreported))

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
        for steps, header in sorted(headers.items(), key=lambda item: int(item[0])):
            if int(steps) not in made:
                own = Archive(header, checkpoint.within(f"evaluations/{steps}/"))
                self._submit(self._policy_map.copies(own if header else checkpoint), int(steps))

    def _submit(self, agents: Mapping[str, Agent], steps: int) -> None:
        policies, state = {name: x.policy() for name, x in agents.items()}, archive_of(agents)
        thread = self._evaluator.thread
        made = thread.submit("evaluating", lambda: self._evaluate(policies, state, steps))
        self._submitted = [*self.waiting, _Waiting(steps, state, made)]
        self._unreported[steps], self._latest_step = made, steps

    def _take(self, steps: list[int]) -> list[Evaluation]:
        done = [self._unreported.pop(x) for x in steps if self._unreported[x].done()]
        return [result for x in done if not x.exception() and (result := x.result())]

    def _wait_for(self, result: Result, is_expected: bool = False) -> None:
        if result.done():
            return
        if not is_expected:
            message = "Training now waits for evaluation. Raise eval_every, or lower eval_episodes."
            self._run.logger.event(Event("bottleneck", message, "info", once=True))
        self._run.learner_thread.begin("waiting for an evaluation", is_timed=False)
        with contextlib.suppress(Halted):
            self._run.control.result(result)
        self._run.learner_thread.begin("learning")

    def _evaluate(
        self, policies: Mapping[str, Policy], state: Archive, steps: int
    ) -> Evaluation | None:
        try:
            result = dataclasses.replace(self._play(policies, steps), steps=steps)
        except (InputError, RunError) as error:
            self._evaluator.close()
            self._run.warn("evaluation_failed", f"Evaluation failed. {error}")
            return None

        def log() -> None:
            own = {name: x.return_mean for name, x in result.policies.items()}
            scores = units.scores(result.return_mean, own, result.success_rate)
            self._run.logger.metrics(steps, result.metrics)
            self._run.logger.info(f"Evaluation at step {steps:,}: {scores}")

        if self._saver is None:
            log()
            return result
        if self._settings.self_play is None and self._saver.is_best(result.return_mean):
            self._saver.save_best(state, result.return_mean, steps, "evaluation")
        # Its line in metrics.jsonl marks it as made, so that must follow the best agent's file.
        self._saver.after_writes(log)
        return result

    def _play(self, policies: Mapping[str, Policy], steps: int) -> Evaluation:
        settings, policy_map = self._settings, self._policy_map
        request = EvaluationRequest(
            episodes=settings.eval_episodes,
            seed=settings.eval_seed,
            max_steps=settings.eval_max_steps,
        )
        arguments = policy_map.agents, policies, policy_map.frozen, request
        if settings.eval_video is None:
            return self._evaluator.play(*arguments)
        from paceline.runs.video import Video

        suffix, file = f".{settings.eval_video}", io.BytesIO()
        with contextlib.closing(Video(file, suffix)) as video:
            result = self._evaluator.play(*arguments, on_message=video.add)
        self._run.logger.video(steps, suffix, file.getvalue())
        return result

"""What surrounds each update: edits, episode counts, reports, checkpoints and evaluations."""

from collections.abc import Callable
from concurrent.futures import Future

from paceline.data import seeds
from paceline.data.events import Event
from paceline.data.tally import MAX_KEYS, Tally
from paceline.errors import InputError, RunError
from paceline.runs import units
from paceline.runs.background import Background
from paceline.runs.edits import EditLog
from paceline.runs.journal import Journal
from paceline.training.callbacks import Callbacks
from paceline.training.config import RunSettings
from paceline.training.control import Control, Edits, Report
from paceline.training.episodes import RECENT
from paceline.training.evaluation import Evaluator
from paceline.training.learner import Job, Learner
from paceline.training.ledger import Ledger
from paceline.training.loop import crosses
from paceline.training.saver import Saver


class Bookkeeper:
    """`before` and `after` run on the learner's thread, with the agent at rest, and never wait."""

    def __init__(
        self,
        settings: RunSettings,
        learner: Learner,
        ledger: Ledger,
        *,
        control: Control,
        journal: Journal,
        saver: Saver | None,
        evaluator: Evaluator,
        evaluation_thread: Background,
        time_spent: Callable[[], dict[str, float]],
        callbacks: Callbacks,
    ) -> None:
        self._settings, self._learner, self._ledger = settings, learner, ledger
        self._control, self._journal, self._saver = control, journal, saver
        self._evaluator, self._evaluation_thread = evaluator, evaluation_thread
        self._time_spent, self._callbacks = time_spent, callbacks
        self._edit_log = EditLog(learner.agent.algorithm, journal.event)
        self._info, self._has_warned_of_keys = Tally(), False
        self._reported = self._counters()
        self._last_evaluation: Future[None] | None = None

    @property
    def owes_evaluation(self) -> bool:
        last = self._last_evaluation
        return last is not None and (not last.done() or last.exception() is not None)

    def before(self, job: Job) -> None:
        self.apply(job.edits)
        while self._control.requests:
            name, settings = self._control.requests.popleft()
            self.apply(settings, name)
            self._ledger.edits.append(name)

    def apply(self, edits: Edits, request: str = "") -> None:
        if edits:
            self._learner.agent.set(**edits)
        self._edit_log.note(self._learner.agent.algorithm, edits, request)

    def after(self, job: Job) -> None:
        self._ledger.steps = job.stop
        self._callbacks.episodes(self._ledger.episodes.add(job.segment.rows, job.start))
        self._info.merge(job.info)
        if not job.is_complete:
            return
        is_last = job.stop >= (self._settings.steps or job.stop + 1)
        if job.ends_report:
            self._report()
        if self._settings.eval_every and (
            is_last or crosses(job.start, job.stop, self._settings.eval_every)
        ):
            self._evaluate()
        interval_ended = crosses(job.start, job.stop, self._settings.checkpoint_every)
        if self._saver is not None and not is_last and self._saver.is_due(interval_ended):
            self._saver.save(self._learner.agent, self._learner.buffer, self._ledger)

    def _report(self) -> None:
        ledger, agent, episodes = self._ledger, self._learner.agent, self._ledger.episodes
        before, now = self._reported, self._counters()
        since, self._reported = {key: now[key] - before[key] for key in now}, now
        info = self._info.take_means()
        if len(info) >= MAX_KEYS and not self._has_warned_of_keys:
            self._has_warned_of_keys = True
            message = f"info has over {MAX_KEYS} numeric keys. Each report keeps the first ones."
            self._journal.event(Event("info_keys", message))
        metrics = {
            **self._learner.settings,
            "updates": agent.updates,
            "episodes": episodes.count,
            "seconds": ledger.seconds,
            "return_mean": episodes.return_mean,
            "length_mean": episodes.length_mean,
            "steps_per_second": since["steps"] / since["seconds"],
            "updates_per_step": since["updates"] / since["steps"],
            **self._learner.metrics.take_means(),
            **{key: value for key, value in since.items() if key.startswith("time/")},
            **{f"info/{key}": value for key, value in info.items()},
        }
        self._journal.metrics(ledger.steps, metrics)
        score = episodes.return_mean
        # The first episodes to end are the shortest, which is no fair sample.
        is_judge = not self._settings.eval_every and episodes.count > RECENT + (
            self._settings.envs or 1
        )
        if self._saver and is_judge and self._saver.is_best(score):
            self._saver.save_best(agent.to_archive(), score, ledger.steps, "training")
        counts = ledger.steps, agent.updates, episodes.count
        self._callbacks.report(Report(ledger.run_id, *counts, score, now["seconds"], metrics))

    def _evaluate(self) -> None:
        """None is ever skipped, so that the best agent does not depend on the machine's speed."""
        agent, settings, steps = self._learner.agent, self._settings, self._ledger.steps
        policy, state = agent.policy(), agent.to_archive()
        seed = seeds.derive(settings.seed, "evaluation") % 2**30

        def evaluate() -> None:
            try:
                result = self._evaluator.play(
                    agent, policy, settings.eval_episodes, seed, True, settings.eval_max_steps
                )
            except (InputError, RunError) as error:
                self._evaluator.close()
                self._journal.event(Event("evaluation_failed", f"Evaluation failed. {error}"))
                return
            score = result.return_mean
            metrics = {
                "return_mean": score,
                "return_std": result.return_std,
                "capped": result.capped,
            }
            self._journal.metrics(steps, {f"eval/{key}": x for key, x in metrics.items()})
            self._journal.say(f"Evaluation at step {steps:,}: return {units.number(score)}")
            if self._saver is not None and self._saver.is_best(score):
                self._saver.save_best(state, score, steps, "evaluation")

        self._last_evaluation = self._evaluation_thread.submit("evaluating", evaluate)

    def _counters(self) -> dict[str, float]:
        spent = {f"time/{key}_s": seconds for key, seconds in self._time_spent().items()}
        counts = {"steps": self._ledger.steps, "updates": self._learner.agent.updates}
        return {"seconds": self._ledger.seconds, **counts, **spent}

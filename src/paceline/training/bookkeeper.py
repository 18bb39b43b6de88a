"""What surrounds each update: edits, episode counts, reports, checkpoints and evaluations."""

import contextlib
import math
import time
from collections.abc import Callable
from concurrent.futures import Future

from paceline.data.archive import Archive
from paceline.data.events import Event
from paceline.data.tally import MAX_KEYS, Tally
from paceline.runs import divergence
from paceline.runs.background import Background
from paceline.runs.edits import EditLog
from paceline.runs.journal import Journal
from paceline.training import conditions
from paceline.training.callbacks import Callbacks
from paceline.training.config import RunSettings
from paceline.training.control import Control, Edits, Report
from paceline.training.director import Director
from paceline.training.episodes import RECENT
from paceline.training.evaluation_queue import EvaluationQueue
from paceline.training.intervals import crosses
from paceline.training.learner import Job, Learner
from paceline.training.ledger import Ledger
from paceline.training.saver import Saver
from paceline.workers.faults import Halted

_REMEMBERING_SHARE = 0.005  # Of the time, on average over this long:
_REMEMBERING_CREDIT_SECONDS = 10.0


class Bookkeeper:
    """`before` and `after` run on the learner's thread, between updates."""

    def __init__(
        self,
        settings: RunSettings,
        learner: Learner,
        ledger: Ledger,
        *,
        control: Control,
        journal: Journal,
        director: Director,
        saver: Saver | None,
        evaluations: EvaluationQueue,
        thread: Background,
        time_spent: Callable[[], dict[str, float]],
        callbacks: Callbacks,
    ) -> None:
        self._settings, self._learner, self._ledger = settings, learner, ledger
        self._control, self._journal, self._saver = control, journal, saver
        self._evaluations, self._thread = evaluations, thread
        self._time_spent, self._callbacks, self._director = time_spent, callbacks, director
        self._roster = roster = learner.roster
        self._edit_logs = {
            name: EditLog(agent.algorithm, journal.event, name * (len(roster.agents) > 1))
            for name, agent in roster.learning.items()
        }
        self._info, self._has_warned_of_keys = Tally(), False
        self._reported = self._counters()
        self._first_state = self._earlier_state = self._state() if saver else Archive({}, {})
        self._remember_at = -math.inf

    def before(self, job: Job) -> None:
        self.apply(job.edits)
        while self._control.requests:
            name, settings = self._control.requests.popleft()
            self.apply(settings, name)
            self._ledger.edits.append(name)

    def apply(self, edits: Edits, request: str = "") -> None:
        routed = self._roster.route(edits)
        for name, agent in self._roster.learning.items():
            if name in routed:
                agent.set(**routed[name])
            self._edit_logs[name].note(
                agent.algorithm, self._ledger.steps, routed.get(name, ()), request
            )

    def save(self) -> Future[str | None]:
        self._earlier_state = self._state()
        return self._save(self._earlier_state)

    def save_earlier(self) -> Future[str | None]:
        """From any thread, while the agents are in the middle of an update."""
        return self._save(self._earlier_state)

    def roll_back(self) -> Future[str | None]:
        assert self._saver is not None
        return self._saver.roll_back(self._first_state)

    def after(self, job: Job) -> None:
        counts = {name: order.steps.stop for name, order in job.orders.items()}
        episodes = self._ledger.add(job.segments, counts)
        self._callbacks.episodes(episodes)
        self._director.observe(job, episodes)
        self._info.merge(job.info)
        if not job.is_complete:
            return
        if job.ends_report:
            self._report()
        is_last = job.is_last or bool(self._ledger.stopped_by)
        if self._settings.eval_every and (
            is_last or crosses(job.start, job.stop, self._settings.eval_every)
        ):
            self._evaluate()
        interval_ended = crosses(job.start, job.stop, self._settings.checkpoint_every)
        if self._journal.folder is not None and (interval_ended or is_last):
            for name, lane in self._learner.lanes.items():
                pictures = lane.agent.pictures(lane.buffer).items()
                self._journal.pictures(
                    job.stop, {self._roster.key(name, k): x for k, x in pictures}
                )
        if self._saver is not None and not is_last:
            if self._saver.is_due(interval_ended):
                self.save()
            self._remember_state()

    def _report(self) -> None:
        ledger, episodes = self._ledger, self._ledger.episodes
        before, now = self._reported, self._counters()
        since, self._reported = {key: now[key] - before[key] for key in now}, now
        info = self._info.take_means()
        if len(info) >= MAX_KEYS and not self._has_warned_of_keys:
            self._has_warned_of_keys = True
            message = f"info has over {MAX_KEYS} numeric keys. Each report keeps the first ones."
            self._journal.event(Event("info_keys", message))
        metrics = {
            **self._policy_metrics(since),
            "updates": self._roster.updates,
            "episodes": episodes.count,
            "seconds": ledger.seconds,
            "return_mean": episodes.return_mean,
            "length_mean": episodes.length_mean,
            "steps_per_second": since["steps"] / since["seconds"],
            "updates_per_step": since["updates"] / since["steps"],
            **self._director.metrics(),
            **{key: value for key, value in since.items() if key.startswith("time/")},
            **{f"info/{key}": value for key, value in info.items()},
        }
        metrics.pop("steps", None)
        self._journal.metrics(ledger.steps, metrics)
        if (league := self._director.league) is not None:
            if len(league.elo) == 1:  # Else one side's gain is the other's loss.
                self._judge(max(league.elo.values()), "elo", ledger.steps)
        # The first episodes to end are the shortest, which is no fair sample.
        elif not self._settings.eval_every and episodes.count > RECENT + (self._settings.envs or 1):
            self._judge(episodes.return_mean, "training", ledger.steps)
        counts = ledger.steps, self._roster.updates, episodes.count
        report = Report(ledger.run_id, *counts, episodes.return_mean, now["seconds"], metrics)
        if met := conditions.first_met(self._settings.stop, metrics | {"steps": ledger.steps}):
            # What has been collected meanwhile is dropped, so that the end repeats exactly.
            ledger.stopped_by, self._learner.has_finished = met, True
        self._callbacks.report(report, self._roster.to_archive())

    def _policy_metrics(self, since: dict[str, float]) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name, own in self._ledger.policy_figures(self._roster.agents).items():
            if (lane := self._learner.lanes.get(name)) is not None:
                own |= lane.settings | lane.metrics.take_means() | {"updates": lane.agent.updates}
                own["updates_per_step"] = since[f"updates/{name}"] / max(1, since[f"steps/{name}"])
            metrics |= {self._roster.key(name, key): value for key, value in own.items()}
        return metrics

    def _judge(self, score: float, judged_by: str, steps: int) -> None:
        if self._saver is not None and self._saver.is_best(score):
            state = self._roster.to_archive()
            if not divergence.has_diverged(state):  # The score was earned by earlier weights.
                self._saver.save_best(state, score, steps, judged_by)

    def _evaluate(self) -> None:
        if oldest := self._evaluations.add(self._roster, self._ledger.steps):
            self._thread.begin("waiting for an evaluation", is_timed=False)
            with contextlib.suppress(Halted):
                self._control.result(oldest)
            self._thread.begin("learning")

    def _state(self) -> Archive:
        """All of a checkpoint but the replay."""
        state = self._roster.to_archive().joined(self._director.to_archive())
        state.header["run"] = self._ledger.to_json()
        return state.joined(self._evaluations.to_archive(self._ledger.steps))

    def _save(self, state: Archive) -> Future[str | None]:
        assert self._saver is not None
        return self._saver.save(
            state, self._learner.replays() if self._settings.save_replay else {}
        )

    def _remember_state(self) -> None:
        """For `save_earlier`: after every update, unless that would slow the run."""
        began = time.monotonic()
        if began >= self._remember_at:
            self._earlier_state = self._state()
            cost = (time.monotonic() - began) / _REMEMBERING_SHARE
            self._remember_at = max(self._remember_at, began - _REMEMBERING_CREDIT_SECONDS) + cost

    def _counters(self) -> dict[str, float]:
        counters = {f"time/{key}_s": seconds for key, seconds in self._time_spent().items()}
        for name, agent in self._roster.learning.items():
            counters[f"steps/{name}"] = self._ledger.policy_steps.get(name, 0)
            counters[f"updates/{name}"] = agent.updates
        counts = {"steps": self._ledger.steps, "updates": self._roster.updates}
        return {"seconds": self._ledger.seconds, **counts, **counters}

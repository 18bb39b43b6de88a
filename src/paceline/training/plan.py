"""`plan`: times the real env and the real update for a few seconds, and predicts the run."""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil

from paceline.data.rows import Segment
from paceline.errors import InputError
from paceline.nets import runtime
from paceline.runs import console, units
from paceline.runs.background import Background
from paceline.runs.folder import StrPath
from paceline.training import demos, forecast, preparation
from paceline.training.collector import Collector
from paceline.training.director import Director
from paceline.training.errand import Errand
from paceline.training.lane import Lane
from paceline.training.learner import Learner
from paceline.training.loop import Loop
from paceline.training.recipe import Algo, Recipe
from paceline.training.resolving import resolve
from paceline.training.roster import Roster
from paceline.workers import system
from paceline.workers.faults import Halted
from paceline.workers.pool import Pool

_SAMPLE_SECONDS = 1.5
_FEWEST_SEGMENTS = 8
_LARGE_UPDATE = 0.002
# A new process would have to import all this too. The bound is for programs that did other things.
_IMPORT_SECONDS = min(time.process_time(), 3.0)


@dataclass(frozen=True)
class Plan:
    steps: int | None
    warmup_steps: int
    steps_per_second_in_warmup: float
    steps_per_second: float
    """Once learning has begun."""
    seconds: float
    """For the whole run, start-up included, and evaluation not."""
    memory_bytes: int
    bottleneck: str
    """"env" or "learner"."""
    workers: int
    """The suggested number."""
    advice: list[str]

    def __str__(self) -> str:
        rate = f"{units.number(self.steps_per_second)} steps/s"
        if self.warmup_steps:
            warming = units.number(self.steps_per_second_in_warmup)
            rate = f"{warming} steps/s during warm-up ({self.warmup_steps:,} steps), then {rate}"
        lines = {
            "Speed": rate,
            "Time": units.duration(self.seconds)
            + (f" for {self.steps:,} steps" if self.steps else ""),
            "Memory": units.size(self.memory_bytes),
            "Bottleneck": f"the {self.bottleneck}",
            "Workers": f"{self.workers} suggested",
        }
        return "\n".join([*(f"{key:<11} {text}" for key, text in lines.items()), *self.advice])


def plan(
    env: Any = None,
    algo: Algo = None,
    *,
    config: StrPath | None = None,
    **settings: Any,
) -> Plan:
    """Predict what `train` would do with the same arguments. Nothing is written."""
    began = time.monotonic() - _IMPORT_SECONDS
    recipe = resolve(env, algo, settings, config)
    if recipe.settings.offline:
        raise InputError(
            "plan weighs the env against the learner, and an offline run has only the learner. "
            "Start it: its progress line soon has the time left."
        )
    if recipe.settings.cluster:
        raise InputError("plan times this machine alone. Leave out cluster.")
    errand = Errand(recipe.settings)
    pool = Pool(recipe.source, recipe.envs, recipe.workers, 0, errand.supervision)
    return errand.run(lambda: Rehearsal(recipe, pool, errand, began).predict(), close=pool.close)


class Rehearsal:
    def __init__(self, recipe: Recipe, pool: Pool, errand: Errand, began: float) -> None:
        self._recipe, self._pool, self._errand = recipe, pool, errand
        runtime.start(recipe.settings.threads, recipe.settings.device)
        errand.thread.begin("starting the envs", is_timed=False)
        director = Director(recipe.settings, errand.journal.event)
        pool.announce(director.curriculum.samplers)
        pool.start()
        pool.wait()
        errand.thread.begin("compiling")
        self._roster = roster = Roster.new(recipe, pool.description.specs, console.warn)
        director.begin(roster, pool.description, {})
        self._lanes: dict[str, Lane] = {}
        for name, agent in roster.learning.items():
            buffer = preparation.buffer_for(agent, recipe)
            demos.supply(recipe, agent, demos.read(recipe, name, agent.spec), buffer)
            self._lanes[name] = Lane(agent, buffer, preparation.rehearse_learning(agent.twin()))
        self._lineup = director.lineup({name: x.policy() for name, x in roster.agents.items()})
        memories = {name: agent.memory for name, agent in roster.agents.items()}
        for name, spec in pool.description.specs.items():
            policy = self._lineup.policies[name]
            preparation.rehearse_acting(policy, spec, memories[name], recipe.envs, False)
        self._startup, self._director = time.monotonic() - began, director
        self._collector = Collector(pool, memories, self._lineup, 0, errand.thread)

    def predict(self) -> Plan:
        recipe, settings, cadence = self._recipe, self._recipe.settings, self._roster.cadence
        cpu_before, began = self._workers_cpu(), time.monotonic()
        collecting = self._time(self._collect())
        busy_cores = (self._workers_cpu() - cpu_before) / (time.monotonic() - began)
        env_share = self._collector.seconds["env"] / sum(self._collector.seconds.values())
        sample = self._collector.cut().segments
        learning = self._time_learning(sample)
        longest = [
            x.cadence.segment_steps * len(self._lanes) for x in self._roster.learning.values()
        ]
        affordable = int(2 * _SAMPLE_SECONDS / max(collecting, learning))
        if affordable >= _FEWEST_SEGMENTS * max(*longest, recipe.envs):
            per_step = self._time_loop(affordable)
        else:
            costs = forecast.Costs(collecting, learning, *self._time_both(sample))
            per_step = costs.per_step(settings.pace)

        seconds = settings.max_time or math.inf
        if (length := self._roster.length) is not None:
            training = forecast.seconds_between(0, length, cadence, collecting, per_step)
            seconds = min(seconds, self._startup + training)
        round_seconds = collecting * env_share * recipe.envs
        workers = self._suggest_workers(round_seconds, busy_cores / env_share)
        is_learner = learning > collecting
        advice = [
            forecast.learner_advice(recipe)
            if is_learner
            else forecast.env_advice(recipe, round_seconds)
        ]
        cores = system.usable_cores()
        if (
            is_learner
            and learning / cadence.updates_per_step > _LARGE_UPDATE
            and cores > settings.threads
        ):
            advice.append(
                f"threads={cores} would let the learner use every core. It changes the last bits "
                "of the result."
            )
        return Plan(
            steps=length if seconds != settings.max_time else int(seconds / per_step),
            warmup_steps=cadence.warmup_steps,
            steps_per_second_in_warmup=1 / collecting,
            steps_per_second=1 / per_step,
            seconds=seconds,
            memory_bytes=self._memory(),
            bottleneck="learner" if is_learner else "env",
            workers=recipe.workers if is_learner else workers,
            advice=advice,
        )

    def _collect(self) -> Iterator[float]:
        """Yields the steps that each piece of work was worth, as `_learn` does."""
        longest = math.ceil(self._roster.cadence.segment_steps / self._recipe.envs)
        while True:
            before = self._collector.steps
            self._collector.play(
                self._lineup, min(longest, self._collector.most_rounds(self._lineup))
            )
            yield self._collector.steps - before

    def _learn(self, lane: Lane, sample: Segment) -> Iterator[float]:
        """Updates of the real size, on `sample` repeated as often as that takes."""
        agent, cadence = lane.agent, lane.agent.cadence
        length = max(cadence.segment_steps, self._recipe.envs)
        segment = preparation.blank_segment(agent.spec, agent.memory, length)
        for name in agent.spec.inputs if len(sample.rows) else ():
            segment.rows[name] = sample.rows[name][np.arange(length + 1) % len(sample.rows)]
        while True:
            lane.buffer.extend(segment)
            agent.policy()
            for progress in agent.advance(
                lane.buffer, max(1, round(length * cadence.updates_per_step))
            ):
                if progress.updates:
                    yield progress.updates / cadence.updates_per_step

    def _time_learning(self, sample: Mapping[str, Segment]) -> float:
        """Seconds for each of the run's steps."""
        shares = self._roster.shares
        return sum(
            shares[k] * self._time(self._learn(x, sample[k])) for k, x in self._lanes.items()
        )

    def _time(self, work: Iterator[float]) -> float:
        """Seconds for each step."""
        next(work)
        steps, began = 0.0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < _SAMPLE_SECONDS or not steps:
            if self._errand.control.halt.is_set():
                raise Halted
            steps += next(work)
        return elapsed / steps

    def _time_loop(self, steps: int) -> float:
        """Seconds for each step of the real loop, where its segments are short enough to time."""
        control, roster = self._errand.control, self._roster
        settings = self._recipe.settings.model_copy(update={"report_every": None})
        for lane in self._lanes.values():
            lane.buffer.steps += lane.agent.cadence.warmup_steps
            lane.buffer.skip_new()
        with contextlib.closing(Background("learner", control.fail)) as thread:
            learner = Learner(
                roster, self._lanes, self._director.lineup, thread, control, settings.pace
            )
            loop = Loop(
                settings,
                {},
                lambda counts: steps - sum(counts.values()),
                self._collector,
                learner,
                control,
                self._errand.thread,
            )
            control.go_ahead()
            began = time.perf_counter()
            loop.run()
            if settings.pace != "realtime":
                control.result(thread.drained())
            return (time.perf_counter() - began) / loop.steps

    def _time_both(self, sample: Mapping[str, Segment]) -> tuple[float, float]:
        """Seconds for each step of collecting and of learning, while the other is going on."""
        with contextlib.closing(Background("learner", self._errand.control.fail)) as thread:
            learning = thread.submit("learning", lambda: self._time_learning(sample))
            collecting = self._time(self._collect())
            self._errand.thread.begin("waiting for the learner")
            return collecting, self._errand.control.result(learning)

    def _suggest_workers(self, round_seconds: float, busy_cores: float) -> int:
        recipe = self._recipe
        if round_seconds < forecast.SLOW_ROUND:
            return recipe.workers
        mostly_waits = busy_cores < 0.5 * min(max(1, recipe.workers), system.usable_cores())
        return recipe.envs if mostly_waits else min(recipe.envs, system.usable_cores())

    def _processes(self) -> list[psutil.Process]:
        return [psutil.Process(w["pid"]) for w in self._pool.activity() if "pid" in w]

    def _workers_cpu(self) -> float:
        family = [
            p for worker in self._processes() for p in (worker, *worker.children(recursive=True))
        ]
        return sum(sum(process.cpu_times()[:2]) for process in family)

    def _memory(self) -> int:
        processes = {psutil.Process(), *self._processes()}
        resident = sum(process.memory_info().rss for process in processes)
        return resident + sum(
            preparation.buffer_bytes(x.agent, self._recipe) for x in self._lanes.values()
        )

"""`plan`: times the real env and the real update for a few seconds, and predicts the run."""

import contextlib
import math
import statistics
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import psutil

from paceline.actors.buffers import buffer_bytes
from paceline.actors.collector import Unpaced
from paceline.actors.factory import local_envs
from paceline.agents.agent import Agent
from paceline.config.resolving import resolve
from paceline.config.run_config import Algo
from paceline.core.rows import Segment, blank_segment
from paceline.display import units
from paceline.errors import InputError
from paceline.nets import runtime
from paceline.replay.buffer import Buffer
from paceline.runs.folder import StrPath
from paceline.supervision.threads import WatchedThread
from paceline.tools.task import SupervisedTask
from paceline.training import forecast
from paceline.training.build import RunContext, build
from paceline.training.counters import Counters
from paceline.training.learner import Learner
from paceline.training.loop import Loop
from paceline.training.reports import ReportQueue
from paceline.workers import system

_SAMPLE_SECONDS = 1.5
_MIN_SEGMENTS = 8  # The real loop is timed only if this many segments fit in the time allowed.
_LARGE_UPDATE_SECONDS = 0.002
# The imports count as start-up time. The cap is for a process that has done other work before.
_IMPORT_SECONDS = min(time.process_time(), 3.0)


@dataclass(frozen=True)
class Plan:
    steps: int | None
    warmup_steps: int
    steps_per_second_in_warmup: float
    steps_per_second: float
    """Once learning has begun."""
    seconds: float
    """For the whole run, including start-up but not evaluation."""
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
        length = f" for {self.steps:,} steps" if self.steps else ""
        lines = {
            "Speed": rate,
            "Time": units.duration(self.seconds) + length,
            "Memory": units.size(self.memory_bytes),
            "Bottleneck": f"the {self.bottleneck}",
            "Workers": f"{self.workers} suggested",
        }
        return "\n".join([*(f"{key:<11} {text}" for key, text in lines.items()), *self.advice])


def plan(
    env: Any = None, algo: Algo = None, *, config: StrPath | None = None, **settings: Any
) -> Plan:
    """Predict what `train` would do with the same arguments. Nothing is written."""
    began = time.monotonic() - _IMPORT_SECONDS
    resolved = resolve(env, algo, settings, config)
    if resolved.settings.offline:
        raise InputError(
            "plan compares the env with the learner, and an offline run has only the learner. "
            "Start the run: its progress line soon shows the time left."
        )
    if resolved.settings.cluster:
        raise InputError("plan times this machine alone. Leave out cluster.")
    task = SupervisedTask(resolved.settings)
    envs = local_envs(resolved, task.supervision, task.thread)
    with contextlib.closing(WatchedThread("learner", task.control.fail)) as learner_thread:
        threads = task.thread, learner_thread
        run = RunContext(
            resolved, None, task.control, task.logger, envs, Counters(envs.pool_totals), *threads
        )
        return task.run(lambda: Planner(run, began).predict(), close=envs.close)


class Planner:
    def __init__(self, run: RunContext, began: float) -> None:
        runtime.start(run.config.settings.threads, run.config.settings.device)
        self._run, self._config = run, run.config
        self._parts = build(run, None, lambda agents: None)
        self._policy_map, scheduler, self._learners, collector = self._parts
        self._collector, self._startup = collector, time.monotonic() - began
        policies = {name: agent.policy() for name, agent in self._policy_map.agents.items()}
        self._snapshot = scheduler.snapshot(policies)
        self._sample = collector.take_batch().segments  # The latest rows.

    def predict(self) -> Plan:
        """`collecting`, `learning` and `per_step` are in seconds per env step."""
        resolved, settings, cadence = self._config, self._config.settings, self._policy_map.cadence
        cpu_before, began = self._workers_cpu(), time.monotonic()
        collecting = self._time(self._collect())
        busy_cores = (self._workers_cpu() - cpu_before) / (time.monotonic() - began)
        env_share = self._collector.seconds["env"] / sum(self._collector.seconds.values())
        sample = self._sample
        learning = self._time_learning(sample)
        longest = max(x.cadence.segment_steps for x in self._policy_map.learning.values())
        affordable = int(2 * _SAMPLE_SECONDS / max(collecting, learning))
        if affordable >= _MIN_SEGMENTS * max(longest * len(self._learners), resolved.envs):
            per_step = self._time_loop(affordable)
        else:
            costs = forecast.Costs(collecting, learning, *self._time_both(sample))
            per_step = costs.per_step(settings.pace)

        seconds = settings.max_time or math.inf
        if (length := self._policy_map.length) is not None:
            training = forecast.seconds_between(0, length, cadence, collecting, per_step)
            seconds = min(seconds, self._startup + training)
        round_seconds = collecting * env_share * resolved.envs
        workers = self._suggest_workers(round_seconds, busy_cores / env_share)
        if is_learner := learning > collecting:
            advice, cores = [forecast.learner_advice(resolved)], system.usable_cores()
            update_seconds = learning / cadence.updates_per_step
            if update_seconds > _LARGE_UPDATE_SECONDS and cores > settings.threads:
                advice.append(
                    f"threads={cores} would let the learner use every core. It changes the last "
                    "bits of the result."
                )
        else:
            advice = [forecast.env_advice(resolved, round_seconds)]
        advice += self._precision_advice(sample, is_learner)
        return Plan(
            steps=length if seconds != settings.max_time else int(seconds / per_step),
            warmup_steps=cadence.warmup_steps,
            steps_per_second_in_warmup=1 / collecting,
            steps_per_second=1 / per_step,
            seconds=seconds,
            memory_bytes=self._memory(),
            bottleneck="learner" if is_learner else "env",
            workers=resolved.workers if is_learner else workers,
            advice=advice,
        )

    def _collect(self) -> Iterator[float]:
        """Collects for ever, and yields the number of steps after each call."""
        collector, length = self._collector, self._policy_map.cadence.segment_steps
        while True:
            stop = collector.steps + length
            while (before := collector.steps) < stop:
                collector.advance(self._snapshot, stop - before, Unpaced())
                yield collector.steps - before
            self._sample = collector.take_batch().segments

    def _learn(self, agent: Agent, buffer: Buffer, sample: Segment) -> Iterator[float]:
        """Full-size updates on `sample`, repeated. Yields the env steps that they stand for."""
        cadence = agent.cadence
        length = max(cadence.segment_steps, self._config.envs)
        segment = blank_segment(agent.spec, agent.memory, length)
        for name in agent.spec.inputs if len(sample.rows) else ():
            segment.rows[name] = sample.rows[name][np.arange(length + 1) % len(sample.rows)]
        updates = max(1, round(length * cadence.updates_per_step))
        while True:
            buffer.extend(segment)
            agent.policy()
            for progress in agent.advance(buffer, updates):
                if progress.updates:
                    yield progress.updates / cadence.updates_per_step

    def _time_learning(self, sample: Mapping[str, Segment]) -> float:
        """Seconds for each of the run's steps."""
        work = {k: self._learn(x.agent, x.buffer, sample[k]) for k, x in self._learners.items()}
        seconds = {name: self._time(updates) for name, updates in work.items()}
        return sum(share * seconds[name] for name, share in self._policy_map.shares.items())

    def _precision_advice(self, sample: Mapping[str, Segment], is_bottleneck: bool) -> list[str]:
        """Times the update in both precisions, where the choice matters."""
        advice = []
        for name, learner in self._learners.items():
            chosen = getattr(learner.agent.algorithm, "precision", None)
            if chosen is None or (chosen == "float32" and not is_bottleneck):
                continue
            work = {}
            for precision in "float32", "bfloat16":
                self._run.acting_thread.begin("compiling")
                agent = learner.agent.clone()
                agent.algorithm = agent.algorithm.model_copy(update={"precision": precision})
                work[precision] = self._learn(agent, learner.buffer, sample[name])
                next(work[precision])
            rates = {precision: list[float]() for precision in work}
            ends_at = time.perf_counter() + _SAMPLE_SECONDS
            while time.perf_counter() < ends_at:  # In turn, since a machine's speed drifts.
                for precision, updates in work.items():
                    self._run.control.raise_if_halted()
                    began = time.perf_counter()
                    rates[precision].append(next(updates) / (time.perf_counter() - began))
            gain = statistics.median(rates["bfloat16"]) / statistics.median(rates["float32"])
            policy = name if len(self._learners) > 1 else ""
            advice.append(forecast.precision_advice(chosen, gain, policy))
        return advice

    def _time(self, work: Iterator[float]) -> float:
        """Seconds for each step."""
        next(work)
        steps, began = 0.0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < _SAMPLE_SECONDS or not steps:
            self._run.control.raise_if_halted()
            steps += next(work)
        return elapsed / steps

    def _time_loop(self, steps: int) -> float:
        """Seconds for each step of the real loop, where its segments are short enough to time."""
        for learner in self._learners.values():
            learner.buffer.steps += learner.agent.cadence.warmup_steps
            learner.buffer.skip_new()
        settings = self._config.settings.model_copy(update={"report_every": None})
        run = self._run._replace(config=replace(self._config, settings=settings))
        learning, reports = Learner(run, self._parts), ReportQueue()
        loop = Loop(run, self._parts, learning, reports, lambda done: steps - sum(done.values()))
        reports.acknowledge()
        began = time.perf_counter()
        loop.run()
        if settings.pace != "realtime":
            run.control.result(run.learner_thread.drained())
        return (time.perf_counter() - began) / loop.steps

    def _time_both(self, sample: Mapping[str, Segment]) -> tuple[float, float]:
        """Seconds for each step of collecting and of learning, while the other is going on."""
        learning = self._run.learner_thread.submit("learning", lambda: self._time_learning(sample))
        collecting = self._time(self._collect())
        self._run.acting_thread.begin("waiting for the learner")
        return collecting, self._run.control.result(learning)

    def _suggest_workers(self, round_seconds: float, busy_cores: float) -> int:
        resolved = self._config
        if round_seconds < forecast.SLOW_ROUND or resolved.source.capabilities.is_compiled:
            return resolved.workers
        mostly_waits = busy_cores < 0.5 * min(max(1, resolved.workers), system.usable_cores())
        return min(resolved.instances, resolved.envs if mostly_waits else system.usable_cores())

    def _processes(self) -> list[psutil.Process]:
        workers = pool.activity() if (pool := self._run.envs.pool) else []
        return [psutil.Process(worker["pid"]) for worker in workers if "pid" in worker]

    def _workers_cpu(self) -> float:
        trees = ((worker, *worker.children(recursive=True)) for worker in self._processes())
        return sum(sum(process.cpu_times()[:2]) for tree in trees for process in tree)

    def _memory(self) -> int:
        processes = {psutil.Process(), *self._processes()}
        resident = sum(process.memory_info().rss for process in processes)
        return resident + sum(buffer_bytes(x.agent, self._config) for x in self._learners.values())

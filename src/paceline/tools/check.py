"""`check`: plays an env at random, under supervision, and reports what would spoil training."""

import functools
import math
import statistics
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from paceline.actors.episodes import EpisodeTracker
from paceline.actors.rounds import Round, play_rounds
from paceline.config.run_settings import RunSettings
from paceline.core import seeds
from paceline.core.events import Event
from paceline.core.policy import Decision, StateSize
from paceline.core.rows import Array, Records, observations
from paceline.core.specs import Spec
from paceline.display import units
from paceline.envs.source import EnvSource
from paceline.envs.wrappers.check import NOTE, PROBLEM, STEP_SECONDS, CheckWrapper
from paceline.errors import RunError
from paceline.settings.base import Settings
from paceline.settings.values import Count, Seconds
from paceline.tools.task import SupervisedTask
from paceline.workers.faults import ContractError
from paceline.workers.pool import Pool

_SEED, _SEED_STEPS, _ENOUGH_STEPS, _LONG_EPISODE = 1, 50, 2000, 1000
_FIXES = {
    "hang": "Put a time limit on whatever that line waits for, or raise the limit named.",
    "crash": "Find out why that call ends the process; workers=0 lets a debugger in.",
    "exception": "Fix the error at that line.",
    "non_finite": "Look for a division by zero or a simulation that blows up, and guard it.",
    "invalid": "",
}


@dataclass
class Findings:
    """Each entry has the cause and the fix."""

    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    facts: list[str] = field(default_factory=list)
    """The spaces, episode lengths and step times."""

    @property
    def ok(self) -> bool:
        return not self.problems

    def __str__(self) -> str:
        lines = self.facts + [f"Note: {text}" for text in self.notes]
        lines += [f"Problem: {text}" for text in self.problems]
        return "\n".join([*lines, "No problems found."] if self.ok else lines)


class Budget(Settings):
    steps: Count
    max_time: Seconds


def check(
    env: Any,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    steps: int = 10_000,
    max_time: float = 20,
    step_timeout: float = 60,
    startup_timeout: float | None = None,
    wrappers: Any = (),
) -> Findings:
    """Play for up to `steps` or `max_time` seconds; less, once some episodes have ended.

    `startup_timeout` is by default the same as `step_timeout`, but at least 10 seconds.
    """
    budget = Budget(steps=steps, max_time=max_time)
    source = EnvSource.of(env, dict(env_kwargs or {}))
    source = source.with_wrappers(RunSettings(wrappers=wrappers).wrappers)
    step_timeout = RunSettings(step_timeout=step_timeout).step_timeout
    startup_timeout = startup_timeout or max(step_timeout, 10)
    task = SupervisedTask(RunSettings(step_timeout=step_timeout, startup_timeout=startup_timeout))
    run = EnvCheck(source, task)
    try:
        task.run(lambda: run.run(budget), close=run.pool.close)
    except ContractError as error:
        run.findings.problems.append(str(error))
    except _SeenEnough:
        pass
    return run.findings


class _SeenEnough(RunError):
    """After a hang, a crash or an exception, more play would only repeat it."""


class EnvCheck:
    def __init__(self, source: EnvSource, task: SupervisedTask) -> None:
        self._task, self.findings = task, Findings()
        inspected = EnvSource(functools.partial(CheckWrapper, source))
        self.pool = Pool(inspected, 1, 1, 0, replace(task.supervision, notify=self._on_event))
        self._step_seconds: list[float] = []

    def run(self, budget: Budget) -> None:
        self._task.thread.begin("waiting for the envs", is_timed=False)
        description = self.pool.open()
        for name, spec in description.specs.items():
            is_alone = len(description.specs) == spec.max_agents == 1
            who = "The env" if is_alone else f"The policy {name}"
            count = f", for up to {spec.max_agents} agents"
            count = "" if is_alone or spec.has_sparse_slots else count
            self.findings.facts.append(f"{who} has {spec}{count}.")
            for key, space, is_text in spec.observations.unread:
                (self.findings.notes if is_text else self.findings.problems).append(
                    f"No network can read the observation's key {key!r}, a {space}. Turn it into "
                    "numbers with a wrapper, or list the other keys in obs_keys."
                )
        ends_at = time.monotonic() + budget.max_time
        if description.can_reseed:
            self._check_seeds(ends_at - budget.max_time / 2)
        self._check_episodes(budget.steps, ends_at)
        median, slowest = statistics.median(self._step_seconds), max(self._step_seconds)
        self.findings.facts.append(
            f"A step takes {1000 * median:.3g} ms (the slowest, {1000 * slowest:.3g} ms)."
        )
        if median > 0.001:
            self.findings.notes.append(
                f"One env gives at most {units.number(1 / median)} steps a second. Raise envs and "
                "workers to go faster."
            )

    def _check_seeds(self, ends_at: float) -> None:
        """The same seed and the same actions must give the same rows."""
        first = [x.batch.segments for x in self._play(_SEED_STEPS, ends_at)]
        second = (x.batch.segments for x in self._play(len(first) - 1, math.inf))
        for at, (once, again) in enumerate(zip(first, second, strict=True)):
            if not all(_are_same(once[name].rows, again[name].rows) for name in once):
                where = "right after reset" if at == 0 else f"at step {at}"
                self.findings.problems.append(
                    "The seed is ignored: two episodes with the same seed and actions differ "
                    f"{where}, so runs will not repeat. In reset, seed your generator and reset "
                    "all state. In Gymnasium, call super().reset(seed=seed) and use self.np_random."
                )
                return

    def _check_episodes(self, most_steps: int, ends_at: float) -> None:
        episodes, steps, has_reward = EpisodeTracker(), -1, False
        for batch, ended, _ in self._play(most_steps, ends_at):
            steps += 1
            episodes.note(ended)
            has_reward = has_reward or any(x.rows["reward"].any() for x in batch.segments.values())
            if episodes.count >= 3 and steps >= _ENOUGH_STEPS:
                break
        findings, limit = self.findings, self.pool.description.episode_limit
        if episodes.count:
            findings.facts.append(
                f"Random play ended {episodes.count:,} episodes in {steps:,} steps, with mean "
                f"length {units.number(episodes.length_mean)} and return "
                f"{units.number(episodes.return_mean)}."
            )
        elif limit is None:
            (findings.problems if steps >= _LONG_EPISODE else findings.notes).append(
                f"No episode ended in {steps:,} steps. If episodes never end, no return can be "
                "reported. Truncate them at a time limit, as "
                "gymnasium.wrappers.TimeLimit does."
            )
        if not has_reward:
            findings.notes.append(
                f"Every reward in {steps:,} random steps was zero, so there may be nothing to "
                "learn from. Consider a reward for partial progress."
            )

    def _play(self, steps: int, ends_at: float) -> Iterator[Round]:
        """The round after a seeded reset, and up to `steps` more."""
        rng, specs = seeds.generator(_SEED, "check"), self.pool.description.specs
        policies = {name: functools.partial(_act_at_random, x, rng) for name, x in specs.items()}
        self.pool.reset([_SEED])
        no_state = dict.fromkeys(specs, StateSize())
        rounds = play_rounds(self.pool, policies, no_state, _SEED, self._task.thread)
        for step, one in enumerate(rounds):
            for key, (total, weight) in one.batch.info.items():
                if key == STEP_SECONDS:
                    self._step_seconds.append(total / weight)
                elif key.startswith(PROBLEM):
                    self.findings.problems.append(key.removeprefix(PROBLEM))
                else:
                    self.findings.notes.append(key.removeprefix(NOTE))
            yield one
            if step == steps or (step and time.monotonic() > ends_at):
                return

    def _on_event(self, event: Event) -> None:
        if event.kind != "fault":
            self._task.logger.event(event)
            return
        text = f"{event.facts['cause'].rstrip('.')}. {_FIXES[event.facts['fault']]}\n{event.stack}"
        self.findings.problems.append(text.rstrip())
        if event.facts["call"] != "close":
            raise _SeenEnough


def _act_at_random(
    spec: Spec, rng: np.random.Generator, obs: Any, mask: Array, memory: Array, *_: Any
) -> Decision:
    """A policy that is uniform within the bounds and the mask, which is [N, choices]."""
    continuous = rng.uniform(-1, 1, (len(mask), spec.continuous))
    scores = np.where(mask, rng.random(mask.shape), -1)
    discrete = np.zeros((len(mask), len(spec.branches)), np.int32)
    for branch, (start, size) in enumerate(zip(spec.branch_starts, spec.branches, strict=True)):
        discrete[:, branch] = scores[:, start : start + size].argmax(axis=1)
    return Decision(continuous, discrete, np.zeros(len(mask)), memory)


def _are_same(first: Records, second: Records) -> bool:
    fields = ("status", "reward", "mask", *observations(first))
    return all(np.array_equal(first[name], second[name]) for name in fields)

"""Playing whole episodes with a fixed policy, in an env of their own."""

import dataclasses
import functools
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from paceline.data.agent import Agent
from paceline.data.events import Event
from paceline.data.policy import Policy
from paceline.data.rows import Status
from paceline.envs.source import Source
from paceline.errors import InputError, RunError
from paceline.runs.background import Background
from paceline.training.collector import Collector
from paceline.training.episodes import Episode, Episodes
from paceline.workers.faults import Halted, Supervision
from paceline.workers.pool import Pool

DEFAULT_MAX_STEPS = 10_000
_SPARE_EPISODES = 10


@dataclass(frozen=True)
class Evaluation:
    returns: list[float]
    lengths: list[int]
    capped: int
    """How many episodes were stopped at the step limit, with the return that they had by then."""

    @property
    def return_mean(self) -> float:
        return statistics.fmean(self.returns)

    @property
    def return_std(self) -> float:
        return statistics.pstdev(self.returns)

    def to_json(self) -> dict[str, Any]:
        means = {"return_mean": self.return_mean, "return_std": self.return_std}
        return means | {"episodes": len(self.returns)} | dataclasses.asdict(self)


def behaviour_for(agent: Agent, pool: Pool) -> str:
    """The env's behaviour that `agent` plays."""
    (behaviour, spec), *others = pool.description.specs.items()
    if others or spec != agent.spec:
        raise InputError(
            f"The agent was trained on {agent.spec}, and this env has {spec}. Use a matching env."
        )
    return behaviour


class Evaluator:
    """Owns one env, which starts on first use. Call everything from `thread`."""

    def __init__(
        self, source: Source, thread: Background, in_process: bool, supervision: Supervision
    ) -> None:
        def notify(event: Event) -> None:
            message, facts = f"In evaluation: {event.message}", {**event.facts, "evaluation": True}
            supervision.notify(dataclasses.replace(event, message=message, facts=facts))

        labelled = dataclasses.replace(supervision, notify=notify)
        self._new_pool = functools.partial(Pool, source, 1, 0 if in_process else 1, 0, labelled)
        self._thread, self._notify, self._halt = thread, supervision.notify, supervision.halt
        self.pool: Pool | None = None

    def play(
        self,
        agent: Agent,
        policy: Policy,
        episodes: int,
        seed: int,
        deterministic: bool,
        max_steps: int | None,
    ) -> Evaluation:
        """Episode i starts from `reset(seed=seed + i)`. One lost to a fault is replaced."""
        self._thread.begin("waiting for the envs", is_timed=False)
        if self.pool is None:
            self.pool = self._new_pool()
            self.pool.start()
        self.pool.wait()
        behaviour = behaviour_for(agent, self.pool)
        max_steps = max_steps or self.pool.description.episode_limit or DEFAULT_MAX_STEPS
        played: list[tuple[Episode, bool]] = []
        for episode_seed in range(seed, seed + 2 * episodes + _SPARE_EPISODES):
            self.pool.reset([episode_seed])
            memories = {behaviour: agent.memory}
            collector = Collector(
                self.pool, memories, episode_seed, self._thread, deterministic=deterministic
            )
            if outcome := self._play_one(collector, {behaviour: policy}, max_steps):
                played.append(outcome)
            if len(played) == episodes:
                break
        else:
            raise RunError("Faults cut short most evaluation episodes. Fix the env, and try again.")
        capped = sum(was_capped for _, was_capped in played)
        if capped:
            message = (
                f"{capped} of {episodes} evaluation episodes were capped at {max_steps:,} steps. "
                "Raise eval_max_steps (--max-steps) if they need longer."
            )
            self._notify(Event("capped", message, facts={"capped": capped}))
        return Evaluation(
            [e.total_reward for e, _ in played], [e.length for e, _ in played], capped
        )

    def close(self, is_hurried: bool = False) -> None:
        pool, self.pool = self.pool, None
        if pool is not None:
            pool.close(is_hurried)

    def _play_one(
        self, collector: Collector, policies: Mapping[str, Policy], max_steps: int
    ) -> tuple[Episode, bool] | None:
        """The episode and whether it was capped, or None if it was lost."""
        tracker = Episodes()
        for _ in range(max_steps):
            if self._halt.is_set():
                raise Halted
            collector.collect(policies, rounds=1)
            (segment,) = collector.cut().values()
            if ended := tracker.add(segment.rows):
                return ended[0], False
            if (segment.rows["status"] == Status.LOST).any():
                return None
        return Episode(*next(iter(tracker.running.values()))), True

"""Playing whole episodes with a fixed policy, in an env of their own."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from paceline.data.agent import Agent
from paceline.data.events import Event
from paceline.data.policy import Policy
from paceline.data.rows import Segment, Status
from paceline.data.specs import Spec
from paceline.envs.source import Source
from paceline.errors import RunError
from paceline.runs.background import Background
from paceline.training.collector import Collector
from paceline.training.config import RunSettings
from paceline.training.curriculum import final_samplers
from paceline.training.episodes import Episode, Episodes
from paceline.training.lineup import Lineup
from paceline.training.roster import cast
from paceline.workers.faults import Halted, Supervision
from paceline.workers.pool import Pool

DEFAULT_MAX_STEPS = 10_000
CAP_SETTING = "eval_max_steps (--max-steps)"
_SPARE_EPISODES = 10


@dataclass(frozen=True)
class Evaluation:
    returns: list[float]
    """One for each episode. With several agents, their mean."""
    lengths: list[int]
    capped: int
    """How many episodes were stopped at the step limit, with the return that they had by then."""
    policies: dict[str, "Evaluation"] = field(default_factory=dict)
    """The same for each, if there are several."""

    @property
    def return_mean(self) -> float:
        return statistics.fmean(self.returns)

    @property
    def return_std(self) -> float:
        return statistics.pstdev(self.returns)

    def to_json(self) -> dict[str, Any]:
        means = {"return_mean": self.return_mean, "return_std": self.return_std}
        own = {"returns": self.returns, "lengths": self.lengths, "capped": self.capped}
        policies = {name: part.to_json() for name, part in self.policies.items()}
        return (
            means
            | {"episodes": len(self.returns)}
            | own
            | ({"policies": policies} if policies else {})
        )


class Trial(NamedTuple):
    episodes: int
    seed: int
    deterministic: bool
    max_steps: int | None
    least_steps: int = 0
    """More episodes are played until they have this many steps in all."""
    cap_setting: str = CAP_SETTING
    """What the user knows `max_steps` as."""


class Outcome(NamedTuple):
    """One episode of the env."""

    episodes: list[Episode]
    """Each agent's."""
    was_capped: bool


class Evaluator:
    """Owns one env, which starts on first use. Call everything from `thread`."""

    def __init__(
        self, source: Source, settings: RunSettings, thread: Background, supervision: Supervision
    ) -> None:
        def notify(event: Event) -> None:
            message, facts = f"In evaluation: {event.message}", {**event.facts, "evaluation": True}
            supervision.notify(dataclasses.replace(event, message=message, facts=facts))

        labelled, workers = dataclasses.replace(supervision, notify=notify), settings.workers != 0
        self._new_pool = functools.partial(
            Pool, source.beside_others(), 1, int(workers), 0, labelled
        )
        self._env_params = final_samplers(settings.env_params)
        self._thread, self._notify, self._halt = thread, supervision.notify, supervision.halt
        self.pool: Pool | None = None

    def play(
        self,
        agents: Mapping[str, Agent],
        policies: Mapping[str, Policy],
        frozen: Collection[str],
        trial: Trial,
        keep: Callable[[str, Spec, Segment], None] | None = None,
        on_letter: Callable[[Any], None] = lambda letter: None,
    ) -> Evaluation:
        """Episode i starts from `reset(seed=seed + i)`. One lost to a fault is replaced.

        `keep` is given each behaviour's rows of each episode, with its agent's name, and
        `on_letter` whatever the env posts.
        """
        pool = self.started_pool()
        names = cast(agents, pool.description.specs)
        lineup = Lineup({behaviour: policies[name] for behaviour, name in names.items()})
        memories = {behaviour: agents[name].memory for behaviour, name in names.items()}
        max_steps = trial.max_steps or pool.description.episode_limit or DEFAULT_MAX_STEPS
        played: list[Outcome] = []
        cuts: list[dict[str, Segment]] = []

        def note(segments: dict[str, Segment]) -> None:
            cuts.extend([segments] if keep else [])
            for letter in pool.take_letters().values():
                on_letter(letter)

        most, steps = 2 * max(trial.episodes, trial.least_steps) + _SPARE_EPISODES, 0
        for seed in range(trial.seed, trial.seed + most):
            pool.reset([seed])
            collector = Collector(
                pool, memories, lineup, seed, self._thread, deterministic=trial.deterministic
            )
            cuts.clear()
            if outcome := self._play_one(pool, collector, lineup, max_steps, note):
                played.append(outcome)
                steps += collector.steps
                if keep is not None:
                    for behaviour, spec in pool.description.specs.items():
                        keep(names[behaviour], spec, Segment.join([x[behaviour] for x in cuts]))
            if len(played) >= trial.episodes and steps >= trial.least_steps:
                break
        else:
            raise RunError("Faults cut short most evaluation episodes. Fix the env, and try again.")
        whole = _summarize(played, names.keys() - frozen) or _summarize(played, names)
        if whole is None:
            raise RunError("No agent took a step in any evaluation episode. Check the env.")
        if whole.capped:
            message = (
                f"{whole.capped} of {len(played)} evaluation episodes were capped at "
                f"{max_steps:,} steps. Raise {trial.cap_setting} if they need longer."
            )
            self._notify(Event("capped", message, facts={"capped": whole.capped}))
        parts = {name: x for name in names if len(names) > 1 and (x := _summarize(played, [name]))}
        return dataclasses.replace(whole, policies=parts)

    def close(self, is_hurried: bool = False) -> None:
        pool, self.pool = self.pool, None
        if pool is not None:
            pool.close(is_hurried)

    def started_pool(self) -> Pool:
        self._thread.begin("waiting for the envs", is_timed=False)
        if self.pool is None:
            self.pool = self._new_pool()
            self.pool.announce(self._env_params)
            self.pool.start()
        self.pool.wait()
        return self.pool

    def _play_one(
        self,
        pool: Pool,
        collector: Collector,
        lineup: Lineup,
        max_steps: int,
        note: Callable[[dict[str, Segment]], None],
    ) -> Outcome | None:
        """Until the env ends, or in a game each agent that began has. None after a fault."""
        trackers, ended = {name: Episodes() for name in lineup.policies}, list[Episode]()
        note(first := collector.cut().segments)
        for name, segment in first.items():
            trackers[name].add(segment.rows)
        is_game, resets = any(x.open_ended for x in pool.description.specs.values()), pool.resets
        awaited = {(name, seat) for name, own in trackers.items() for _, seat in own.running}
        for _ in range(max_steps):
            if self._halt.is_set():
                raise Halted
            collector.play(lineup)
            note(cut := collector.cut().segments)
            segments = cut.items()
            now = [x for name, (rows, _) in segments for x in trackers[name].add(rows, 0, name)]
            ended += [x for x in now if (x.policy, x.agent) in awaited or not is_game]
            awaited -= {(x.policy, x.agent) for x in now}
            if any((rows["status"] == Status.LOST).any() for _, (rows, _) in segments):
                return Outcome(ended, False) if now and pool.resets > resets else None
            if pool.resets > resets or (is_game and not awaited):
                return Outcome(ended, False)
        for name, tracker in trackers.items():
            own = (
                x
                for (_, seat), x in tracker.running.items()
                if (name, seat) in awaited or not is_game
            )
            ended += [Episode(*sums, policy=name) for sums in own]
        return Outcome(ended, True)


def _summarize(played: list[Outcome], policies: Collection[str]) -> Evaluation | None:
    episodes = ([x for x in outcome.episodes if x.policy in policies] for outcome in played)
    present = [own for own in episodes if own]
    returns = [statistics.fmean(episode.total_reward for episode in own) for own in present]
    lengths = [max(episode.length for episode in own) for own in present]
    return Evaluation(returns, lengths, sum(x.was_capped for x in played)) if present else None

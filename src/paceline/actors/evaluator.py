"""Playing whole episodes with a fixed policy, in an env of their own."""

import dataclasses
import functools
import itertools
import pickle
import statistics
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from paceline.actors.episodes import Episode
from paceline.actors.rounds import Round, play_rounds
from paceline.agents.agent import Agent
from paceline.config.env_params import final_samplers
from paceline.config.run_settings import RunSettings
from paceline.core.events import Event
from paceline.core.infos import SUCCESS, Info, is_success
from paceline.core.policy import Policy
from paceline.core.rows import Segment, Status
from paceline.core.specs import Spec
from paceline.envs.source import EnvSource
from paceline.envs.wrappers.video import with_frames
from paceline.errors import InputError, RunError
from paceline.settings.base import Settings
from paceline.settings.values import Count, Whole
from paceline.supervision.threads import WatchedThread
from paceline.workers.faults import Supervision
from paceline.workers.pool import Pool
from paceline.workers.transport import EnvDescription

DEFAULT_MAX_STEPS = 10_000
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
    infos: list[Info] = field(default_factory=list, compare=False)
    """Each episode's last `info`. With several agents, that of the last one to end."""
    success_rate: float | None = None
    """The share of episodes whose last `info["is_success"]` is true. None if none has that key."""
    steps: int | None = None
    """During training: the run's step count when the agents were copied for it."""

    @property
    def return_mean(self) -> float:
        return statistics.fmean(self.returns)

    @property
    def return_std(self) -> float:
        return statistics.pstdev(self.returns)

    @property
    def metrics(self) -> dict[str, float]:
        """As metrics.jsonl names them."""
        metrics = {"eval/return_std": self.return_std, "eval/capped": self.capped}
        for prefix, part in {"": self, **{f"{k}/": x for k, x in self.policies.items()}}.items():
            metrics[f"eval/{prefix}return_mean"] = part.return_mean
            if part.success_rate is not None:
                metrics[f"eval/{prefix}success_rate"] = part.success_rate
        return metrics

    def to_json(self) -> dict[str, Any]:
        means = {"return_mean": self.return_mean, "return_std": self.return_std}
        own = {"returns": self.returns, "lengths": self.lengths, "capped": self.capped}
        data = {**means, "episodes": len(self.returns), **own}
        if self.success_rate is not None:
            data["success_rate"] = self.success_rate
        if self.policies:
            data["policies"] = {name: part.to_json() for name, part in self.policies.items()}
        return data


class EvaluationRequest(Settings):
    episodes: Count
    seed: Whole
    max_steps: Count | None
    sample: bool = False
    least_steps: Whole = 0
    """More episodes are played until they have this many steps in all."""
    cap_setting: str = "eval_max_steps (--max-steps)"
    """The name by which the user knows `max_steps`."""


class PlayedEpisode(NamedTuple):
    """One episode of the env."""

    episodes: list[Episode]
    """Each agent's."""
    was_capped: bool


class Evaluator:
    """Owns one env, which starts on first use. Call everything from `thread`."""

    def __init__(
        self,
        source: EnvSource,
        settings: RunSettings,
        thread: WatchedThread,
        supervision: Supervision,
    ) -> None:
        def notify(event: Event) -> None:
            message, facts = f"In evaluation: {event.message}", {**event.facts, "evaluation": True}
            supervision.notify(dataclasses.replace(event, message=message, facts=facts))

        labelled, workers = dataclasses.replace(supervision, notify=notify), settings.workers != 0
        if settings.env_params:
            source.require_env_params()
        source = dataclasses.replace(source.for_evaluation(), gives_state=False)
        if settings.eval_video:
            source = with_frames(source, only_seed=settings.eval_seed)
        self._new_pool = functools.partial(Pool, source, 1, int(workers), 0, labelled)
        self._env_params = final_samplers(settings.env_params)
        self.thread, self._notify = thread, supervision.notify
        self.pool: Pool | None = None

    def play(
        self,
        agents: Mapping[str, Agent],
        policies: Mapping[str, Policy],
        frozen: Collection[str],
        request: EvaluationRequest,
        keep: Callable[[str, Spec, Segment], None] | None = None,
        on_message: Callable[[Any], None] = lambda message: None,
    ) -> Evaluation:
        """Episode i starts from `reset(seed=seed + i)`. One lost to a fault is replaced.

        `keep` is given the agent's name, spec and rows for each behaviour in each episode.
        `on_message` is given whatever the env sends to the trainer.
        """
        pool = self._started_pool()
        names = match_agents(agents, pool.description.specs)
        acting = {behaviour: policies[name] for behaviour, name in names.items()}
        sizes = {behaviour: agents[name].state_size for behaviour, name in names.items()}
        max_steps = request.max_steps or pool.description.episode_limit or DEFAULT_MAX_STEPS
        played: list[PlayedEpisode] = []

        def rounds(seed: int) -> Iterator[Round]:
            for one in play_rounds(pool, acting, sizes, seed, self.thread, not request.sample):
                counts.append(sum(one.batch.steps.values()))
                if keep is not None:
                    segments.append(one.batch.segments)
                for _, message in one.batch.messages:
                    on_message(pickle.loads(message))
                yield one

        most, steps = 2 * max(request.episodes, request.least_steps) + _SPARE_EPISODES, 0
        for seed in range(request.seed, request.seed + most):
            pool.reset([seed])
            counts, segments = list[int](), list[dict[str, Segment]]()
            if episode := _play_episode(pool, rounds(seed), max_steps):
                played.append(episode)
                steps += sum(counts)
                if keep is not None:
                    for behaviour, spec in pool.description.specs.items():
                        keep(names[behaviour], spec, Segment.join([x[behaviour] for x in segments]))
            if len(played) >= request.episodes and steps >= request.least_steps:
                break
        else:
            raise RunError("Faults cut short most evaluation episodes. Fix the env, and try again.")
        whole = _summarize(played, names.keys() - frozen) or _summarize(played, names)
        if whole is None:
            raise RunError("No agent took a step in any evaluation episode. Check the env.")
        if whole.capped:
            message = (
                f"{whole.capped} of {len(played)} evaluation episodes were capped at "
                f"{max_steps:,} steps. Raise {request.cap_setting} if they need longer."
            )
            self._notify(Event("capped", message, facts={"capped": whole.capped}))
        parts = {name: x for name in names if len(names) > 1 and (x := _summarize(played, [name]))}
        return dataclasses.replace(whole, policies=parts)

    def close(self, is_hurried: bool = False) -> None:
        pool, self.pool = self.pool, None
        if pool is not None:
            pool.close(is_hurried)

    def describe(self) -> Future[EnvDescription]:
        """Start the env. Unlike the rest, this is called from another thread."""
        return self.thread.submit("starting", lambda: self._started_pool().description)

    def check(self, agents: Mapping[str, Agent]) -> None:
        """Start the env, and refuse one that the agents cannot play."""
        try:
            match_agents(agents, self._started_pool().description.specs)
        except InputError as error:
            raise InputError(f"For evaluation: {error}") from None

    def _started_pool(self) -> Pool:
        self.thread.begin("waiting for the envs", is_timed=False)
        if self.pool is None:
            self.pool = self._new_pool()
            self.pool.open(self._env_params)
        self.pool.wait()
        return self.pool


def _play_episode(pool: Pool, rounds: Iterator[Round], max_steps: int) -> PlayedEpisode | None:
    """None if a fault cut it short.

    For an env that resets itself, an episode is the first one of each agent that it starts with.
    """
    trackers, ended = next(rounds).trackers, list[Episode]()
    counts_all, resets = not pool.description.resets_itself, pool.state.resets
    awaited = {(name, slot) for name, own in trackers.items() for _, slot in own.running}
    for batch, just_ended, _ in itertools.islice(rounds, max_steps):
        ended += [x for x in just_ended if counts_all or (x.policy, x.agent) in awaited]
        awaited -= {(x.policy, x.agent) for x in just_ended}
        was_reset = pool.state.resets > resets
        if any((rows["status"] == Status.LOST).any() for rows, _ in batch.segments.values()):
            return PlayedEpisode(ended, False) if just_ended and was_reset else None
        if was_reset or not (counts_all or awaited):
            return PlayedEpisode(ended, False)
    for name, tracker in trackers.items():
        for (_, slot), sums in tracker.running.items():
            if counts_all or (name, slot) in awaited:
                ended.append(Episode(*sums, policy=name))
    return PlayedEpisode(ended, True)


def match_agents(agents: Mapping[str, Agent], specs: Mapping[str, Spec]) -> dict[str, str]:
    """For each of an env's behaviours, the name of the agent that plays it."""
    names = {}
    for behaviour, spec in specs.items():
        fitting = [name for name, agent in agents.items() if agent.acting_spec.has_spaces_of(spec)]
        if behaviour not in fitting and (behaviour in agents or len(fitting) != 1):
            ours = "; ".join(f"{name} on {agent.acting_spec}" for name, agent in agents.items())
            raise InputError(
                f"The env's {behaviour} has {spec}, and what was trained is {ours}. "
                "Use a matching env."
            )
        names[behaviour] = behaviour if behaviour in fitting else fitting[0]
    return names


def _summarize(played: list[PlayedEpisode], policies: Collection[str]) -> Evaluation | None:
    episodes = ([x for x in outcome.episodes if x.policy in policies] for outcome in played)
    present = [own for own in episodes if own]
    returns = [statistics.fmean(episode.total_reward for episode in own) for own in present]
    lengths = [max(episode.length for episode in own) for own in present]
    if not present:
        return None
    rate = None
    if any(SUCCESS in episode.info for own in present for episode in own):
        shares = (statistics.fmean(is_success(x.info) for x in own) for own in present)
        rate = statistics.fmean(shares)
    capped, infos = sum(x.was_capped for x in played), [own[-1].info for own in present]
    return Evaluation(returns, lengths, capped, infos=infos, success_rate=rate)

"""Playing on and on with fixed agents, as in watching a trained game."""

import contextlib
from collections.abc import Callable, Mapping

from paceline.actors.collector import LocalCollector
from paceline.actors.episodes import Episode, EpisodeTracker
from paceline.actors.evaluator import match_agents
from paceline.actors.policy_snapshot import PolicySnapshot
from paceline.agents.agent import Agent
from paceline.config.env_params import final_samplers
from paceline.config.run_config import RunConfig
from paceline.errors import EnvQuit
from paceline.tools.task import SupervisedTask
from paceline.workers.faults import Halted
from paceline.workers.pool import Pool

Watcher = Callable[[Mapping[str, int], list[Episode]], bool]
"""After each round, given each agent's steps and the episodes that ended: whether to stop."""


def play(
    config: RunConfig, agents: Mapping[str, Agent], deterministic: bool, watch: Watcher
) -> None:
    task, seed = SupervisedTask(config.settings), config.settings.seed
    pool = Pool(config.source, config.envs, config.workers, seed, task.supervision)

    def job() -> None:
        task.thread.begin("starting the envs", is_timed=False)
        names = match_agents(agents, pool.open(final_samplers(config.settings.env_params)).specs)
        snapshot = PolicySnapshot(
            {behaviour: agents[name].policy() for behaviour, name in names.items()}
        )
        memories = {behaviour: agents[name].memory for behaviour, name in names.items()}
        collector = LocalCollector(
            pool, memories, snapshot, seed, task.thread, deterministic=deterministic
        )
        trackers, counts = {x: EpisodeTracker() for x in names}, dict.fromkeys(names.values(), 0)
        while not task.control.halt.is_set():
            collector.play(snapshot)
            batch, ended = collector.cut(), []
            for behaviour, name in names.items():
                counts[name] += batch.steps[behaviour]
                ended += trackers[behaviour].add(batch.segments[behaviour].rows, 0, name)
            if watch(counts, ended):
                return
        raise Halted

    with contextlib.suppress(EnvQuit):
        task.run(job, close=pool.close)

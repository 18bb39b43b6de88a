"""Plays fixed agents until told to stop, as when watching a trained game."""

import contextlib
import itertools
from collections.abc import Callable, Mapping

from paceline.actors.episodes import Episode
from paceline.actors.evaluator import match_agents
from paceline.actors.rounds import play_rounds
from paceline.agents.agent import Agent
from paceline.config.env_params import final_samplers
from paceline.config.run_config import RunConfig
from paceline.errors import EnvQuit
from paceline.tools.task import SupervisedTask
from paceline.workers.pool import Pool

Watcher = Callable[[Mapping[str, int], list[Episode]], bool]
"""Given each agent's steps and the episodes that ended in a round, returns whether to stop."""


def play(
    config: RunConfig, agents: Mapping[str, Agent], deterministic: bool, watch: Watcher
) -> None:
    task, seed = SupervisedTask(config.settings), config.settings.seed
    pool = Pool(config.source, config.envs, config.workers, seed, task.supervision)

    def work() -> None:
        task.thread.begin("starting the envs", is_timed=False)
        names = match_agents(agents, pool.open(final_samplers(config.settings.env_params)).specs)
        policies = {behaviour: agents[name].policy() for behaviour, name in names.items()}
        sizes = {behaviour: agents[name].state_size for behaviour, name in names.items()}
        rounds = play_rounds(pool, policies, sizes, seed, task.thread, deterministic)
        counts = dict.fromkeys(names.values(), 0)
        for batch, ended, _ in itertools.islice(rounds, 1, None):  # The first has no steps.
            for behaviour, name in names.items():
                counts[name] += batch.steps[behaviour]
            if watch(counts, [x._replace(policy=names[x.policy]) for x in ended]):
                return

    with contextlib.suppress(EnvQuit):
        task.run(work, close=pool.close)

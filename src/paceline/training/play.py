"""Playing on and on with fixed agents, as in watching a trained game."""

import contextlib
from collections.abc import Callable, Mapping

from paceline.data.agent import Agent
from paceline.errors import EnvQuit
from paceline.training.collector import Collector
from paceline.training.curriculum import final_samplers
from paceline.training.episodes import Episode, Episodes
from paceline.training.errand import Errand
from paceline.training.lineup import Lineup
from paceline.training.recipe import Recipe
from paceline.training.roster import cast
from paceline.workers.faults import Halted
from paceline.workers.pool import Pool

Watcher = Callable[[Mapping[str, int], list[Episode]], bool]
"""After each round, given each agent's steps and the episodes that ended: whether to stop."""


def play(recipe: Recipe, agents: Mapping[str, Agent], deterministic: bool, watch: Watcher) -> None:
    errand, seed = Errand(recipe.settings), recipe.settings.seed
    pool = Pool(recipe.source, recipe.envs, recipe.workers, seed, errand.supervision)

    def job() -> None:
        errand.thread.begin("starting the envs", is_timed=False)
        pool.announce(final_samplers(recipe.settings.env_params))
        pool.start()
        pool.wait()
        names = cast(agents, pool.description.specs)
        lineup = Lineup({behaviour: agents[name].policy() for behaviour, name in names.items()})
        memories = {behaviour: agents[name].memory for behaviour, name in names.items()}
        collector = Collector(
            pool, memories, lineup, seed, errand.thread, deterministic=deterministic
        )
        trackers, counts = {x: Episodes() for x in names}, dict.fromkeys(names.values(), 0)
        while not errand.control.halt.is_set():
            collector.play(lineup)
            haul, ended = collector.cut(), []
            for behaviour, name in names.items():
                counts[name] += haul.steps[behaviour]
                ended += trackers[behaviour].add(haul.segments[behaviour].rows, 0, name)
            if watch(counts, ended):
                return
        raise Halted

    with contextlib.suppress(EnvQuit):
        errand.run(job, close=pool.close)

"""Where a run's steps come from: envs on this machine, envs on a cluster, or recordings."""

from collections.abc import Mapping
from typing import Any

from paceline.data import seeds
from paceline.data.agent import Agent
from paceline.data.buffer import Buffer
from paceline.data.events import Event
from paceline.data.recording import Recording
from paceline.data.specs import Spec
from paceline.envs.gym import BEHAVIOUR
from paceline.runs.background import Background
from paceline.training import demos, preparation
from paceline.training.cluster.fleet import Fleet
from paceline.training.cluster.remote_collector import RemoteCollector
from paceline.training.collector import Collecting, Collector
from paceline.training.ledger import Ledger
from paceline.training.lineup import Lineup
from paceline.training.playback import Playback
from paceline.training.recipe import Recipe
from paceline.training.roster import Roster
from paceline.workers import system
from paceline.workers.exchange import Description
from paceline.workers.faults import Halted, Supervision
from paceline.workers.pool import Pool


class Feed:
    """Call it from `thread`. The envs that it starts are the ledger's `pool`."""

    def __init__(
        self, recipe: Recipe, ledger: Ledger, supervision: Supervision, thread: Background
    ) -> None:
        self._recipe, self._settings, self._ledger = recipe, recipe.settings, ledger
        self._supervision, self._thread = supervision, thread
        self._recordings: dict[str, Recording | None] = {}  # Read, and not yet handed on.

    def start_envs(self, env_params: Mapping[str, Any]) -> Description:
        recipe, watch = self._recipe, self._supervision
        self._warn_of_workers()
        # A resumed run meets new episodes, not the ones that it began with.
        seed = seeds.derive(self._settings.seed, "envs from", self._ledger.steps)
        pool = self._ledger.pool = (
            Fleet(recipe, seed, watch)
            if self._settings.cluster
            else Pool(recipe.source, recipe.envs, recipe.workers, seed, watch)
        )
        self._thread.begin("starting the envs", is_timed=False)
        pool.announce(env_params)
        pool.start()
        pool.wait()
        return pool.description

    def describe_recordings(self, roster: Roster | None) -> Description:
        """For a run that has no env. A resumed one has its `roster` already."""
        if roster is not None:
            specs = {name: agent.spec for name, agent in roster.agents.items()}
        else:
            self._recordings = {
                x: self._read(x, None) for x in self._recipe.policies or [BEHAVIOUR]
            }
            specs = {name: x.spec for name, x in self._recordings.items() if x is not None}
        return Description(specs, None, dict.fromkeys(specs, (0,)))

    def furnish(self, name: str, agent: Agent, buffer: Buffer | None) -> Buffer:
        """An agent's buffer, new unless given, with its demonstrations where they belong."""
        episodes = self._recordings.pop(name, None) or self._read(name, agent.spec)
        if buffer is None:
            buffer = preparation.buffer_for(agent, self._recipe, episodes)
        now = episodes.steps if episodes else 0
        if (before := self._ledger.demos.setdefault(name, now)) != now:
            message = f"demos had {before:,} steps when the run began, and now has {now:,}."
            self._supervision.notify(Event("demos", message))
        if message := demos.supply(self._recipe, agent, episodes, buffer):
            self._supervision.notify(Event("demos", message, "info", {"policy": name}))
        return buffer

    def collector(self, roster: Roster, lineup: Lineup) -> Collecting:
        if (pool := self._ledger.pool) is None:
            return Playback(roster.learning)
        memories = {name: agent.memory for name, agent in roster.agents.items()}
        seed = seeds.derive(self._settings.seed, "actions from", self._ledger.steps)
        first = self._ledger.steps << 20  # Later than any round before a resume.
        if isinstance(pool, Fleet):
            return RemoteCollector(pool, memories, lineup, seed, self._thread, first)
        in_lockstep = self._settings.pace != "realtime"
        return Collector(
            pool, memories, lineup, seed, self._thread, first_round=first, in_lockstep=in_lockstep
        )

    def sign_of_life(self) -> None:
        """Between two pieces of a long load."""
        self._thread.begin("loading steps")
        if self._supervision.halt.is_set():
            raise Halted

    def _read(self, name: str, spec: Spec | None) -> Recording | None:
        def warn(message: str) -> None:
            self._supervision.notify(Event("demos", message))

        return demos.read(self._recipe, name, spec, self.sign_of_life, warn)

    def _warn_of_workers(self) -> None:
        asked, envs = self._settings.workers or 0, self._recipe.envs
        if asked > envs:
            message = f"workers={asked} is more than envs={envs}, so {envs} will run. "
            self._supervision.notify(Event("workers", message + "Raise envs to use more."))
        elif asked > (cores := system.usable_cores()) and not self._settings.cluster:
            message = (
                f"{asked} workers will share {cores} usable cores. The result is the same, but it "
                "is faster only if the env mostly waits."
            )
            self._supervision.notify(Event("workers", message))

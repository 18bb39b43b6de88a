"""A run's agents by policy name. Some may be frozen: they act, but do not learn."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Self

from paceline.actors.evaluator import match_agents
from paceline.agents.agent import Agent, Cadence
from paceline.config.run_config import RunConfig
from paceline.core import archive, seeds
from paceline.core.archive import Archive
from paceline.core.specs import Spec
from paceline.errors import InputError, suggestion
from paceline.runs import edits, loading
from paceline.runs.initializing import initialize

_ITERATIONS_PER_SEGMENT, _SHORTEST_ITERATION = 8, 32


class PolicyMap:
    def __init__(self, agents: dict[str, Agent], config: RunConfig) -> None:
        self.agents = agents
        self.frozen = frozenset(name for name in agents if config.policy(name).role.frozen)
        self.learning = {name: agent for name, agent in agents.items() if name not in self.frozen}
        if not self.learning:
            raise InputError("Every policy is frozen, so nothing would learn. Use evaluate.")
        self._config = config
        self.length = None if (left := self.steps_left({})) == math.inf else int(left)
        """The run's steps. Policies that have their own steps may overshoot it a little."""
        self.limits = {name: n for name in self.learning if (n := config.own_steps(name))}
        """For the policies that learn for a number of their own steps, as their schedules do."""
        env, arguments = config.source.name, ", ".join(map(str, config.source.kwargs))
        trained_on = f"{env} with the arguments {arguments}" if arguments else env
        for name, agent in agents.items():
            agent.planned_steps = self.limits.get(name, config.settings.steps)
            agent.wrappers, agent.trained_on = config.settings.wrappers, trained_on

    @classmethod
    def new(cls, config: RunConfig, specs: Mapping[str, Spec], warn: Callable[[str], None]) -> Self:
        for name in config.policies.keys() - specs.keys():
            problem = f"The policy {name} would play no agent. {suggestion(name, specs)}"
            if not config.source.capabilities.allows_unused_policies:
                raise InputError(problem)
            warn(problem)
        seed = config.settings.seed
        own_seeds = {n: seed if len(specs) == 1 else seeds.derive(seed, n) % 2**31 for n in specs}
        return cls({n: _new_agent(config, n, specs[n], own_seeds[n], warn) for n in specs}, config)

    @classmethod
    def restored(cls, config: RunConfig, state: Archive) -> Self:
        saved = loading.unpack(state)
        return cls({name: _rebuild(config, name, own) for name, own in saved.items()}, config)

    @property
    def updates(self) -> int:
        return sum(agent.updates for agent in self.learning.values())

    @property
    def shares(self) -> dict[str, float]:
        """A guess at each learning policy's share of the steps."""
        slots = {name: agent.spec.max_agents for name, agent in self.learning.items()}
        return {name: count / sum(slots.values()) for name, count in slots.items()}

    @property
    def cadence(self) -> Cadence:
        """Of the whole run. Several policies share short iterations: see `PolicyLearner`."""
        cadences = {name: agent.cadence for name, agent in self.learning.items()}
        if len(cadences) == 1:
            return next(iter(cadences.values()))
        shortest, shares = min(c.segment_steps for c in cadences.values()), self.shares
        return Cadence(
            max(shortest // _ITERATIONS_PER_SEGMENT, min(shortest, _SHORTEST_ITERATION)),
            sum(shares[name] * c.updates_per_step for name, c in cadences.items()),
            max(round(c.warmup_steps / shares[name]) for name, c in cadences.items()),
        )

    def steps_left(self, counts: Mapping[str, int]) -> float:
        return self._config.steps_left({name: counts.get(name, 0) for name in self.learning})

    def key(self, policy: str, metric: str) -> str:
        return metric if len(self.agents) == 1 else f"{policy}/{metric}"

    def live_settings(self) -> dict[str, float]:
        """By the keys that an edit would use."""
        return {
            key if len(self.agents) == 1 else f"{name}.{key}": value
            for name, agent in self.learning.items()
            for key, value in agent.live_settings().items()
        }

    def check_edit(self, settings: Mapping[str, Any]) -> None:
        for name, own in self.route(settings).items():
            self.agents[name].check_edit(own)

    def route(self, settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        return edits.route(settings, {k: agent.algorithm for k, agent in self.learning.items()})

    def to_archive(self) -> Archive:
        return archive_of(self.agents)

    def copies(self, state: Archive) -> dict[str, Agent]:
        """The agents as `to_archive` once gave them."""
        return {name: _rebuild(self._config, name, x) for name, x in loading.unpack(state).items()}

    def weights_sha256(self) -> str:
        digests = [agent.weights_sha256() for agent in self.agents.values()]
        return digests[0] if len(digests) == 1 else archive.digest({}, " ".join(digests))


def archive_of(agents: Mapping[str, Agent]) -> Archive:
    return loading.pack({name: agent.to_archive() for name, agent in agents.items()})


def only(agents: Mapping[str, Agent]) -> Agent:
    if len(agents) > 1:
        raise InputError(f"This run has the policies {', '.join(agents)}. Use agents[NAME].")
    return next(iter(agents.values()))


def _new_agent(
    config: RunConfig, name: str, spec: Spec, seed: int, warn: Callable[[str], None]
) -> Agent:
    policy = config.policy(name)
    source = policy.role.initialize_from or config.settings.initialize_from
    if source is None:
        return policy.algorithm.new_agent(spec, seed, warn)
    if isinstance(source, Agent):
        saved = source.to_archive()
    else:
        found, wanted = loading.unpack(loading.find(source, "last", warn)), policy.role.from_policy
        saved = loading.choose(found, wanted or name, or_only=not wanted, key="from_policy")
    if not policy.role.frozen:
        agent = policy.algorithm.new_agent(spec, seed, warn)
        partly = config.settings.initialize_partly
        initialize(agent, saved, partly, lambda text: warn(f"For {name}: {text}"))
        return agent
    agent = _rebuild(config, name, saved)
    match_agents({name: agent}, {name: spec})
    return agent


def _rebuild(config: RunConfig, name: str, saved: Archive) -> Agent:
    """A frozen policy brings its own algorithm, which need not be the config's."""
    algorithm, header = config.policy(name).algorithm, saved.header["agent"]
    kind = type(algorithm) if algorithm.name == header["algo"] else None
    parts = {key: part for key, part in algorithm.parts().items() if key in header["parts"]}
    return loading.rebuild(saved, kind, parts)

"""A run's agents: one for each of the env's behaviours, of which some may be frozen."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Self

from paceline.data import archive, seeds
from paceline.data.agent import Agent, Cadence
from paceline.data.archive import Archive
from paceline.data.specs import Spec
from paceline.errors import InputError, suggestion
from paceline.runs import edits, loading
from paceline.training.recipe import Recipe

_TICKS_PER_SEGMENT, _SHORTEST_TICK = 8, 32


class Roster:
    def __init__(self, agents: dict[str, Agent], recipe: Recipe) -> None:
        self.agents = agents
        self.frozen = frozenset(name for name in agents if recipe.policy(name).role.frozen)
        self.learning = {name: agent for name, agent in agents.items() if name not in self.frozen}
        if not self.learning:
            raise InputError("Every policy is frozen, so nothing would learn. Use evaluate.")
        self._recipe = recipe
        self.length = None if (left := self.steps_left({})) == math.inf else int(left)
        """Of the whole run. Policies that have their own steps may overshoot it a little."""
        self.limits = {name: n for name in self.learning if (n := recipe.own_steps(name))}
        """For the policies that learn for a number of their own steps, as their schedules do."""
        for name, agent in agents.items():
            agent.planned_steps = self.limits.get(name, recipe.settings.steps)

    @classmethod
    def new(cls, recipe: Recipe, specs: Mapping[str, Spec], warn: Callable[[str], None]) -> Self:
        for name in recipe.policies.keys() - specs.keys():
            problem = f"The policy {name} would play no agent. {suggestion(name, specs)}"
            if recipe.source.game is None:
                raise InputError(problem)
            warn(problem)  # One file often serves several scenes.
        seed = recipe.settings.seed
        own_seeds = {n: seed if len(specs) == 1 else seeds.derive(seed, n) % 2**31 for n in specs}
        return cls({n: _new_agent(recipe, n, specs[n], own_seeds[n], warn) for n in specs}, recipe)

    @classmethod
    def restored(cls, recipe: Recipe, state: Archive) -> Self:
        saved = loading.unpack(state)
        return cls({name: _rebuild(recipe, name, own) for name, own in saved.items()}, recipe)

    @property
    def updates(self) -> int:
        return sum(agent.updates for agent in self.learning.values())

    @property
    def shares(self) -> dict[str, float]:
        """A guess at each learning policy's share of the steps."""
        seats = {name: agent.spec.max_agents for name, agent in self.learning.items()}
        return {name: count / sum(seats.values()) for name, count in seats.items()}

    @property
    def cadence(self) -> Cadence:
        """The run's own, in its steps. Several policies share short ticks: see `training.lane`."""
        cadences = {name: agent.cadence for name, agent in self.learning.items()}
        if len(cadences) == 1:
            return next(iter(cadences.values()))
        shortest, shares = min(c.segment_steps for c in cadences.values()), self.shares
        return Cadence(
            max(shortest // _TICKS_PER_SEGMENT, min(shortest, _SHORTEST_TICK)),
            sum(shares[name] * c.updates_per_step for name, c in cadences.items()),
            max(round(c.warmup_steps / shares[name]) for name, c in cadences.items()),
        )

    def steps_left(self, counts: Mapping[str, int]) -> float:
        return self._recipe.steps_left({name: counts.get(name, 0) for name in self.learning})

    def key(self, policy: str, metric: str) -> str:
        return metric if len(self.agents) == 1 else f"{policy}/{metric}"

    def check_edit(self, settings: Mapping[str, Any]) -> None:
        for name, own in self.route(settings).items():
            self.agents[name].check_edit(own)

    def route(self, settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        return edits.route(settings, {k: agent.algorithm for k, agent in self.learning.items()})

    def to_archive(self) -> Archive:
        return self.archive_of(self.agents)

    @staticmethod
    def archive_of(agents: Mapping[str, Agent]) -> Archive:
        return loading.pack({name: agent.to_archive() for name, agent in agents.items()})

    def copies(self, state: Archive) -> dict[str, Agent]:
        """The agents as `to_archive` once gave them."""
        return {name: _rebuild(self._recipe, name, x) for name, x in loading.unpack(state).items()}

    def weights_sha256(self) -> str:
        digests = [agent.weights_sha256() for agent in self.agents.values()]
        return digests[0] if len(digests) == 1 else archive.digest({}, " ".join(digests))


def cast(agents: Mapping[str, Agent], specs: Mapping[str, Spec]) -> dict[str, str]:
    """For each of an env's behaviours, the name of the agent that plays it."""
    names = {}
    for behaviour, spec in specs.items():
        fitting = [name for name, agent in agents.items() if agent.spec.has_spaces_of(spec)]
        if behaviour not in fitting and (behaviour in agents or len(fitting) != 1):
            ours = "; ".join(f"{name} on {agent.spec}" for name, agent in agents.items())
            raise InputError(
                f"The env's {behaviour} has {spec}, and what was trained is {ours}. "
                "Use a matching env."
            )
        names[behaviour] = behaviour if behaviour in fitting else fitting[0]
    return names


def only(agents: Mapping[str, Agent]) -> Agent:
    if len(agents) > 1:
        raise InputError(f"This run has the policies {', '.join(agents)}. Use agents[NAME].")
    return next(iter(agents.values()))


def _new_agent(
    recipe: Recipe, name: str, spec: Spec, seed: int, warn: Callable[[str], None]
) -> Agent:
    policy = recipe.policy(name)
    source = policy.role.initialize_from or recipe.settings.initialize_from
    if source is None:
        return policy.algorithm.new_agent(spec, seed)
    if isinstance(source, Agent):
        saved = source.to_archive()
    else:
        found, wanted = loading.unpack(loading.find(source, "last", warn)), policy.role.from_policy
        saved = loading.choose(found, wanted or name, or_only=not wanted, key="from_policy")
    if not policy.role.frozen:
        agent = policy.algorithm.create(spec, seed)
        loading.initialize(agent, saved)
        return agent
    agent = _rebuild(recipe, name, saved)
    cast({name: agent}, {name: spec})
    return agent


def _rebuild(recipe: Recipe, name: str, saved: Archive) -> Agent:
    """A frozen policy brings its own algorithm, which need not be the recipe's."""
    algorithm = recipe.policy(name).algorithm
    kind = type(algorithm) if algorithm.name == saved.header["agent"]["algo"] else None
    parts = {
        k: part for k, part in algorithm.parts().items() if k in saved.header["agent"]["parts"]
    }
    return loading.rebuild(saved, kind, parts)

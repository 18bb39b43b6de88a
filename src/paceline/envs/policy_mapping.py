"""Which policy plays each of an env's agents, on which team, and in which slot."""

import heapq
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

from paceline.core.specs import Spec
from paceline.errors import InputError

_USUAL_SLOTS, _MAX_SLOTS = 64, 1024


class SlotAllocator:
    """Gives each live agent an index below `max_agents`. The lowest free one is used first."""

    def __init__(self, specs: Mapping[str, Spec]) -> None:
        self._specs = specs
        self._free = {name: list(range(spec.max_agents)) for name, spec in specs.items()}

    def acquire(self, behaviour: str) -> int:
        if not self._free[behaviour]:
            raise InputError(
                f"Over {self._specs[behaviour].max_agents} agents of the policy {behaviour} are "
                "playing at once. Raise max_agents."
            )
        return heapq.heappop(self._free[behaviour])

    def release(self, behaviour: str, slot: int) -> None:
        heapq.heappush(self._free[behaviour], slot)


class Assignment(NamedTuple):
    behaviour: str
    team: int
    """From 1, or 0 for none. Agents with the same behaviour and team are a group."""


@dataclass(frozen=True)
class MappingRules:
    """What the user asked for. Agents are matched by patterns, such as "red_*"."""

    policies: Mapping[str, Sequence[str]] = field(default_factory=dict)
    teams: Sequence[Sequence[str]] = ()
    needs_teams: bool = False
    max_agents: int | None = None

    def policy_of(self, agent: Hashable) -> str | None:
        names, patterns = self._policy_patterns
        found = patterns.matching(str(agent))
        return names[min(found)] if found else None

    @cached_property
    def _policy_patterns(self) -> tuple[list[str], "_Patterns"]:
        return list(self.policies), _Patterns(list(self.policies.values()))


class PolicyMapping:
    """`MappingRules`, applied to one env. Unmatched agents with equal spaces share a policy."""

    def __init__(
        self,
        rules: MappingRules,
        known: Mapping[Any, Spec],
        is_complete: bool,
        own_policies: Mapping[Any, str] = MappingProxyType({}),
    ) -> None:
        """Unless `known` is complete, agents with other names may join later.

        `own_policies` has the env's own choice for an agent, which only `rules` override.
        """
        self._own_policies = own_policies
        self._rules, self._spaces, self._shared = rules, dict[str, Spec](), dict[Spec, str]()
        self._is_settled = False
        if is_complete:
            _check_patterns(rules, [str(agent) for agent in known])
        unnamed: dict[Spec, list[str]] = {spec: [] for spec in known.values()}
        for agent, spec in known.items():
            if not self._named_policy(agent):
                unnamed[spec].append(str(agent))
        self._taken = set(rules.policies)
        for spec, alike in unnamed.items():
            if alike:
                self._shared[spec] = self._take_name(alike)
        self._teams = _Patterns(rules.teams or (_infer_teams(known) if rules.needs_teams else ()))
        self.known = {agent: self.assign(agent, spec) for agent, spec in known.items()}
        self._is_settled = True
        team_sizes = {behaviour: Counter[int]() for behaviour in self._spaces}
        for behaviour, team in self.known.values():
            team_sizes[behaviour][team] += 1

        self.specs, self.teams = dict[str, Spec](), dict[str, tuple[int, ...]]()
        for behaviour, spaces in self._spaces.items():
            sizes = team_sizes[behaviour]
            count = sizes.total()
            slots = min(count, _MAX_SLOTS) if is_complete else max(count, _USUAL_SLOTS)
            slots = rules.max_agents or slots
            group = min(slots, max(sizes.values())) if is_complete else slots
            self.specs[behaviour] = Spec(spaces.observations, spaces.actions, slots, 1, group)
            self.teams[behaviour] = tuple(sorted(sizes))

    def assign(self, agent: Hashable, spaces: Spec) -> Assignment:
        behaviour = self._named_policy(agent) or self._shared.get(spaces)
        if behaviour is None or (self._is_settled and behaviour not in self._spaces):
            raise InputError(
                f"The agent {agent!r} is of a kind that the env did not start with. List one such "
                "agent in possible_agents."
            )
        if self._spaces.setdefault(behaviour, spaces) != spaces:
            raise InputError(
                f"The policy {behaviour} would play {agent!r}, which has {spaces}, and others with "
                f"{self._spaces[behaviour]}. Give them separate policies."
            )
        team = min(self._teams.matching(str(agent)), default=-1) + 1
        if not team and self._teams.count:
            raise InputError(f"The agent {agent!r} is in none of the teams. Add it to one.")
        return Assignment(behaviour, team)

    def _named_policy(self, agent: Hashable) -> str | None:
        return self._rules.policy_of(agent) or self._own_policies.get(agent)

    def _take_name(self, agents: list[str]) -> str:
        stems = {_stem(agent) for agent in agents}
        options = [*(stems if len(stems) == 1 else ["agent"]), re.sub(r"[^\w-]", "_", agents[0])]
        fallback = f"{options[-1]}_{len(self._taken)}"
        name = next((name for name in options if name not in self._taken), fallback)
        self._taken.add(name)
        return name


def _infer_teams(known: Iterable[Hashable]) -> list[list[str]]:
    """By name, as in red_0 and blue_0. Failing that, two agents are opponents."""
    names = [str(agent) for agent in known]
    stems = list(dict.fromkeys(map(_stem, names)))
    if len(stems) > 1:
        return [[f"{x}", f"{x}[0-9]*", f"{x}[_ .-][0-9]*"] for x in stems]
    if len(names) == 2:
        return [[name] for name in names]
    raise InputError(
        f"Self-play needs teams, and {_listed(names)} do not show theirs. Give them, as in "
        f"teams: [[{names[0]}], [{names[-1]}]]."
    )


def name_patterns(name: str) -> list[str]:
    """The patterns that match a name, alone or with a suffix."""
    return [name, f"{name}_*", f"{name}[0-9]*"]


def _check_patterns(rules: MappingRules, names: list[str]) -> None:
    wanted: list[Sequence[str]] = []  # Each of these lists must match some agent.
    for patterns in (*rules.policies.values(), *rules.teams):
        is_one_name = list(patterns) == name_patterns(patterns[0])
        wanted += [patterns] if is_one_name else [[x] for x in patterns]
    matched = set[int]().union(*map(_Patterns(wanted).matching, names))
    for index, own in enumerate(wanted):
        if index not in matched:
            raise InputError(f"No agent matches {own[0]}. The env has {_listed(names)}.")
    for policy in rules.policies.keys() - set(map(rules.policy_of, names)):
        raise InputError(f"Earlier policies take all the agents of {policy}. List it first.")
    teams = _Patterns(rules.teams)
    for name in names:
        if len(teams.matching(name)) > 1:
            raise InputError(f"The agent {name} is in several teams. Leave it in one.")


class _Patterns:
    """Lists of patterns. They are indexed by prefix, since there may be one for every agent."""

    def __init__(self, lists: Sequence[Sequence[str]]) -> None:
        self.count = len(lists)
        self._by_prefix: dict[str, list[tuple[int, str]]] = {}
        for index, patterns in enumerate(lists):
            for pattern in patterns:
                prefix = re.split(r"[*?\[]", pattern, maxsplit=1)[0]
                self._by_prefix.setdefault(prefix, []).append((index, pattern))

    def matching(self, name: str) -> set[int]:
        """The indices of the lists that have a pattern for `name`."""
        return {
            index
            for length in range(len(name) + 1)
            for index, pattern in self._by_prefix.get(name[:length], ())
            if name == pattern or fnmatchcase(name, pattern)
        }


def _stem(name: str) -> str:
    """The name without its number: "red" for red_0."""
    return re.sub(r"[^\w-]", "_", re.sub(r"[_ .-]?\d+$", "", name)) or "agent"


def _listed(names: list[str]) -> str:
    return ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")

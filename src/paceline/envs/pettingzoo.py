"""PettingZoo envs, parallel and turn-based. Only their interface is needed, not the package."""

import copy
import heapq
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from paceline.core.rows import Status
from paceline.core.specs import Spec
from paceline.envs.interface import StepWriter
from paceline.envs.options import Options, call_reset
from paceline.envs.policy_mapping import MappingRules, Place, PolicyMapping
from paceline.errors import InputError


def is_zoo_env(env: Any) -> bool:
    kinds = {cls.__name__ for cls in type(env).__mro__}
    return bool(kinds & {"ParallelEnv", "AECEnv"}) or hasattr(env, "possible_agents")


def adapt(env: Any, mapping_rules: MappingRules) -> "ZooEnv":
    return (TurnBasedEnv if hasattr(env, "last") else ParallelEnv)(env, mapping_rules)


@dataclass
class _Player:
    behaviour: str
    team: int
    seat: int
    obs: Any = None
    """Its latest, which stands in if it leaves without a final one."""


class ZooEnv(ABC):
    """An agent holds a seat while it plays, so that ever new names take no more room."""

    episode_limit: int | None = None

    def __init__(self, env: Any, mapping_rules: MappingRules) -> None:
        self.wrapped, self._options = env, Options()
        agents = list(getattr(env, "possible_agents", None) or ())
        if not (is_complete := bool(agents)):
            env.reset()
            agents = list(env.agents)
        if not agents:
            raise InputError("The env has no agents. List them in possible_agents.")
        spaces = {agent: self._spaces(agent) for agent in agents}
        self._seating = PolicyMapping(mapping_rules, spaces, is_complete)
        self._places = self._seating.places
        self.specs, self.teams = self._seating.specs, self._seating.teams
        self._players: dict[Hashable, _Player] = {}
        self._free: dict[str, list[int]] = {}
        self._asking: dict[str, list[Hashable]] = {}
        self._owed: dict[Hashable, Any] = {}  # Rewards that no row has carried yet.

    def reset(self, seed: int | None, out: StepWriter) -> None:
        self._players, self._asking, self._owed = {}, {}, {}
        self._free = {name: list(range(spec.max_agents)) for name, spec in self.specs.items()}
        self._begin(call_reset(self.wrapped.reset, seed, self._options.draw(seed)), out)

    def step(self, actions: Mapping[str, Sequence[Any]], out: StepWriter) -> bool:
        asking, self._asking = self._asking, {}
        pairs = (zip(agents, actions[name], strict=True) for name, agents in asking.items())
        self._advance({agent: action for part in pairs for agent, action in part}, out)
        return not self.wrapped.agents

    def receive(self, letter: Any) -> None:
        self._options.samplers = letter

    def close(self) -> None:
        if hasattr(self.wrapped, "close"):
            self.wrapped.close()

    @abstractmethod
    def _begin(self, result: Any, out: StepWriter) -> None:
        """`result` is what `reset` returned."""

    @abstractmethod
    def _advance(self, actions: dict[Hashable, Any], out: StepWriter) -> None: ...

    def _ask(self, agent: Hashable, obs: Any, info: Any, out: StepWriter) -> None:
        if (player := self._players.get(agent)) is None:
            player = self._players[agent] = self._seat(agent)
            self._add(player, Status.FIRST, 0.0, obs, info, out)
        else:
            self._add(player, Status.MIDDLE, self._owed.pop(agent, 0.0), obs, info, out)
        self._asking.setdefault(player.behaviour, []).append(agent)

    def _end(self, agent: Hashable, status: int, obs: Any, info: Any, out: StepWriter) -> None:
        reward = self._owed.pop(agent, 0.0)
        if (player := self._players.pop(agent, None)) is not None:  # Else it never had a turn.
            self._add(player, status, reward, player.obs if obs is None else obs, info, out)
            heapq.heappush(self._free[player.behaviour], player.seat)

    def _pay(self, agent: Hashable, reward: Any) -> None:
        if reward is None:
            raise InputError(f"The reward for {agent!r} is None. Return a number.")
        self._owed[agent] = self._owed.get(agent, 0.0) + reward

    def _add(
        self, player: _Player, status: int, reward: Any, obs: Any, info: Any, out: StepWriter
    ) -> None:
        mask, player.obs = None, obs
        if info and isinstance(info, Mapping):
            mask = info.get("action_mask")
            out.record(info)
        group = max(1, player.team)
        out.add(player.behaviour, player.seat, status, reward, obs, mask, group, player.team)

    def _seat(self, agent: Hashable) -> _Player:
        place: Place = self._places.get(agent) or self._seating.place(agent, self._spaces(agent))
        if not self._free[place.behaviour]:
            raise InputError(
                f"Over {self.specs[place.behaviour].max_agents} agents of the policy "
                f"{place.behaviour} are playing at once. Raise max_agents."
            )
        return _Player(*place, heapq.heappop(self._free[place.behaviour]))

    def _spaces(self, agent: Hashable) -> Spec:
        def space(kind: str) -> Any:
            table = vars(self.wrapped).get(f"{kind}s")
            if isinstance(table, Mapping) and agent in table and not self._overrides(kind):
                return table[agent]
            if not callable(found := getattr(self.wrapped, kind, None)):
                raise InputError(f"The env has no {kind}(agent). Add that method.")
            return found(agent)

        return Spec.from_spaces(space("observation_space"), space("action_space"))

    def _overrides(self, method: str) -> bool:
        """PettingZoo's own fallback to the dict of spaces comes with a warning."""
        name = getattr(getattr(self.wrapped, method, None), "__qualname__", "AECEnv.")
        return not name.startswith(("AECEnv.", "ParallelEnv."))


class ParallelEnv(ZooEnv):
    """An agent decides whenever it is given an observation."""

    _is_over = False

    def _begin(self, result: Any, out: StepWriter) -> None:
        obs, infos = result if isinstance(result, tuple) else (result, {})
        self._ask_all(obs, infos, (), out)

    def _advance(self, actions: dict[Hashable, Any], out: StepWriter) -> None:
        result = self.wrapped.step(actions)
        if not isinstance(result, tuple) or len(result) != 5:
            raise InputError(
                "step should return (observations, rewards, terminations, truncations, infos), "
                "each a dict by agent."
            )
        obs, rewards, terminations, truncations, infos = result
        living = set(self.wrapped.agents)
        for agent, reward in rewards.items():
            if agent in living or agent in self._players:
                self._pay(agent, reward)
        ended = set()
        for agent in {**self._players, **self._owed, **obs}:
            is_cut = truncations.get(agent)
            if terminations.get(agent) or is_cut or agent not in living:
                status = Status.after(terminations.get(agent) or not is_cut, is_cut)
                self._end(agent, status, obs.get(agent), infos.get(agent), out)
                ended.add(agent)
        self._is_over = living <= ended  # Some envs never empty their list of agents.
        self._ask_all(obs, infos, ended, out)

    def step(self, actions: Mapping[str, Sequence[Any]], out: StepWriter) -> bool:
        return super().step(actions, out) or self._is_over

    def _ask_all(self, obs: Any, infos: Any, ended: Any, out: StepWriter) -> None:
        if not isinstance(obs, Mapping):
            raise InputError("The observations should be a dict by agent. Return one.")
        for agent in self.wrapped.agents:
            if agent in obs and agent not in ended:
                self._ask(agent, obs[agent], infos.get(agent), out)


class TurnBasedEnv(ZooEnv):
    """One agent decides in each round."""

    _listed: Any = None
    """The env's agents at the previous turn."""

    def _begin(self, result: Any, out: StepWriter) -> None:
        self._pass_turn(out)

    def _advance(self, actions: dict[Hashable, Any], out: StepWriter) -> None:
        for action in actions.values():
            self.wrapped.step(action)
        self._pass_turn(out)

    def _pass_turn(self, out: StepWriter) -> None:
        env = self.wrapped
        while env.agents:
            agent = env.agent_selection
            obs, reward, terminated, truncated, info = env.last()
            self._pay(agent, reward)
            if not (terminated or truncated):
                break
            self._end(agent, Status.after(terminated, truncated), obs, info, out)
            env.step(None)
        # A turn is one agent's step, so it must not loop over all of them unless some have changed.
        if env.agents != self._listed:
            self._listed = copy.copy(env.agents)
            living = set(self._listed)
            for gone in [other for other in self._players if other not in living]:
                self._end(gone, Status.TERMINATED, None, None, out)
        if env.agents:
            self._ask(agent, obs, info, out)

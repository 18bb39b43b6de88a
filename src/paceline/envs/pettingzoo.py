"""PettingZoo envs, parallel and turn-based. Only their interface is needed, not the package."""

import copy
from abc import abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from paceline.core.rows import Status
from paceline.core.specs import Spec
from paceline.envs.gymnasium import reset_env
from paceline.envs.interface import Simulator, StepWriter, split_actions
from paceline.envs.policy_mapping import Assignment, MappingRules, PolicyMapping, SlotAllocator
from paceline.errors import InputError


def is_zoo_env(env: Any) -> bool:
    kinds = {cls.__name__ for cls in type(env).__mro__}
    return bool(kinds & {"ParallelEnv", "AECEnv"}) or hasattr(env, "possible_agents")


def adapt(env: Any, mapping_rules: MappingRules) -> "ZooEnv":
    return (TurnBasedEnv if hasattr(env, "last") else ParallelEnv)(env, mapping_rules)


@dataclass
class _LiveAgent:
    behaviour: str
    team: int
    slot: int
    obs: Any = None
    """Its latest, which is used if it leaves without a final one."""


class ZooEnv(Simulator):
    def __init__(self, env: Any, mapping_rules: MappingRules) -> None:
        self.wrapped = env
        agents = list(getattr(env, "possible_agents", None) or ())
        if not (is_complete := bool(agents)):
            env.reset()
            agents = list(env.agents)
        if not agents:
            raise InputError("The env has no agents. List them in possible_agents.")
        spaces = {agent: self._spaces(agent) for agent in agents}
        self._mapping = PolicyMapping(mapping_rules, spaces, is_complete)
        self.specs, self.teams = self._mapping.specs, self._mapping.teams

    def reset(self, seed: int | None, out: StepWriter) -> None:
        self._live: dict[Hashable, _LiveAgent] = {}
        self._waiting: dict[str, list[Hashable]] = {}  # For an action, by behaviour.
        self._rewards: dict[Hashable, Any] = {}  # Earned since each agent's last row.
        self._slots = SlotAllocator(self.specs)
        self._begin(reset_env(self.wrapped, seed, self.draw_env_params(seed) or None), out)

    def step(self, actions: Mapping[str, Any], out: StepWriter) -> bool:
        waiting, self._waiting = self._waiting, {}
        by_agent: dict[Hashable, Any] = {}
        for name, agents in waiting.items():
            each = split_actions(self.specs[name].actions, actions[name])
            by_agent.update(zip(agents, each, strict=True))
        return self._advance(by_agent, out)

    def close(self) -> None:
        if hasattr(self.wrapped, "close"):
            self.wrapped.close()

    @abstractmethod
    def _begin(self, result: Any, out: StepWriter) -> None:
        """`result` is what `reset` returned."""

    @abstractmethod
    def _advance(self, actions: dict[Hashable, Any], out: StepWriter) -> bool:
        """Returns whether every agent has ended."""

    def _assignment(self, agent: Hashable) -> Assignment:
        return self._mapping.known.get(agent) or self._mapping.assign(agent, self._spaces(agent))

    def _request_action(self, agent: Hashable, obs: Any, info: Any, out: StepWriter) -> None:
        if (live := self._live.get(agent)) is None:
            behaviour, team = self._assignment(agent)
            live = self._live[agent] = _LiveAgent(behaviour, team, self._slots.acquire(behaviour))
            self._add(live, Status.FIRST, 0.0, obs, info, out)
        else:
            self._add(live, Status.MIDDLE, self._rewards.pop(agent, 0.0), obs, info, out)
        self._waiting.setdefault(live.behaviour, []).append(agent)

    def _end(self, agent: Hashable, status: int, obs: Any, info: Any, out: StepWriter) -> None:
        reward = self._rewards.pop(agent, 0.0)
        if (live := self._live.pop(agent, None)) is not None:  # Else it never had a turn.
            self._add(live, status, reward, live.obs if obs is None else obs, info, out)
            self._slots.release(live.behaviour, live.slot)

    def _add_reward(self, agent: Hashable, reward: Any) -> None:
        if reward is None:
            raise InputError(f"The reward for {agent!r} is None. Return a number.")
        self._rewards[agent] = self._rewards.get(agent, 0.0) + reward

    def _add(
        self, live: _LiveAgent, status: int, reward: Any, obs: Any, info: Any, out: StepWriter
    ) -> None:
        mask, live.obs = None, obs
        if info and isinstance(info, Mapping):
            mask = info.get("action_mask")
            out.record(info)
        row = live.behaviour, live.slot, status, reward, obs, mask
        out.add(*row, group=max(1, live.team), team=live.team, info=info)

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
    """An agent acts whenever it is given an observation."""

    def _begin(self, result: Any, out: StepWriter) -> None:
        obs, infos = result if isinstance(result, tuple) else (result, {})
        self._request_actions(obs, infos, (), out)

    def _advance(self, actions: dict[Hashable, Any], out: StepWriter) -> bool:
        result = self.wrapped.step(actions)
        if not isinstance(result, tuple) or len(result) != 5:
            raise InputError(
                "step should return (observations, rewards, terminations, truncations, infos), "
                "each a dict by agent."
            )
        obs, rewards, terminations, truncations, infos = result
        living = set(self.wrapped.agents)
        for agent, reward in rewards.items():
            if agent in living or agent in self._live:
                self._add_reward(agent, reward)
        ended = set()
        for agent in {**self._live, **self._rewards, **obs}:
            truncated = truncations.get(agent)
            if terminations.get(agent) or truncated or agent not in living:
                status = Status.after(terminations.get(agent) or not truncated, truncated)
                self._end(agent, status, obs.get(agent), infos.get(agent), out)
                ended.add(agent)
        self._request_actions(obs, infos, ended, out)
        return living <= ended  # Some envs never empty their list of agents.

    def _request_actions(self, obs: Any, infos: Any, ended: Any, out: StepWriter) -> None:
        if not isinstance(obs, Mapping):
            raise InputError("The observations should be a dict by agent. Return one.")
        for agent in self.wrapped.agents:
            if agent in obs and agent not in ended:
                self._request_action(agent, obs[agent], infos.get(agent), out)


class TurnBasedEnv(ZooEnv):
    """One agent acts in each round."""

    _listed: Any = None
    """The env's agents at the previous turn."""

    def _begin(self, result: Any, out: StepWriter) -> None:
        self._pass_turn(out)

    def _advance(self, actions: dict[Hashable, Any], out: StepWriter) -> bool:
        for action in actions.values():
            self.wrapped.step(action)
        self._pass_turn(out)
        return not self.wrapped.agents

    def _pass_turn(self, out: StepWriter) -> None:
        env = self.wrapped
        while env.agents:
            agent = env.agent_selection
            obs, reward, terminated, truncated, info = env.last()
            self._add_reward(agent, reward)
            if not (terminated or truncated):
                break
            self._end(agent, Status.after(terminated, truncated), obs, info, out)
            env.step(None)
        # A turn is one agent's step, so it must not loop over all of them unless some have changed.
        if env.agents != self._listed:
            self._listed = copy.copy(env.agents)
            living = set(self._listed)
            for gone in [other for other in self._live if other not in living]:
                self._end(gone, Status.TERMINATED, None, None, out)
        if env.agents:
            self._request_action(agent, obs, info, out)

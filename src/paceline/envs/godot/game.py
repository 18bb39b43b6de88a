"""A Godot game as a `Simulator`. All its agents act at every step, and each restarts by itself."""

import collections
import reprlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from paceline.core.rows import Status
from paceline.core.specs import Spec
from paceline.envs.godot import spaces
from paceline.envs.godot.connection import Connection
from paceline.envs.godot.settings import GodotEnv
from paceline.envs.interface import Simulator, StartInfo, StepWriter, split_actions
from paceline.envs.policy_mapping import MappingRules, PolicyMapping, SlotAllocator
from paceline.errors import InputError

_VERSION = {"major_version": "0", "minor_version": "7"}
_USUAL_POLICY = "shared_policy"
_MAX_AGENTS = 2**16


class _Agent(NamedTuple):
    behaviour: str
    team: int
    slot: int


class Game(Simulator):
    resets_itself = True
    can_reseed = False  # It is seeded only as it starts.
    _errors_reported = 0

    def __init__(self, settings: GodotEnv, mapping_rules: MappingRules, start: StartInfo) -> None:
        self._connection = Connection(settings, start)
        self.errors = self._connection.script_errors.found
        try:
            self._connection.send("handshake", **_VERSION)
            self._connection.send("env_info")
            self._describe(self._connection.receive("env_info"), mapping_rules)
        except BaseException:
            self.close()
            raise

    def reset(self, seed: int | None, out: StepWriter) -> None:
        self._connection.send("reset")
        observations = self._column(self._connection.receive("reset"), "obs")
        for agent, sent in zip(self._agents, observations, strict=True):
            self._add(agent, Status.FIRST, 0.0, self._observation(agent, sent), out)

    def step(self, actions: Mapping[str, Any], out: StepWriter) -> bool:
        chosen = {k: iter(split_actions(self.specs[k].actions, x)) for k, x in actions.items()}
        in_order = (next(chosen[agent.behaviour]) for agent in self._agents)
        as_lists = [{k: np.asarray(x).tolist() for k, x in action.items()} for action in in_order]
        self._connection.send("action", action=as_lists)
        message = self._connection.receive("step")
        columns = (self._column(message, key) for key in ("obs", "reward", "done"))
        infos = self._column(message, "info") if "info" in message else [None] * self._count
        for agent, sent, reward, is_done, info in zip(self._agents, *columns, infos, strict=True):
            obs, reward = self._observation(agent, sent), np.nan if reward is None else reward
            # The game has usually reset the agent by now, so its last observation is lost, and a
            # time limit cannot be bootstrapped from. The plugin has one flag for both endings.
            self._add(
                agent, Status.TERMINATED if is_done else Status.MIDDLE, reward, obs, out, info
            )
            if is_done:
                self._add(agent, Status.FIRST, 0.0, obs, out)
            if info and isinstance(info, dict):
                out.record(info)
        for error in self.errors[self._errors_reported :]:
            self._errors_reported += 1
            print(f"Warning: {error} It goes on, and repeats are not shown.", flush=True)
        return False

    def close(self) -> None:
        self._connection.close()

    def _describe(self, message: dict[str, Any], rules: MappingRules) -> None:
        """An agent is named by its policy and a number, as in "shared_policy_0"."""
        count = message.get("n_agents")
        if not isinstance(count, int | float) or not 1 <= count <= _MAX_AGENTS:
            raise InputError(f"The game has {count!r} agents. Give it from 1 to {_MAX_AGENTS:,}.")
        self._count = int(count)
        # Older plugins send one space for all the agents, and no policy names.
        message = {"agent_policy_names": _USUAL_POLICY} | message
        keys = "agent_policy_names", "observation_space", "action_space"
        message |= {k: [x] * self._count for k in keys if not isinstance(x := message.get(k), list)}
        specs, policies, numbers = {}, {}, collections.Counter[str]()
        for name, observations, actions in zip(
            *(self._column(message, k) for k in keys), strict=True
        ):
            policy = str(name or _USUAL_POLICY).replace("/", "_").replace("\\", "_")
            agent = f"{policy}_{numbers[policy]}"
            numbers[policy] += 1
            policies[agent] = policy
            specs[agent] = Spec(
                spaces.observation_space(observations), spaces.action_space(actions)
            )
        mapping = PolicyMapping(rules, specs, is_complete=True, own_policies=policies)
        self.specs = {k: replace(x, export_form="godot") for k, x in mapping.specs.items()}
        self.teams, slots = mapping.teams, SlotAllocator(self.specs)
        self._agents = [_Agent(*x, slots.acquire(x.behaviour)) for x in mapping.known.values()]

    def _column(self, message: dict[str, Any], key: str) -> list[Any]:
        """A field that has an entry for each agent."""
        if not isinstance(values := message.get(key), list) or len(values) != self._count:
            raise InputError(
                f"The game sent {reprlib.repr(values)} as {key}. It should be a list with an entry "
                f"for each of its {self._count} agents. Do not add or free agents during play."
            )
        return values

    def _observation(self, agent: _Agent, sent: Any) -> Any:
        return spaces.read_observation(self.specs[agent.behaviour].observations, sent)

    def _add(
        self, agent: _Agent, status: int, reward: Any, obs: Any, out: StepWriter, info: Any = None
    ) -> None:
        """A scene often holds many arenas, so agents are a group only if the user gave teams."""
        row = agent.behaviour, agent.slot, status, reward, obs
        out.add(*row, group=agent.team, team=agent.team, info=info)

"""Tiny PettingZoo envs."""

import os
import random
import time

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

BOX = spaces.Box(-np.inf, np.inf, (2,), np.float32)


class Game(ParallelEnv):
    """Subclasses write `begin`, `observe`, and `play`, which returns rewards and who has ended."""

    metadata = {}  # noqa: RUF012
    length = 5

    def observation_space(self, agent):
        return BOX

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed)
        self.time, self.options = 0, options
        self.begin()
        return {agent: self.observe(agent) for agent in self.agents}, {}

    def begin(self):
        self.agents = list(self.possible_agents)

    def step(self, actions):
        self.time += 1
        rewards, ended = self.play(actions)
        obs = {agent: self.observe(agent) for agent in self.agents}
        terminated = {agent: agent in ended or self.time == self.length for agent in self.agents}
        self.agents = [agent for agent in self.agents if not terminated[agent]]
        return obs, rewards, terminated, dict.fromkeys(obs, False), {}


class Signs(Game):
    """Each agent is paid for matching its own sign: cats by a choice, and the dog by a push."""

    possible_agents = ("cat_0", "cat_1", "dog")

    def __init__(self, jitter=0.0):
        self.jitter, self.signs = jitter, {}

    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,)) if agent == "dog" else spaces.Discrete(2)

    def observe(self, agent):
        self.signs[agent] = self.rng.choice([-1, 1])
        return np.float32([self.signs[agent], 0])

    def play(self, actions):
        time.sleep(random.random() * self.jitter)
        signs = {agent: 1 if np.ravel(action)[0] > 0 else -1 for agent, action in actions.items()}
        return {agent: float(sign == self.signs[agent]) for agent, sign in signs.items()}, ()


class Sacrifice(Game):
    """The scout may leave. If it does so at once, the one who stays is paid three steps later.

    Staying earns the scout a little. So only credit after its own end can teach it to leave.
    """

    possible_agents = ("agent_0", "agent_1")

    def observe(self, agent):
        return np.float32([agent == "agent_0", self.time])

    def play(self, actions):
        leaves = actions.get("agent_0") == 1
        self.has_left = leaves if self.time == 1 else self.has_left
        rewards = {"agent_1": float(self.has_left and self.time == 4)}
        if "agent_0" in actions:
            rewards["agent_0"] = 0.02 * (not leaves)
        return rewards, ["agent_0"] if leaves else []


class Visitors(Game):
    """Agents with ever new names join, stay three turns, and are asked only at every other step.

    An agent sees its age in turns, and is paid 1 at every step of the env.
    """

    length = 40

    def begin(self):
        self.agents, self.born = [], {}
        self.admit()

    def admit(self):
        self.agents.append(name := f"visitor_{self.rng.integers(2**60)}")
        self.born[name] = self.time

    def observe(self, agent):
        return np.float32([(self.time - self.born[agent]) / 2, 0])

    def step(self, actions):
        if set(actions) != {a for a in self.agents if (self.time - self.born[a]) % 2 == 0}:
            os._exit(99)
        obs, *rest = super().step(actions)
        return {a: x for a, x in obs.items() if x[0] % 1 == 0}, *rest

    def play(self, actions):
        rewards = dict.fromkeys(self.agents, 1.0)
        if self.time < self.length - 6:
            self.admit()
        return rewards, [agent for agent in self.agents if self.time - self.born[agent] == 6]


class Duel(Game):
    """One move each. The higher number wins."""

    length = 1

    def __init__(self, is_symmetric=True):
        self.possible_agents = ["player_1", "player_2"] if is_symmetric else ["red_0", "blue_0"]

    def action_space(self, agent):
        return spaces.Discrete(4 if agent == "blue_0" else 5)

    def observe(self, agent):
        return np.float32([self.possible_agents.index(agent), 0])

    def play(self, actions):
        first, second = self.possible_agents
        result = float(np.sign(actions[first] - actions[second]))
        return {first: result, second: -result}, ()

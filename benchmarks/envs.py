"""Envs for the benchmarks."""

import ctypes
import os
import random
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import RecordEpisodeStatistics, TransformObservation, TransformReward


def rescaled(id: str, reward_scale: float) -> gym.Env:
    """Observations times 1,000 and shifted by 5,000. It has no preset."""
    env = gym.make(id)
    space = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape, np.float32)
    env = TransformObservation(env, lambda obs: obs * 1000 + 5000, space)
    return TransformReward(env, lambda reward: reward * reward_scale)


def with_returns(id: str) -> gym.Env:
    """Puts each episode's return in `info`, and so in the reports."""
    return RecordEpisodeStatistics(gym.make(id))


class Synthetic(gym.Env):
    """Random observations. Sleeps for `sleep` seconds a step, plus up to `jitter`.

    Given a folder `waits`, it notes there the longest time that it stood between two steps.
    """

    def __init__(self, size=24, discrete=False, sleep=0.0, jitter=0.0, waits=None):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, tuple(np.ravel(size)), np.float32)
        self.action_space = gym.spaces.Discrete(4) if discrete else gym.spaces.Box(-1, 1, (2,))
        self.sleep, self.jitter, self.waits = sleep, jitter, waits
        self.longest, self.left_at, self.seeded_resets = 0.0, None, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeded_resets += seed is not None
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        if self.left_at is not None:
            self.longest = max(self.longest, time.perf_counter() - self.left_at)
        if self.sleep or self.jitter:
            time.sleep(self.sleep + random.random() * self.jitter)
        self.time += 1
        reward = float(np.sum(action) * self.obs.flat[0])
        result = self.observe(), reward, False, self.time == 200, {}
        self.left_at = time.perf_counter()
        return result

    def observe(self):
        self.obs = self.np_random.standard_normal(self.observation_space.shape, np.float32)
        return self.obs

    def close(self):
        is_training = self.seeded_resets == 1  # Evaluation seeds every episode.
        if self.waits is not None and is_training:
            Path(self.waits, f"{os.getpid()}-{id(self)}.wait").write_text(str(self.longest))


class Unreliable(gym.Wrapper):
    """CartPole that hangs, crashes or gives NaN at random, `faults` times among all its copies."""

    KINDS = ("sleep", "hold_gil", "raise", "exit", "segfault", "nan_obs", "nan_reward")

    def __init__(self, folder, faults, rate):
        super().__init__(gym.make("CartPole-v1"))
        self.folder, self.faults, self.rate = Path(folder), faults, rate
        self.has_stepped, self.rng = False, random.Random()

    def step(self, action):
        if not self.has_stepped:
            self.has_stepped = True
            with (self.folder / "first-steps").open("a") as log:
                log.write(f"{time.time()}\n")
        obs, reward, *rest = self.env.step(action)
        kind = self.take_fault() if self.rng.random() < self.rate else None
        if kind == "sleep":
            time.sleep(1e6)
        elif kind == "hold_gil":
            ctypes.PyDLL(None).sleep(10**6)
        elif kind == "raise":
            raise RuntimeError("injected")
        elif kind == "exit":
            os._exit(1)
        elif kind == "segfault":
            ctypes.string_at(0)
        return (
            obs * np.nan if kind == "nan_obs" else obs,
            np.nan if kind == "nan_reward" else reward,
            *rest,
        )

    def take_fault(self):
        number, kind = len(list(self.folder.glob("fault-*"))), self.rng.choice(self.KINDS)
        if number >= self.faults:
            return None
        try:
            with (self.folder / f"fault-{number}").open("x") as note:
                note.write(f"{kind} {time.time()}")
        except FileExistsError:
            return None
        return kind


def without_velocities() -> gym.Env:
    """CartPole that shows only the cart's position and the pole's angle."""
    space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    return TransformObservation(gym.make("CartPole-v1"), lambda obs: obs[[0, 2]], space)


def breakout() -> gym.Env:
    """From the minatar package: 10x10 pictures with four channels, and sticky actions."""
    from minatar.gym import BaseEnv

    return BaseEnv("breakout", use_minimal_action_set=True)


def spread():
    """From the mpe2 package: three agents should cover three landmarks."""
    from mpe2.simple_spread.simple_spread import parallel_env

    return parallel_env()


def tictactoe():
    from pettingzoo.classic.tictactoe.tictactoe import env

    return env()


class Scene:
    """Several `Synthetic` envs as the agents of one, with PettingZoo's parallel interface."""

    def __init__(self, agents, **options):
        self.possible_agents = list(agents)
        self.parts = {agent: Synthetic(**options) for agent in agents}

    def observation_space(self, agent):
        return self.parts[agent].observation_space

    def action_space(self, agent):
        return self.parts[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.parts)
        return {agent: part.reset(seed=seed)[0] for agent, part in self.parts.items()}, {}

    def step(self, actions):
        results = [self.parts[agent].step(action) for agent, action in actions.items()]
        self.agents = [] if results[0][3] else self.agents
        return tuple(dict(zip(actions, x, strict=True)) for x in zip(*results, strict=True))

    def close(self):
        for part in self.parts.values():
            part.close()


class Junction(gym.Env):
    """A T-maze seen from above. A lamp shows at the first step only which arm pays.

    Actions: forward, up and down. That arm pays 1, and each step costs 0.05. So the best return is
    0.85, and with no memory 0.35. The reward is the parity of the lamp and the turn, which is hard
    for a model to learn, since neither says anything about it alone.
    """

    observation_space = gym.spaces.Box(0, 255, (12, 12, 3), np.uint8)
    action_space = gym.spaces.Discrete(3)
    LENGTH, LIMIT = 2, 10

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time, self.arm = 0, 0, int(self.np_random.integers(1, 3))
        return self.observe(), {}

    def step(self, action):
        has_turned = self.place == self.LENGTH and action != 0
        self.place, self.time = min(self.place + (action == 0), self.LENGTH), self.time + 1
        reward = float(has_turned and action == self.arm) - 0.05
        return self.observe(), reward, bool(has_turned), self.time == self.LIMIT, {}

    def observe(self):
        picture = np.zeros(self.observation_space.shape, np.uint8)
        picture[5:7, :], picture[:, 8:] = 60, 60
        picture[5:7, 4 * self.place : 4 * self.place + 4] = 255
        if not self.time:
            picture[:4, :4, self.arm - 1] = 255
        return picture


class Serpent(gym.Env):
    """One winding corridor through a square, with the only reward at its far end."""

    observation_space = gym.spaces.Box(0, 1, (2,), np.float32)
    action_space = gym.spaces.Discrete(4)
    MOVES = np.array([(1, 0), (-1, 0), (0, 1), (0, -1)])

    def __init__(self, width=12, rows=3, limit=80):
        self.size, self.limit = np.array([width, rows]), limit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = np.zeros(2, int), 0
        return self.observe(), {}

    def step(self, action):
        wanted, self.time = (
            np.clip(self.place + self.MOVES[action], 0, self.size - 1),
            self.time + 1,
        )
        if wanted[1] == self.place[1] or wanted[0] == self.door(min(wanted[1], self.place[1])):
            self.place = wanted
        has_arrived = self.place.tolist() == [self.door(self.size[1] - 1), self.size[1] - 1]
        return self.observe(), float(has_arrived), has_arrived, self.time == self.limit, {}

    def door(self, row):
        """The column at which a row ends."""
        return 0 if row % 2 else self.size[0] - 1

    def observe(self):
        return (self.place / (self.size - 1)).astype(np.float32)


class Quadrants(gym.Env):
    """A square is in one quarter of a noisy image, and naming that quarter pays 1, ten times."""

    observation_space = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
    action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        reward, self.time = float(action == self.quarter), self.time + 1
        return self.observe(), reward, False, self.time == 10, {}

    def observe(self):
        image = self.np_random.integers(64, size=self.observation_space.shape, dtype=np.uint8)
        self.quarter = self.np_random.integers(4)
        top, left = 32 * np.array(divmod(self.quarter, 2)) + self.np_random.integers(20, size=2)
        image[top : top + 12, left : left + 12] = 255
        return image

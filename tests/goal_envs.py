"""Goal envs, for hindsight replay."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Bits(gym.Env):
    """Flip one bit at each step, until all match the goal. Its methods take one pair of goals."""

    def __init__(self, bits=8, how="", marker=""):
        keys = "observation", "achieved_goal", "desired_goal"
        self.observation_space = spaces.Dict({key: spaces.MultiBinary(bits) for key in keys})
        self.action_space, self.bits = spaces.Discrete(bits), bits
        self.how, self.marker = how, Path(marker)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.now, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.now[action] ^= 1
        self.time += 1
        is_done = bool((self.now == self.goal).all())
        return self.observe(), is_done - 1.0, is_done, self.time == self.bits, {}

    def observe(self):
        now = self.now.copy()
        return {"observation": now, "achieved_goal": now, "desired_goal": self.goal}

    def compute_reward(self, achieved_goal, desired_goal, info):
        if self.how and not self.marker.exists():
            self.marker.touch()
            if self.how == "hang":
                time.sleep(600)  # Stuck in compute_reward.
            os._exit(3)
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return np.array_equal(achieved_goal, desired_goal)


class ReadsInfo(Bits):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return {**info}["effort"]


class Unrewarded(Bits):
    compute_reward = None


class Point(gym.Env):
    """Move to within 0.1 of a goal in the plane, and stay. `compute_reward` takes only batches."""

    box = spaces.Box(-2, 2, (2,))
    observation_space = spaces.Dict(achieved_goal=box, desired_goal=box)
    action_space = spaces.Box(-0.3, 0.3, (2,))
    radius = 0.1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.goal = self.np_random.uniform(-1, 1, (2, 2)).astype(np.float32)
        self.time, self.radius = 0, (options or {}).get("radius", 0.1)
        return {"achieved_goal": self.at, "desired_goal": self.goal}, {}

    def step(self, action):
        self.at, self.time = np.clip(self.at + action, -2, 2), self.time + 1
        (reward,) = self.compute_reward(self.at[None], self.goal[None], [{}])
        obs = {"achieved_goal": self.at, "desired_goal": self.goal}
        return obs, reward, False, self.time == 20, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (np.linalg.norm(achieved_goal - desired_goal, axis=1) < self.radius).astype(float)


class TwoArguments(Bits):
    def compute_reward(self, achieved_goal, desired_goal):
        return 0.0


class Broken(Bits):
    def compute_reward(self, achieved_goal, desired_goal, info):
        raise RuntimeError("no reward today")


class NonzeroGoals(Point):
    """As with unit vectors or quaternions, zeros are not a goal."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        is_valid = desired_goal.any(axis=1)
        return np.where(is_valid, super().compute_reward(achieved_goal, desired_goal, info), np.nan)

"""Vector envs whose every transition can be checked."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode


class Countdown(gym.Env):
    """Observes [its length, the steps so far, the last action]. An even length is a time limit.

    The reward is the new step count, plus 10 for action 1. A mask forbids 2 after an odd step.
    """

    observation_space = spaces.Box(0, 9, (3,))
    action_space = spaces.Discrete(3)

    def __init__(self, how="", marker=""):
        self.how, self.marker, self.calls = how, Path(marker), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.length, self.at = int(self.np_random.integers(1, 6)), 0
        return np.array([self.length, 0, 0], np.float32), {"action_mask": self.mask()}

    def step(self, action):
        assert self.mask()[action]
        self.at, self.calls = self.at + 1, self.calls + 1
        reward, is_over = self.at + 10.0 * (action == 1), self.at == self.length
        if self.how and self.calls == 30 and not self.marker.exists():
            self.marker.touch()
            if self.how == "hang":
                time.sleep(600)  # Stuck here.
            if self.how == "exit":
                os._exit(3)
            reward = np.nan
        obs = np.array([self.length, self.at, action], np.float32)
        is_even, info = self.length % 2 == 0, {"at": self.at, "action_mask": self.mask()}
        return obs, reward, is_over and not is_even, is_over and is_even, info

    def mask(self):
        return np.array([1, 1, self.at % 2 == 0], np.int8)


class WithMaskMethod(gym.Wrapper):
    def reset(self, **arguments):
        return self.env.reset(**arguments)[0], {}

    def step(self, action):
        return *self.env.step(action)[:4], {}

    def action_masks(self):
        return self.env.mask()


def countdowns(num_envs, mode="NextStep", kind="Sync", wrapper=None, **kwargs):
    def make():
        return wrapper(Countdown(**kwargs)) if wrapper else Countdown(**kwargs)

    vector = getattr(gym.vector, f"{kind}VectorEnv")
    return vector([make] * num_envs, autoreset_mode=AutoresetMode(mode), copy=False)


def nested(n, mode):
    """Dict observations, and a Tuple of actions."""

    def make():
        space = spaces.Dict(length=spaces.Discrete(6), rest=spaces.Box(0, 9, (2,)))
        env = gym.wrappers.TransformObservation(
            WithMaskMethod(Countdown()), lambda x: {"length": int(x[0]), "rest": x[1:]}, space
        )
        env.action_masks = lambda: [1, 1]
        actions = spaces.Tuple([spaces.Discrete(2), spaces.Box(2, 3, (1,))])
        return gym.wrappers.TransformAction(env, lambda x: x[0] * (2 <= x[1][0] <= 3), actions)

    return gym.vector.SyncVectorEnv([make] * n, autoreset_mode=AutoresetMode(mode))


def undeclared(num_envs, mode):
    env = countdowns(num_envs, mode)

    class Plain:
        metadata = {}  # noqa: RUF012

        def __getattr__(self, name):
            if name in ("autoreset_mode", "unwrapped"):
                raise AttributeError(name)
            return getattr(env, name)

    return Plain()


def assert_true_transitions(buffer, least, name="obs"):
    """Every step in `buffer` is one that `Countdown` can make, and ends as it would."""
    ids = np.array(buffer.ids)
    ids = ids[buffer.statuses(ids) % 4 != 0]  # Neither FIRST nor LOST.
    steps, status = buffer.transitions(ids), buffer.statuses(ids)
    (length, at, _), after, action = steps.obs[name].T, steps.next_obs, steps.discrete[:, 0]
    assert len(ids) >= least
    np.testing.assert_array_equal(after[name], np.stack([length, at + 1, action], axis=1))
    np.testing.assert_array_equal(steps.reward[:, 0], at + 1 + 10 * (action == 1))
    np.testing.assert_array_equal(steps.mask[:, 2], at % 2 == 0)
    expected = np.where(at + 1 < length, 1, np.where(length % 2, 2, 3))
    np.testing.assert_array_equal(status, expected)
    assert set(status) == {1, 2, 3}

"""Envs as users write them: with `action_masks()`, global random numbers, or `EzPickle`."""

import random
import threading

import gymnasium as gym
import numpy as np
from gymnasium.utils import EzPickle


class Plain(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gym.spaces.Discrete(4)
    time = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        reward = self.score(action)
        self.time += 1
        return self.observe(), reward, self.time == 8, False, {}

    def observe(self):
        return np.array([self.time, 0], np.float32)

    def score(self, action):
        return 1.0

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


class Strict(Plain):
    """Raises on a forbidden action. Each branch allows one choice, which moves at every step."""

    def __init__(self, action_space=None):
        self.action_space = action_space or self.action_space
        space = self.action_space
        is_bits = isinstance(space, gym.spaces.MultiBinary)
        self.sizes = [2] * space.n if is_bits else np.ravel(getattr(space, "nvec", 4)).tolist()

    def allowed(self):
        assert self.time < 8, "asked after the episode's end"
        return [(self.time + at) % size for at, size in enumerate(self.sizes)]

    def mask(self):
        return [
            x == one for one, n in zip(self.allowed(), self.sizes, strict=True) for x in range(n)
        ]

    def score(self, action):
        assert np.ravel(action).tolist() == self.allowed(), "a forbidden action"
        return 1.0


class MaskMethod(Strict):
    def action_masks(self):
        return self.mask()


class Masker(gym.Wrapper):
    """Masks from a wrapper, as sb3-contrib's ActionMasker gives them."""

    def __init__(self, env, function):
        super().__init__(env)
        self.function = function

    def action_masks(self):
        return self.function(self.env)


class OldWrapper:
    """As old gym's: it forwards attributes, and `step` returns four values."""

    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.env, name)

    def reset(self):
        result = self.env.reset()
        return result[0] if isinstance(result, tuple) else result

    def step(self, action):
        obs, reward, *ends, info = self.env.step(action)
        return obs, reward, any(ends), info


class Reversed(gym.ActionWrapper):
    def action(self, action):
        return 3 - action


class Drawing(Plain):
    """Draws from both global generators, at the moment that `when` names."""

    def __init__(self, when="always"):
        self.when, self.steps = when, 0
        self.offset = self.draw() if when in ("always", "constructor") else np.zeros(2)

    def draw(self):
        return np.array([np.random.standard_normal(), random.gauss(0, 1)])

    def reset(self, *, seed=None, options=None):
        if self.when == "seeds itself":
            np.random.seed(seed)
            random.seed(seed)
        return super().reset(seed=seed)

    def observe(self):
        self.steps += 1
        is_quiet = self.when == "constructor" or (self.when == "later" and self.steps < 12)
        return (self.offset + (0 if is_quiet else self.draw())).astype(np.float32)

    def score(self, action):
        return float(self.observe()[action % 2])


class Rebuilt(Plain, EzPickle):
    """Has a handle that cannot be pickled, as a simulator does."""

    def __init__(self, prize=1.0):
        EzPickle.__init__(self, prize)
        self.prize, self.handle, self.pay = prize, threading.Lock(), self.own_prize

    def own_prize(self):
        return self.prize

    def score(self, action):
        return self.pay()


class RandomPrize(Rebuilt):
    def __init__(self, prize=None):
        super().__init__(prize)
        self.prize = np.random.random()

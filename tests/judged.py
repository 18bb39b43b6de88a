"""Envs whose episodes say, in their last `info`, how they went."""

import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counted(gym.Env):
    """An episode has 2 to 5 steps, each paying `pay`, and succeeds if that number is even."""

    action_space = spaces.Discrete(2)

    def __init__(self, pay=1.0, sensors=2, delay=0.0, nan_every=0, render_mode=None, startup=0):
        time.sleep(startup)
        self.observation_space = spaces.Box(-np.inf, np.inf, (sensors,), np.float32)
        self.pay, self.delay, self.nan_every, self.steps = pay, delay, nan_every, 0
        self.render_mode, self.reused = render_mode, np.zeros(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.length = 0, int(self.np_random.integers(2, 6))
        self.reused[:] = -1
        return self.observe(), {}

    def step(self, action):
        time.sleep(self.delay)
        self.time, self.steps = self.time + 1, self.steps + 1
        self.reused[:], is_over = self.time, self.time == self.length
        info = {"is_success": is_over and not self.time % 2, "time": self.time}
        info |= {"reused": self.reused, "lock": threading.Lock()} if is_over else {}
        is_nan = self.nan_every and not self.steps % self.nan_every
        return self.observe(), np.nan if is_nan else self.pay, is_over, False, info

    def observe(self):
        return np.resize(np.float32([self.time, self.length]), self.observation_space.shape)

    def render(self):
        return np.full((8, 8, 3), 40 * self.time, np.uint8)


class Copying(gym.Wrapper):
    """A vector env keeps each `info` across the reset, so it must not share an array with it."""

    def step(self, action):
        *rest, info = super().step(action)
        return *rest, info | ({"reused": info["reused"].copy()} if "reused" in info else {})


def vector(num_envs, mode):
    return gym.vector.SyncVectorEnv([lambda: Copying(Counted())] * num_envs, autoreset_mode=mode)


class Listener:
    def __init__(self):
        self.episodes, self.evaluations, self.events, self.calls = [], [], [], []

    def on_start(self, run):
        self.calls.append("start")

    def on_episode(self, episode):
        self.episodes.append(episode)

    def on_evaluation(self, evaluation):
        self.evaluations.append(evaluation)

    def on_event(self, event):
        self.events.append(event)
        self.calls.append(event.kind)

    def on_end(self, summary):
        self.calls.append("end")


class Sticking(Counted):
    """It takes no step while the file `gate` exists."""

    def __init__(self, gate, render_mode=None):
        super().__init__(delay=0.005, render_mode=render_mode)
        self.gate = Path(gate)

    def step(self, action):
        while self.gate.exists():
            time.sleep(0.05)
        return super().step(action)

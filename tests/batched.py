"""A toy simulator that covers several envs with whole arrays, and its source."""

import os
from pathlib import Path

import numpy as np
from gymnasium import spaces

import paceline as pl
from paceline.envs.interface import StartInfo
from paceline.envs.source import EnvSource


class Counters(pl.Simulator):
    """Env i of an instance lasts i + 2 steps. It shows [a bit, its age], and pays for the bit."""

    is_dense = resets_itself = True

    def __init__(self, count, how=None, marker=None):
        self.specs = {"agent": pl.Spec.from_spaces(spaces.Box(-9, 9, (2,)), spaces.Discrete(2))}
        self.envs, self.how, self.marker, self.steps = np.arange(count), how, marker, 0

    def reset(self, seed, out):
        self.obs = np.zeros((len(self.envs), 2), np.float32)
        self.begin(self.envs, out)

    def begin(self, envs, out):
        self.obs[envs, 0], self.obs[envs, 1] = np.random.choice([-2, 2], len(envs)), 0
        out.add_batch("agent", envs, pl.StepStatus.FIRST, 0.0, self.obs[envs])

    def step(self, actions, out):
        rewards, self.steps = actions["agent"] == (self.obs[:, 0] > 0), self.steps + 1
        self.obs[:, 1] += 1
        if self.how and self.steps == 20 and not Path(self.marker).exists():
            self.fail()
        ended = self.obs[:, 1] == self.envs + 2
        status = np.where(ended, pl.StepStatus.TERMINATED, pl.StepStatus.MIDDLE)
        out.add_batch("agent", self.envs, status, rewards, self.obs)
        self.begin(self.envs[ended], out)
        return False

    def fail(self):
        Path(self.marker).touch()
        if self.how == "exit":
            os._exit(3)
        if self.how == "raise":
            raise RuntimeError("the counters jammed")
        self.obs[-1, 0] = np.nan


class CountersSource(EnvSource):
    @classmethod
    def parse(cls, env, kwargs):
        return cls(env, kwargs, instance_size=3)

    def open(self, start=StartInfo()):  # noqa: B008
        return Counters(len(start.envs), **(self.kwargs if start.envs.start == 0 else {}))

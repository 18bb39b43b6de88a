"""Envs for frame stacking, and for choosing among an observation's keys."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Clock(gym.Env):
    """Observes the step's number, plus 10 for each earlier episode, in three forms. It pays 3."""

    observation_space = spaces.Dict(
        number=spaces.Box(0, 255, (1,)),
        image=spaces.Box(0, 255, (8, 8), np.uint8),
        parity=spaces.Discrete(2),
        words=spaces.Text(9),
    )
    action_space = spaces.Discrete(2)
    time = -10

    def reset(self, *, seed=None, options=None):
        self.time = (self.time // 10 + 1) % 20 * 10
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(), 3.0, self.time % 10 == 5, False, {}

    def observe(self):
        number, image = np.array([self.time], np.float32), np.full((8, 8), self.time, np.uint8)
        return {"number": number, "image": image, "parity": self.time % 2, "words": "tick"}


class WithGraph(Clock):
    observation_space = spaces.Dict(
        **Clock.observation_space, graph=spaces.Graph(spaces.Discrete(2), None)
    )


class Secret(gym.Env):
    """Pays 1 for matching the cue, plus a secret of -5 or 5 that the action does not affect."""

    state_space = spaces.Box(-5, 5, (1,))

    def __init__(self, in_obs=True, continuous=False):
        self.in_obs, cue = in_obs, spaces.Box(-1, 1, (1,))
        self.observation_space = spaces.Dict(cue=cue, secret=self.state_space) if in_obs else cue
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.secret = self.np_random.choice(np.float32([-1, 1]), (2, 1)) * [[1], [5]]
        return self.observe(), {}

    def step(self, action):
        is_right = (np.ravel(action)[0] > 0) == (self.cue[0] > 0)
        return self.observe(), is_right + self.secret[0], True, False, {"right": is_right}

    def observe(self):
        return {"cue": self.cue, "secret": self.secret} if self.in_obs else self.cue

    def state(self):
        return self.secret


class Repeated(gym.ObservationWrapper):
    """Repeats the observation, so that an agent does not fit the env without it."""

    def __init__(self, env, times=2):
        super().__init__(env)
        self.times = times
        self.observation_space = spaces.Box(-99, 99, (times * env.observation_space.shape[0],))

    def observation(self, observation):
        return np.tile(observation, self.times)

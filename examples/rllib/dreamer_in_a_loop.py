"""Ten DreamerV3 runs, one after another, with no call to stop.

python dreamer_in_a_loop.py [ITERATIONS [RUNS]]
"""

import sys

import gymnasium as gym
import numpy as np
from paceline.rllib.algorithms.dreamerv3 import DreamerV3Config

from paceline.rllib import register_env


class Walk(gym.Env):
    observation_space = gym.spaces.Box(-20, 20, (2,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.state = np.zeros(2, np.float32)
        return self.state, {}

    def step(self, action):
        self.state = self.state + np.float32([2 * action - 1, 1])
        return self.state, float(action), False, self.state[1] == 20, {}


register_env("test_env_v0", lambda env_config: Walk())
# RLlib ignores these keys too. Paceline says so, and gives the spelling that works.
model = {"batch_size_B": 1, "batch_length_T": 1, "horizon_H": 1, "gamma": 0.997, "model_size": "XS"}

for run in range(int(sys.argv[2]) if sys.argv[2:] else 10):
    config = DreamerV3Config().environment("test_env_v0")
    algo = config.training(model_size="XS", training_ratio=1, model=model).build()
    for _ in range(int(sys.argv[1]) if sys.argv[1:] else 100):
        result = algo.train()
    keys = "agent_timesteps_total", "num_env_steps_trained", "episodes_total"
    print("Run", run, *(result[key] for key in keys), flush=True)

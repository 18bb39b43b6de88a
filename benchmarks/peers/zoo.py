"""python zoo.py TASK SEED LIBRARY, where that is stable_baselines3 or sbx.

It trains with the Zoo's settings, and prints each episode for time_to_score.py.
"""

import importlib
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

sys.path.append(str(Path(__file__).parents[1]))
from tasks import TASKS


class PrintEpisodes(BaseCallback):
    def _on_step(self) -> bool:
        for info in self.locals["infos"]:
            if "episode" in info:
                print("episode", self.num_timesteps, info["episode"]["r"], flush=True)
        return True


def falling(start: float):
    return lambda left: start * max(left, 0)


def make_env() -> gym.Env:
    if task.env.startswith("MinAtar/") and task.env not in gym.registry:
        importlib.import_module("minatar.gym").register_envs()
    if flatten == "minigrid":
        flat = importlib.import_module("minigrid.wrappers").FlatObsWrapper(gym.make(task.env))
        # The rollout buffer has the space's dtype, and bytes cannot hold normalised observations.
        return gym.wrappers.DtypeObservation(flat, np.float32)
    env = gym.make(f"gymnasium_robotics:{task.env}" if task.her else task.env)
    return gym.wrappers.FlattenObservation(env) if flatten else env


task, seed, library = TASKS[sys.argv[1]], int(sys.argv[2]), importlib.import_module(sys.argv[3])
options = {
    key: falling(x["start"]) if isinstance(x, dict) and "start" in x else x
    for key, x in task.zoo.items()
}
flatten = options.pop("flatten", None)
if flatten == "minigrid":
    importlib.import_module("minigrid")  # Registers its ids.
env = make_vec_env(make_env, options.pop("envs", 1), seed=seed)
if options.pop("normalize", False):
    env = VecNormalize(env, gamma=options.get("gamma", 0.99))
if task.her:
    options["replay_buffer_class"] = HerReplayBuffer
policy = "MultiInputPolicy" if task.her else "MlpPolicy"
model = getattr(library, task.algo.upper())(policy, env, seed=seed, **options)
model.learn(task.steps, callback=PrintEpisodes())

"""python godot_rl_ppo.py GAME STEPS SEED: PPO as godot-rl's own command `gdrl` sets it up."""

import sys
import time

from godot_rl.wrappers.stable_baselines_wrapper import StableBaselinesGodotEnv
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecMonitor


def print_episodes(variables: dict, _: dict) -> bool:
    for info in variables["infos"]:
        if "episode" in info:
            print("episode", time.time(), info["episode"]["r"], flush=True)
    return True


game, steps, seed = sys.argv[1], *map(int, sys.argv[2:])
env = VecMonitor(StableBaselinesGodotEnv(game, seed=seed))
PPO("MultiInputPolicy", env, ent_coef=0.0001, n_steps=32).learn(steps, print_episodes)
env.close()

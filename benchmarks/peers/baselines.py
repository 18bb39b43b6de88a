"""python baselines.py WORKLOAD SEED LIBRARY, where that is stable_baselines3 or sbx."""

import importlib
import sys

import timing
from stable_baselines3.common.env_util import make_vec_env

library, given = importlib.import_module(sys.argv[3]), timing.SETTINGS
envs, algo = given.get("envs", 1), given["algo"]
options = {"batch_size": given["batch_size"], "policy_kwargs": {"net_arch": given["hidden"]}}
if algo == "ppo":
    options |= {
        "n_steps": given["rollout_steps"] // envs,
        "n_epochs": given["epochs"],
        "gamma": given["gamma"],
        "gae_lambda": given["gae_lambda"],
        "learning_rate": lambda left: given["lr"]["start"] * max(left, 0),
        "clip_range": lambda left: given["clip"]["start"] * max(left, 0),
    }
else:
    options |= {
        "learning_rate": given["lr"],
        "learning_starts": given["warmup_steps"],
        "train_freq": given["update_every"],
        "gradient_steps": round(given["update_every"] * given["updates_per_step"]),
    }
if algo == "dqn":
    options |= {
        "buffer_size": given["replay_size"],
        "target_update_interval": given["target_update_steps"],
        "exploration_final_eps": given["epsilon"]["end"],
        "exploration_fraction": given["epsilon"]["fraction"],
    }

env = make_vec_env(timing.ENV, envs, seed=timing.SEED)
model = getattr(library, algo.upper())("MlpPolicy", env, seed=timing.SEED, **options)
model.learn(given["steps"], lambda *_: timing.mark(model.num_timesteps) or True)
timing.finish(lambda obs: model.predict(obs, deterministic=True)[0], model._n_updates)

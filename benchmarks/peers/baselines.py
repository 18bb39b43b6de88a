"""python baselines.py WORKLOAD SEED LIBRARY, where that is stable_baselines3 or sbx."""

import importlib
import sys

import timing
from stable_baselines3.common.env_util import make_vec_env


def schedule(setting):
    """Every schedule in the workloads of PPO falls to zero."""
    return (lambda left: setting["start"] * max(left, 0)) if isinstance(setting, dict) else setting


library, given = importlib.import_module(sys.argv[3]), timing.SETTINGS
envs, algo = given.get("envs", 1), given["algo"]
options = {"batch_size": given["batch_size"], "policy_kwargs": {"net_arch": given["hidden"]}}
if algo == "ppo":
    options |= {
        "n_steps": given["rollout_steps"] // envs,
        "n_epochs": given["epochs"],
        "gamma": given["gamma"],
        "gae_lambda": given["gae_lambda"],
        "learning_rate": schedule(given["lr"]),
        "clip_range": schedule(given["clip"]),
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

env = make_vec_env(timing.make_env, envs, seed=timing.SEED)
policy = "CnnPolicy" if "cnn" in given else "MlpPolicy"
model = getattr(library, algo.upper())(policy, env, seed=timing.SEED, **options)
timing.begin()
model.learn(given["steps"])
minibatches = given.get("rollout_steps", 0) // given["batch_size"] or 1  # PPO counts its epochs.
updates = model._n_updates * minibatches
timing.finish(lambda obs: model.predict(obs, deterministic=True)[0], updates)

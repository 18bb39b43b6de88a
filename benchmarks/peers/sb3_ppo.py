"""Stable-Baselines3 on the work that speed.py times. Run by an interpreter that has it."""

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

PPO(
    "MlpPolicy",
    make_vec_env("CartPole-v1", n_envs=8, seed=0),
    n_steps=32,
    batch_size=256,
    n_epochs=20,
    gamma=0.98,
    gae_lambda=0.8,
    learning_rate=lambda left: 1e-3 * left,
    clip_range=lambda left: 0.2 * left,
    device="cpu",
    seed=0,
).learn(100_000)

"""Envs for the benchmarks."""

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TransformObservation, TransformReward


def rescaled(id: str, reward_scale: float) -> gym.Env:
    """Observations times 1,000 and shifted by 5,000. It has no preset."""
    env = gym.make(id)
    space = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape, np.float32)
    env = TransformObservation(env, lambda obs: obs * 1000 + 5000, space)
    return TransformReward(env, lambda reward: reward * reward_scale)

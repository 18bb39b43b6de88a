"""python rltools_ppo.py WORKLOAD SEED ENV, where that is python or c++. It needs g++.

RLtools has only continuous actions, so the sign of its action is CartPole's. It takes no schedules.
"""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import rltools
import timing


def with_continuous_actions() -> gym.Env:
    space = gym.spaces.Box(-1, 1, (1,))
    env = gym.wrappers.TransformAction(timing.make_env(), lambda x: int(x[0] > 0), space)
    env.reset(seed=int(seeds.integers(2**31)))
    return env


given, seeds = timing.SETTINGS, np.random.default_rng(timing.SEED)
in_cpp = {"path": str(Path(__file__).with_name("cartpole"))}
network = {"HIDDEN_DIM": given["hidden"][0], "NUM_LAYERS": 3, "ACTIVATION_FUNCTION": "FAST_TANH"}
ppo = rltools.PPO(
    in_cpp if sys.argv[3] == "c++" else with_continuous_actions,
    interface_name=timing.NAME,
    enable_evaluation=False,
    GAMMA=given["gamma"],
    LAMBDA=given["gae_lambda"],
    EPSILON_CLIP=timing.first(given["clip"]),
    ACTION_ENTROPY_COEFFICIENT=0,
    N_EPOCHS=given["epochs"],
    TOTAL_STEP_LIMIT=given["steps"],
    EPISODE_STEP_LIMIT=500,
    N_ENVIRONMENTS=given["envs"],
    ON_POLICY_RUNNER_STEPS_PER_ENV=given["rollout_steps"] // given["envs"],
    BATCH_SIZE=given["batch_size"],
    OPTIMIZER_ALPHA=timing.first(given["lr"]),
    **{f"{part}_{key}": value for part in ("ACTOR", "CRITIC") for key, value in network.items()},
)
state, rollouts = ppo.State(timing.SEED), 0
timing.begin()
while not state.step():
    rollouts += 1
each = given["epochs"] * given["rollout_steps"] // given["batch_size"]
timing.finish(lambda obs: int(state.action(obs)[0] > 0), rollouts * each)

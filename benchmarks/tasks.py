"""The tasks of time_to_score.py. The peers' settings are those of the RL Baselines3 Zoo
(https://github.com/DLR-RM/rl-baselines3-zoo, April 2026), for the nearest version of each env."""

from typing import NamedTuple


class Task(NamedTuple):
    env: str
    algo: str
    threshold: float
    """For the mean return of the last `WINDOW` training episodes."""
    steps: int
    """The Zoo's length for the run, which every trainer's schedules span."""
    zoo: dict
    """Arguments for the algorithm, and `envs`, `normalize` and `flatten` for its env."""
    is_held_out: bool = False
    """Paceline's defaults were chosen without it."""
    her: bool = False


class PrintEpisodes:
    """Paceline's callback. It is here so that the timed process need not import Matplotlib."""

    def on_episode(self, episode) -> None:
        # One write, so that no progress line can come into the middle of it.
        print(f"episode {episode.steps} {episode.total_reward}\n", end="", flush=True)


WINDOW = 20
MUJOCO = {"learning_starts": 10_000}
TASKS = {
    "LunarLander": Task(
        "LunarLander-v3",
        "ppo",
        200,
        1_000_000,
        {"envs": 16, "n_steps": 1024, "batch_size": 64, "n_epochs": 4}
        | {"gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01},
    ),
    "MountainCar": Task(
        "MountainCar-v0",
        "dqn",
        -140,
        120_000,
        {"learning_rate": 4e-3, "batch_size": 128, "buffer_size": 10_000, "gamma": 0.98}
        | {"learning_starts": 1000, "target_update_interval": 600}
        | {"train_freq": 16, "gradient_steps": 8, "policy_kwargs": {"net_arch": [256, 256]}}
        | {"exploration_fraction": 0.2, "exploration_final_eps": 0.07},
    ),
    "Hopper": Task("Hopper-v5", "sac", 1000, 1_000_000, MUJOCO),
    "HalfCheetah": Task("HalfCheetah-v5", "sac", 3000, 1_000_000, MUJOCO),
    "FetchReach": Task(
        "FetchReach-v4",
        "sac",
        -10,
        20_000,
        {"normalize": True, "learning_rate": 1e-3, "gamma": 0.95, "learning_starts": 1000}
        | {"policy_kwargs": {"net_arch": [64, 64]}},
        her=True,
    ),
    "LunarLanderContinuous": Task(
        "LunarLanderContinuous-v3",
        "sac",
        200,
        500_000,
        {"learning_rate": {"start": 7.3e-4}, "tau": 0.01, "learning_starts": 10_000}
        | {"policy_kwargs": {"net_arch": [400, 300]}},
        is_held_out=True,
    ),
    "BipedalWalker": Task(
        "BipedalWalker-v3",
        "sac",
        200,
        500_000,
        {"learning_rate": 7.3e-4, "buffer_size": 300_000, "gamma": 0.98, "tau": 0.02}
        | {"train_freq": 64, "gradient_steps": 64, "learning_starts": 10_000, "use_sde": True}
        | {"policy_kwargs": {"log_std_init": -3, "net_arch": [400, 300]}},
        is_held_out=True,
    ),
    "Walker2d": Task("Walker2d-v5", "sac", 1000, 1_000_000, MUJOCO, is_held_out=True),
    "DoorKey": Task(
        "MiniGrid-DoorKey-5x5-v0",
        "ppo",
        0.9,
        100_000,
        {"envs": 8, "normalize": True, "flatten": "minigrid", "n_steps": 128, "batch_size": 64}
        | {"learning_rate": 2.5e-4},
        is_held_out=True,
    ),
    # The Zoo has no MinAtar. These are its Atari settings, with dense layers for the small frames.
    "Breakout": Task(
        "MinAtar/Breakout-v1",
        "ppo",
        6,
        10_000_000,
        {"envs": 8, "flatten": "array", "n_steps": 128, "batch_size": 256, "n_epochs": 4}
        | {"learning_rate": {"start": 2.5e-4}, "clip_range": {"start": 0.1}, "ent_coef": 0.01},
        is_held_out=True,
    ),
}

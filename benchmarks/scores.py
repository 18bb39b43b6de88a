"""Does it learn? The median over three seeds of `paceline evaluate --episodes 20`.

python benchmarks/scores.py [WORD...]    # only the cases whose names contain a WORD

Breakout needs the package minatar, and the published cases 'gymnasium[box2d,mujoco]'.
"""

import statistics
import tempfile
from pathlib import Path

import common

SEEDS = (0, 1, 2)
TASKS = [  # Algorithm, env, steps, and the return to reach.
    ("ppo", "CartPole-v1", 100_000, 475),
    ("dqn", "CartPole-v1", 50_000, 475),
    ("dqn", "MountainCar-v0", 120_000, -130),
    ("sac", "Pendulum-v1", 20_000, -200),
    ("ppo", "Pendulum-v1", 200_000, -250),
]
PUBLISHED = [  # The same, for which the RL Baselines3 Zoo has scores.
    ("ppo", "Acrobot-v1", 1_000_000, -85),
    ("ppo", "LunarLander-v3", 1_000_000, 230),
    ("ppo", "Hopper-v5", 1_000_000, 2200),
    ("dqn", "Acrobot-v1", 100_000, -85),
    ("sac", "MountainCarContinuous-v0", 50_000, 90),
    ("sac", "BipedalWalker-v3", 200_000, 280),
    ("sac", "HalfCheetah-v5", 100_000, 4500),
]
BLIND, BREAKOUT = common.env("without_velocities"), common.env("breakout")
PIXELS = {"envs": 8, "hidden": "[]", "batch_size": 64, "updates_per_step": 0.125, "n_step": 3}
PIXELS |= {"target_update_steps": 1000, "replay_size": 100_000}
OTHERS = {  # Env, algorithm, steps, settings, and the return to reach.
    "family a2c": ("CartPole-v1", "a2c", 200_000, {}, 475),
    "family impala": ("CartPole-v1", "impala", 200_000, {}, 475),
    "family simpleq": ("CartPole-v1", "simpleq", 50_000, {}, 200),
    "family td3": ("Pendulum-v1", "td3", 20_000, {}, -200),
    "family tqc": ("Pendulum-v1", "sac", 20_000, {"quantiles": 25}, -200),
    "family qr-dqn": ("CartPole-v1", "dqn", 50_000, {"quantiles": 25}, 475),
    "family discrete sac": ("CartPole-v1", "sac", 20_000, {}, 475),
    "no velocities, memory": (BLIND, "ppo", 200_000, {"memory": 32}, 400),
    "no velocities, no memory (must fail)": (BLIND, "ppo", 500_000, {}, 400),
    "pixels, MinAtar Breakout": (BREAKOUT, "dqn", 400_000, PIXELS, 8),
}


def cases() -> dict:
    found = {}
    for algo, env_id, steps, goal in TASKS:
        run = ["--algo", algo, "--steps", steps]
        found[f"preset {algo} {env_id}"] = [env_id, *run], 1, goal
        for scale in (0.01, 100) if env_id != "MountainCar-v0" else ():
            env_args = common.flags("--env-arg", {"id": env_id, "reward_scale": scale})
            arguments = [common.env("rescaled"), *env_args, "--no-preset", *run]
            found[f"rescaled {algo} {env_id}, rewards x{scale}"] = arguments, scale, goal
    for algo, env_id, steps, goal in PUBLISHED:
        found[f"published {algo} {env_id}"] = [env_id, "--algo", algo, "--steps", steps], 1, goal
    for name, (env, algo, steps, settings, goal) in OTHERS.items():
        arguments = [env, "--algo", algo, "--steps", steps, *common.flags("--set", settings)]
        found[name] = arguments, 1, goal
    return found


def main() -> None:
    verdicts = common.Verdicts()
    for name, (arguments, scale, goal) in common.selected(cases()).items():
        scores = []
        for seed in SEEDS[:1] if "HalfCheetah" in name else SEEDS:
            with tempfile.TemporaryDirectory() as folder:
                common.train(Path(folder), *arguments, "--seed", seed)
                scores.append(round(common.evaluate(Path(folder)) / scale, 1))
        median = statistics.median(scores)
        verdicts.add(
            (median >= goal) != ("must fail" in name),
            f"{name}: {median} (goal {goal}, seeds {scores})",
        )
    verdicts.exit()


if __name__ == "__main__":
    main()

"""Scores in float32 and in bfloat16, over several seeds.

python benchmarks/precision.py [WORD...]
"""

import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import common

SEEDS = range(5)
CASES = {
    "PPO on CartPole-v1": ("CartPole-v1", "--algo", "ppo", "--steps", 50_000),
    "PPO on Pendulum-v1": ("Pendulum-v1", "--algo", "ppo", "--steps", 100_000),
    "DQN on CartPole-v1": ("CartPole-v1", "--algo", "dqn", "--steps", 50_000),
    "SAC on Pendulum-v1": ("Pendulum-v1", "--algo", "sac", "--steps", 8000),
}


def score(arguments: tuple, precision: str, seed: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        common.train(Path(out), *arguments, "--precision", precision, "--seed", seed)
        return common.evaluate(Path(out))


if __name__ == "__main__":
    with ThreadPoolExecutor(2) as pool:
        for name, case in common.selected(CASES).items():
            for kind in "float32", "bfloat16":
                runs = [pool.submit(score, case, kind, seed) for seed in SEEDS]
                scores = [run.result(common.LONGEST_SECONDS) for run in runs]
                each = ", ".join(f"{x:.0f}" for x in scores)
                print(f"| {name} | {kind} | {statistics.median(scores):.0f} | {each} |", flush=True)

"""Whole-process time beside Stable-Baselines3, taking turns. The medians of three count.

python benchmarks/speed.py PYTHON    # an interpreter that has stable-baselines3

The work: PPO on CartPole-v1 for 100,000 steps, with 8 envs, rollouts of 256, batches of 256,
20 epochs and 2x64 networks.
"""

import statistics
import sys
import tempfile

import common

SETTINGS = {"rollout_steps": 256, "batch_size": 256, "epochs": 20, "hidden": "[64,64]"}
GOAL = 3


def main(peer_python: str) -> None:
    ours, theirs = [], []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as out:
            run = ["CartPole-v1", "--steps", 100_000, "--envs", 8, "--out", out]
            command = [*common.PACELINE, "train", *run, *common.flags("--set", SETTINGS)]
            ours.append(common.timed(command))
        theirs.append(common.timed([peer_python, common.HERE / "peers" / "sb3_ppo.py"]))
        print(f"Paceline {ours[-1]:.1f} s, Stable-Baselines3 {theirs[-1]:.1f} s", flush=True)
    ratio = statistics.median(theirs) / statistics.median(ours)
    verdicts = common.Verdicts()
    verdicts.add(ratio >= GOAL, f"{ratio:.2f} times as fast (goal {GOAL})")
    verdicts.exit()


if __name__ == "__main__":
    main(*sys.argv[1:])

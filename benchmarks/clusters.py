"""A run on one node and on three, and the most steps a second that one learner can take.

python benchmarks/clusters.py [WORD...]

The nodes are on this machine, and talk to nothing else.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import common
import gymnasium as gym

import paceline as pl

sys.path.append(str(common.HERE.parent / "tests"))
import cluster

LEARNERS = {
    "PPO": pl.PPO(),
    "PPO, 2x256": pl.PPO(hidden=[256, 256]),
    "DQN": pl.DQN(),
    "SAC": pl.SAC(),
    "DreamerV3": pl.DreamerV3(),
}


def on_nodes(count: int, kills: bool = False) -> dict:
    """The summary, with the rate over the middle of the run. Each node has two CPUs."""
    with cluster.started(*[2] * count) as nodes, tempfile.TemporaryDirectory() as out:
        os.environ.update(nodes.environment)
        options = {"envs": 12, "steps": 7200, "report_every": 1024, "cluster": nodes.address}
        options |= {"env_kwargs": {"sleep": 0.01}, "out": Path(out), "progress": False}
        with pl.Trainer(common.env("Synthetic"), **options) as trainer:
            marks = []
            for report in trainer:
                marks.append((report.steps, time.perf_counter()))
                if kills and len(marks) == 2:
                    nodes.kill_a_node()
    (first, began), (last, ended) = marks[0], marks[-2]
    return trainer.summary | {"rate": (last - first) / (ended - began)}


def nodes(verdicts: common.Verdicts) -> None:
    one, three, hurt = on_nodes(1), on_nodes(3), on_nodes(3, kills=True)
    verdicts.add(one["weights_sha256"] == three["weights_sha256"], "the same weights on 1 and 3")
    ratio = three["rate"] / one["rate"]
    verdicts.add(
        ratio >= 2.4, f"{three['rate']:.0f} steps/s against {one['rate']:.0f}: {ratio:.2f}x"
    )
    text = f"with a node killed: {hurt['status']}, {hurt['seconds'] - three['seconds']:.0f} s later"
    verdicts.add(hurt["status"] == "finished" and hurt["restarts"] == 1, text)


def learners(verdicts: common.Verdicts) -> None:
    for name, algorithm in LEARNERS.items():
        with tempfile.TemporaryDirectory() as out:
            env = gym.make("Acrobot-v1")
            options = {
                "max_time": 25 if name == "DreamerV3" else 8,
                "report_every": 256,
                "progress": False,
                "out": out,
            }
            reports = list(pl.Trainer(env, algorithm, preset=False, envs=8, **options))
        later = reports[len(reports) // 2 :]
        seconds = sum(report.metrics["time/learning_s"] for report in later[1:])
        print(f"{name}: {(later[-1].steps - later[0].steps) / seconds:,.0f} steps/s of learning")


if __name__ == "__main__":
    results = common.Verdicts()
    for case in common.selected({"nodes": nodes, "learners": learners}).values():
        case(results)
    results.exit()

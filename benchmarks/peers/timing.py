"""What the peers' scripts share: the workload, and the figures that they print for speed.py."""

import json
import statistics
import sys
import time
from pathlib import Path

import gymnasium as gym

sys.path.append(str(Path(__file__).parents[1]))
import workloads

NAME, SEED = sys.argv[1], int(sys.argv[2])
ENV, SETTINGS = workloads.ENVS[NAME], workloads.SETTINGS[NAME]

_marks = []


def mark(steps: int) -> None:
    if steps >= SETTINGS["steps"] / 2:
        _marks[1:] = [(steps, time.perf_counter())] * (1 if _marks else 2)


def finish(act, updates: int) -> None:
    """Evaluates `act`. The time that this takes is not counted against the peer."""
    began, env, returns = time.perf_counter(), gym.make(ENV), []
    for seed in range(workloads.EPISODES):
        obs, _ = env.reset(seed=seed)
        total, is_over = 0.0, False
        while not is_over:
            obs, reward, terminated, truncated, _ = env.step(act(obs))
            total, is_over = total + float(reward), terminated or truncated
        returns.append(total)
    (first, then), (last, now) = _marks
    figures = {"rate": (last - first) / (now - then), "score": statistics.fmean(returns)}
    print(json.dumps(figures | {"updates": updates, "excused": time.perf_counter() - began}))

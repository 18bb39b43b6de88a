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

_began = []


def make_env() -> gym.Env:
    return workloads.pong() if NAME == "I" else gym.make(ENV)


def first(setting: float | dict) -> float:
    """A number, or where its schedule starts."""
    return setting["start"] if isinstance(setting, dict) else setting


def begin() -> None:
    """Call when start-up is over."""
    _began.append(time.perf_counter())


def finish(act, updates: int) -> None:
    """Evaluates `act`. The time that this takes is not counted against the peer."""
    ended, env, returns = time.perf_counter(), make_env(), []
    for seed in range(workloads.EPISODES[NAME]):
        obs, _ = env.reset(seed=seed)
        total, is_over = 0.0, False
        while not is_over:
            obs, reward, terminated, truncated, _ = env.step(act(obs))
            total, is_over = total + float(reward), terminated or truncated
        returns.append(total)
    figures = {"training": ended - _began[0], "score": statistics.fmean(returns)}
    print(json.dumps(figures | {"updates": updates, "excused": time.perf_counter() - ended}))

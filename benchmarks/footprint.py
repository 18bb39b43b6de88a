"""What a run costs beside its learning: starting, memory, a large replay, and unused arithmetic.

python benchmarks/footprint.py [WORD...]
"""

import functools
import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path

import common
import jax
import numpy as np
import psutil
import speed
from gymnasium import spaces

import paceline as pl

STAMPED = """
import os, time, gymnasium as gym, psutil

class Stamped(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))
        self.began = None

    def step(self, action):
        self.began = self.began or time.time()
        return super().step(action)

    def close(self):
        print("stamp", self.began, psutil.Process().memory_info().rss)
"""
OBSERVED = 64


def starting(verdicts: common.Verdicts) -> None:
    seconds = statistics.median(common.timed([*common.PACELINE, "--help"]) for _ in range(5))
    verdicts.add(seconds <= 0.4, f"--help takes {seconds:.2f} s (limit 0.4)")
    for algo in "ppo", "dqn", "sac":
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "stamped.py").write_text(STAMPED)
            os.environ["XDG_CACHE_HOME"], runs = folder, []
            for out in "abcd":
                began, flags = time.time(), ["--algo", algo, "--steps", 1024, "--out"]
                command = ["train", f"{folder}/stamped.py:Stamped", *flags, Path(folder, out)]
                lines = common.output_of([*common.PACELINE, *command]).splitlines()
                _, stepped, size = next(x for x in lines if x.startswith("stamp")).split()
                runs.append(float(stepped) - began)
        warm, worker = statistics.median(runs[1:]), int(size) / 1e6
        text = f"{algo}: the first step after {warm:.1f} s (limit 3), or {runs[0]:.1f} s cold"
        verdicts.add(warm <= 3 and worker <= 80, f"{text}; a worker has {worker:.0f} MB (limit 80)")


def large_replay(verdicts: common.Verdicts) -> None:
    """Two runs take turns, one report each, so that the machine's moods touch both alike."""

    def filled(steps: int):
        options = {"env_kwargs": {"size": OBSERVED, "discrete": True}, "envs": 16, "steps": 10**7}
        options |= {"report_every": 4000, "progress": False, "warn_after": 3600}
        dqn = pl.DQN(warmup_steps=steps, replay_size=steps, update_every=160, updates_per_step=0.1)
        reports = iter(pl.Trainer(common.env("Synthetic"), dqn, **options))
        next(reports)
        base = psutil.Process().memory_info().rss  # Of this run, with its replay all but empty.
        next(report for report in reports if report.steps > steps)
        return reports, psutil.Process().memory_info().rss - base

    (small, _), (large, grown), seconds = filled(100_000), filled(1_000_000), {}
    for reports in itertools.islice(itertools.cycle([small, large]), 40):
        time.sleep(0.8)  # For the other to finish the report that it is ahead by.
        metrics = next(reports).metrics
        busy = sum(metrics[f"time/{part}_s"] for part in ("env", "acting", "waiting"))
        seconds.setdefault(reports, []).append(max(busy, metrics["time/learning_s"]))
    before, after = (4000 / statistics.median(seconds[x]) for x in (small, large))
    verdicts.add(after >= 0.9 * before, f"{before:,.0f} steps/s at 100k, and {after:,.0f} at 1M")
    stored = 1_000_000 * (4 * OBSERVED + 4 + 4 + 1)  # An observation, action, reward and ending.
    verdicts.add(grown <= 1.2 * stored, f"1M steps take {grown / stored:.2f} times their bytes")


def arithmetic(verdicts: common.Verdicts) -> None:
    rows, width, inputs, actions = 2048, 512, 24, 2
    rng, buffer = np.random.default_rng(0), pl.Buffer(5000)
    for _ in range(buffer.capacity):
        obs, next_obs = rng.normal(size=(2, inputs))
        buffer.add(obs, rng.uniform(-1, 1, actions), rng.normal(), next_obs, False, False)
    agents = {}
    for precision in "float32", "bfloat16":
        sac = pl.SAC(hidden=[width] * 3, batch_size=rows, precision=precision)
        agents[precision] = sac.build(spaces.Box(-9, 9, (inputs,)), spaces.Box(-1, 1, (actions,)))
        agents[precision].learn(buffer, updates=1)
    # Each hidden layer of the actor is multiplied 4 times, and of each critic 6: the target, the
    # value with its two gradients, and the actor's value with its one. The small layers are free.
    operations = 16 * 2 * (2 * rows * width * width)
    left, right = rng.normal(size=(2, rows, rows)).astype(np.float32)
    on_device, ours, best = jax.device_put((left, right)), {key: [] for key in agents}, []
    products = lambda: jax.numpy.dot(*on_device).block_until_ready(), lambda: left @ right
    for _ in range(7):
        for precision, agent in agents.items():
            seconds = _seconds(functools.partial(agent.learn, buffer, updates=4))
            ours[precision].append(4 * operations / seconds)
        best.append(2 * rows**3 / min(_seconds(work) for work in products for _ in range(4)))
        time.sleep(0.3)  # BLAS's threads spin for a while.
    rate, peak = statistics.median(ours["float32"]) / 1e9, statistics.median(best) / 1e9
    text = f"SAC at 3x512 does {rate:.0f} GFLOP/s, {rate / peak:.0%} of XLA's or BLAS's {peak:.0f}"
    verdicts.add(rate >= 0.75 * peak, f"{text} (75% passes; its best is {max(best) / 1e9:.0f})")
    print(f"In bfloat16 it does {statistics.median(ours['bfloat16']) / 1e9:.0f} GFLOP/s")


def many_envs(verdicts: common.Verdicts) -> None:
    """All processes' memory at 512, 5,120 and 51,200 envs, each giving 32 steps a rollout."""
    for env in "vector:CartPole-v1", "gymnax:CartPole-v1":
        sizes = []
        for envs in 512, 5120, 51_200:
            settings = {"envs": envs, "rollout_steps": 32 * envs, "steps": 128 * envs, "epochs": 1}
            with tempfile.TemporaryDirectory() as out:
                flags = common.flags("--set", settings | {"batch_size": 2048})
                _, figures = speed.watched(
                    [*common.PACELINE, "train", env, "--out", out, *flags], {}
                )
            sizes.append(figures["megabytes"])
        text = ", ".join(f"{size:,.0f}" for size in sizes)
        verdicts.add(sizes[1] < 10 * sizes[0] and sizes[2] < 10 * sizes[1], f"{env}: {text} MB")


def _seconds(work) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


if __name__ == "__main__":
    results, cases = common.Verdicts(), [starting, large_replay, arithmetic, many_envs]
    for case in common.selected({case.__name__: case for case in cases}).values():
        case(results)
    results.exit()

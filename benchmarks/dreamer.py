"""DreamerV3: scores with the defaults, an update's time beside RLlib's, and runs in a loop.

python benchmarks/dreamer.py PEER [WORD...]

PEER is the command for an interpreter that has RLlib, and that keeps Ray on this machine.
"""

import json
import shlex
import statistics
import sys
import tempfile
import time
from pathlib import Path

import common
import gymnasium as gym
from jupyter_client.manager import start_new_kernel

import paceline as pl

TASKS = {  # Env, steps, the return to reach, and the episodes that measure it.
    "CartPole": ("CartPole-v1", 30_000, 450, 20),
    "Pendulum": ("Pendulum-v1", 30_000, -250, 20),
    "pixels and memory": (common.env("Junction"), 10_000, 0.8, 200),
}
HOUR = 3600
CELL = """
import json, gymnasium as gym, jax, numpy as np, psutil, paceline as pl

class Walk(gym.Env):
    observation_space, action_space = gym.spaces.Box(-99, 99, (2,)), gym.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        self.state = np.zeros(2, np.float32)
        return self.state, {}
    def step(self, action):
        self.state = self.state + np.float32([2 * action - 1, 1])
        return self.state, float(action), False, self.state[1] == 20, {}

compiled, runs = [], []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, seconds, **_: compiled.extend([event] * ("backend_compile" in event))
)
for seed in range(10):
    result = pl.train(Walk, pl.DreamerV3(size="XS"), steps=1200, seed=seed, progress=False)
    memory = psutil.Process().memory_info().rss
    runs.append([result.summary["status"], result.summary["updates"], len(compiled), memory])
    compiled.clear()
print(json.dumps(runs))
"""


def score(env: str, steps: int, goal: float, episodes: int, seed: int) -> tuple[bool, str]:
    with tempfile.TemporaryDirectory() as folder:
        flags = "--steps", steps, "--seed", seed
        summary = common.train(Path(folder), env, "--algo=dreamerv3", *flags)
        found = common.evaluate(Path(folder), episodes=episodes)
    text = f"{found:.4g} (goal {goal}) after {steps:,} steps and {summary['seconds']:.0f} s"
    return found >= goal and summary["seconds"] <= HOUR, text


def update_time(peer: list[str]) -> tuple[bool, str]:
    env, buffer = gym.make("CartPole-v1"), pl.Buffer(2000)
    obs, _ = env.reset(seed=0)
    for _ in range(buffer.capacity):
        next_obs, reward, *ends, _ = env.step(action := env.action_space.sample())
        buffer.add(obs, action, reward, next_obs, *ends)
        obs = env.reset()[0] if any(ends) else next_obs
    dreamer = pl.DreamerV3(size="XS", batch_size=16, batch_length=64, horizon=15)
    agent, ours, theirs = dreamer.build(env.observation_space, env.action_space), [], []
    agent.learn(buffer, updates=1)
    for _ in range(3):
        began = time.perf_counter()
        agent.learn(buffer, updates=5)
        ours.append((time.perf_counter() - began) / 5)
        output = common.output_of([*peer, common.HERE / "peers" / "rllib_dreamer.py"])
        theirs.append(float(output.split()[-1]))
    ours, theirs = statistics.median(ours), statistics.median(theirs)
    return ours <= theirs / 2, f"{ours:.2f} s against RLlib's {theirs:.2f} s"


def in_a_loop() -> tuple[bool, str]:
    manager, client = start_new_kernel()
    printed = []
    try:
        client.execute_interactive(
            CELL, timeout=HOUR, output_hook=lambda x: printed.append(x["content"].get("text", ""))
        )
    finally:
        manager.shutdown_kernel(now=True)
    states, updates, compiled, memory = zip(
        *json.loads("".join(printed).splitlines()[-1]), strict=True
    )
    is_met = set(states) == {"finished"} and min(updates) > 0 and not any(compiled[1:])
    return is_met and memory[-1] <= 1.05 * memory[1], (
        f"compilations {compiled}, memory {[size // 10**6 for size in memory]} MB"
    )


def main(peer: list[str]) -> None:
    cases = {
        f"score {name}, seed {seed}": lambda task=task, seed=seed: score(*task, seed)
        for seed in (0, 1, 2)
        for name, task in TASKS.items()
    }
    cases |= {"one XS update of 16x64": lambda: update_time(peer), "ten XS runs": in_a_loop}
    verdicts = common.Verdicts()
    for name, case in common.selected(cases).items():
        is_met, text = case()
        verdicts.add(is_met, f"{name}: {text}")
    verdicts.exit()


if __name__ == "__main__":
    main(shlex.split(sys.argv.pop(1)))

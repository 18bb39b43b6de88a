"""The time for one gradient step on images, with no env beside it.

python benchmarks/updates.py [WORD...]
"""

import statistics
import time

import common
import numpy as np
from gymnasium import spaces

import paceline as pl
from paceline.core.rows import blank_segment

ATARI, COLOUR = (spaces.Box(0, 255, shape, np.uint8) for shape in [(4, 84, 84), (64, 64, 3)])
CHOICE, FORCES = spaces.Discrete(6), spaces.Box(-1, 1, (3,))
CASES = {  # With the steps to add for each timing, and the gradient steps to take on them.
    "PPO, Nature CNN, batch 256": (pl.PPO(batch_size=256), ATARI, CHOICE, 1024, 16),
    "PPO, ResNet, batch 128": (pl.PPO(cnn="resnet", rollout_steps=128), COLOUR, CHOICE, 128, 4),
    "DQN, Nature CNN, batch 32": (pl.DQN(batch_size=32), ATARI, CHOICE, 32, 8),
    "SAC, Nature CNN, batch 128": (pl.SAC(), COLOUR, FORCES, 32, 8),
    "DreamerV3, tiny, 8x16": (pl.DreamerV3(), COLOUR, CHOICE, 256, 2),
}


def milliseconds(algorithm, observations, actions, steps: int, updates: int) -> float:
    agent, buffer = algorithm.build(observations, actions, steps=10**6), pl.Buffer(4 * steps)
    segment, seconds = blank_segment(agent.spec, agent.memory, steps), []
    segment.rows["obs"] = np.random.default_rng(0).integers(256, size=segment.rows["obs"].shape)
    for _ in range(4):
        buffer.extend(segment)
        began = time.perf_counter()
        agent.learn(buffer, updates)
        seconds.append(time.perf_counter() - began)
    return 1000 * statistics.median(seconds[1:]) / updates  # The first compiles.


if __name__ == "__main__":
    for name, case in common.selected(CASES).items():
        print(f"| {name} | {milliseconds(*case):.0f} ms |", flush=True)

"""A simulator of your own, in which agents join, act and leave at different times."""

import gymnasium as gym
import numpy as np

import paceline as pl

BAYS, DOORS, LOADS, SHIFT = 4, 3, 5, 40


class Depot(pl.Simulator):
    """Lorries arrive at random, and each unloads five crates. A crate must go to its own door."""

    episode_limit = SHIFT

    def __init__(self):
        doors = gym.spaces.Discrete(DOORS)
        self.specs = {"lorry": pl.Spec.from_spaces(doors, doors, max_agents=BAYS)}

    def reset(self, seed, out):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.time, self.free_bays = 0, list(range(BAYS))
        self.waiting = []  # (bay, crate's door, crates left), in the order of their rows.
        self.admit(out)

    def step(self, actions, out):
        self.time += 1
        waiting, self.waiting = self.waiting, []
        for (bay, door, left), action in zip(waiting, actions.get("lorry", []), strict=True):
            reward, next_door = float(action == door), self.rng.integers(DOORS)
            if left == 1:
                status = pl.StepStatus.TERMINATED
                self.free_bays.append(bay)
            elif self.time == SHIFT:
                status = pl.StepStatus.TRUNCATED
            else:
                status = pl.StepStatus.MIDDLE
                self.waiting.append((bay, next_door, left - 1))
            out.add("lorry", bay, status, reward, next_door)
        if self.time < SHIFT and self.free_bays and self.rng.random() < 0.5:
            self.admit(out)
        out.record({"lorries": len(self.waiting)})
        return self.time == SHIFT

    def admit(self, out):
        bay, door = self.free_bays.pop(), self.rng.integers(DOORS)
        self.waiting.append((bay, door, LOADS))
        out.add("lorry", bay, pl.StepStatus.FIRST, 0.0, door)


algo = pl.PPO(hidden=[16], rollout_steps=256, lr=0.01)
result = pl.train(Depot, algo, steps=4000, progress=False)
print("Return:", pl.evaluate(result, episodes=5).return_mean)  # Random play scores about 1.6.

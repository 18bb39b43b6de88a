"""Your own env, network, exploration rule and callback, in one run."""

import equinox as eqx
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import paceline as pl


class Fetch(gym.Env):
    """Walk to the goal on a 5x5 grid, within 20 steps. Moves into a wall are masked."""

    MOVES = np.array([[0, 1], [0, -1], [1, 0], [-1, 0]])
    action_space = gym.spaces.Discrete(4)
    observation_space = gym.spaces.Dict(
        position=gym.spaces.Box(0, 4, (2,)), goal=gym.spaces.Box(0, 4, (2,))
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        cells = self.np_random.choice(25, size=2, replace=False)
        self.position, self.goal = np.transpose(divmod(cells, 5))
        self.time = 0
        return self.observe()

    def step(self, action):
        self.position, self.time = self.position + self.MOVES[action], self.time + 1
        has_arrived = bool((self.position == self.goal).all())
        obs, info = self.observe()
        return obs, float(has_arrived), has_arrived, self.time == 20, info

    def observe(self):
        ahead = self.position + self.MOVES
        obs = {"position": np.float32(self.position), "goal": np.float32(self.goal)}
        return obs, {"action_mask": ((ahead >= 0) & (ahead < 5)).all(axis=1)}


class Compass(eqx.Module):
    """Sees only the way from here to the goal. It is called with one normalised observation."""

    layer: eqx.nn.Linear

    def __init__(self, observation_space, key):
        self.layer = eqx.nn.Linear(observation_space["goal"].shape[0], 32, key=key)

    def __call__(self, obs):
        return jax.nn.relu(self.layer(jnp.tanh(obs["goal"] - obs["position"])))


def boltzmann(choice):
    """Favours the actions with higher Q-values, more sharply as the run goes on."""
    temperature = max(0.02, 0.2 - choice.steps / 20_000)
    return np.argmax(choice.scores / temperature + choice.rng.gumbel(size=len(choice.scores)))


def show(report):
    print(f"{report.steps:,} steps: {report.return_mean:.0%} of episodes reach the goal")


algo = pl.DQN(encoder=Compass, exploration=boltzmann, hidden=[32], gamma=0.9, n_step=1)
result = pl.train(
    Fetch, algo, steps=6000, envs=4, report_every=1000, callbacks=show, progress=False
)
print("Return:", pl.evaluate(result, episodes=50).return_mean)

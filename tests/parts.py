"""A user's own parts, importable by name."""

import json
import time
from pathlib import Path

import equinox as eqx
import jax
import numpy as np

import paceline as pl


class Encoder(eqx.Module):
    """With what real modules have besides weights: functions, a lambda, and an index table."""

    layers: eqx.nn.Sequential
    order: jax.Array

    def __init__(self, observation_space, key):
        mlp = eqx.nn.MLP(observation_space.shape[0], 8, 8, 1, key=key)
        self.layers = eqx.nn.Sequential([mlp, eqx.nn.Lambda(lambda x: 2 * x)])
        self.order = jax.random.permutation(key, 8)

    def __call__(self, obs):
        return self.layers(obs)[self.order]


def at_random(choice):
    return choice.rng.choice([-1, 0, 1])


class Diary:
    """Writes each call to diary.jsonl, in the run's folder."""

    def on_start(self, run):
        self.path = run.out / "diary.jsonl"
        self.note("start", id=run.id, steps=run.first_step)

    def on_episode(self, episode):
        self.note("episode", steps=episode.steps, length=episode.length)

    def on_report(self, report):
        self.note("report", id=report.run_id, steps=report.steps)

    def on_end(self, summary):
        self.note("end", id=summary["run_id"], steps=summary["steps"])

    def note(self, call, **facts):
        with Path(self.path).open("a") as file:
            file.write(json.dumps({"call": call, **facts}) + "\n")


def stuck(report):
    time.sleep(20)


class Tabular(pl.Algorithm):
    """A whole agent in NumPy: the mean reward of each action, for each sign of obs[0]."""

    rate: pl.Live = 0.5

    def create(self, spec, seed):
        return TabularAgent(self, spec, seed)


class TabularAgent(pl.Agent):
    cadence = pl.Cadence(segment_steps=32, updates_per_step=1 / 32)
    table = np.zeros((2, 3))

    def policy(self):
        table = self.table

        def act(obs, mask, memory, keys, deterministic):
            best = table[(obs["obs"][:, 0] > 0) * 1].argmax(axis=1)
            return pl.Decision(discrete=best[:, None] if deterministic else keys[:, :1] % 3)

        return act

    def update(self, buffer, updates=None):
        steps, table = buffer.transitions(buffer.take_new()), self.table.copy()
        rate = self.live_settings()["rate"]
        cells = (steps.obs["obs"][:, 0] > 0) * 1, steps.discrete[:, 0]
        table[cells] += rate * (steps.reward[:, 0] - table[cells])
        self.table = table
        yield pl.Progress(1, 0, {})

    def arrays(self):
        return {"table": self.table}

    def restore(self, arrays):
        self.table = arrays["table"]

"""The work of opening, resetting and stepping a PettingZoo env is linear in its agents."""

import sys

import gymnasium as gym
import numpy as np
import pytest

from paceline.envs import pettingzoo
from paceline.envs.policy_mapping import MappingRules


class Name(str):
    """Makes the comparisons inside `in` and `count` visible as calls."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return str.__eq__(self, other)


class Parallel:
    def __init__(self, count):
        self.possible_agents = [Name(f"agent_{n}") for n in range(count)]
        self.spaces = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def observation_space(self, agent):
        return self.spaces[0]

    def action_space(self, agent):
        return self.spaces[1]

    def reset(self, seed=None):
        self.agents, self.turn = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, np.zeros(1)), {}

    def step(self, actions):
        return dict.fromkeys(self.agents, np.zeros(1)), dict.fromkeys(self.agents, 0), {}, {}, {}


class TurnBased(Parallel):
    @property
    def agent_selection(self):
        return self.agents[self.turn % len(self.agents)]

    def last(self):
        return np.zeros(1), 0, False, False, {}

    def step(self, action):
        self.turn += 1


class Rows:
    def __init__(self):
        self.actions = {}

    def add(self, behaviour, *row, **more):
        self.actions.setdefault(behaviour, []).append(0)


def lines_run(work):
    count, before = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


RULES = {
    "shared": lambda names: MappingRules(),
    "a policy each": lambda names: MappingRules(policies={name: [name] for name in names}),
    "a team each": lambda names: MappingRules(teams=[[name] for name in names]),
}


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("kind", [Parallel, TurnBased])
def test_four_times_the_agents_take_four_times_the_work(kind, rules):
    def play(count):
        env = kind(count)
        adapted = pettingzoo.adapt(env, RULES[rules]([str(name) for name in env.possible_agents]))
        adapted.reset(0, rows := Rows())
        for _ in range(2 * count if kind is TurnBased else 2):  # Every agent acts twice.
            adapted.step({k: np.array(x) for k, x in rows.actions.items()}, rows := Rows())

    assert lines_run(lambda: play(120)) < 5 * lines_run(lambda: play(30))

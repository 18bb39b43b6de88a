"""Many agents: cooperation, posthumous credit, self-play and speed. Needs pettingzoo and mpe2.

python benchmarks/many_agents.py [WORD...]    # only the cases whose names contain a WORD
"""

import functools
import statistics
import sys

import common
import envs
import numpy as np

import paceline as pl

sys.path.append(str(common.HERE.parent / "tests"))
from games import Sacrifice

SPREAD = {"steps": 600_000, "gamma": 0.9, "rollout_steps": 2400, "batch_size": 240, "epochs": 5}
TICTACTOE = {"steps": 300_000, "envs": 32, "hidden": [128, 128], "entropy_coef": 0.3}
TICTACTOE |= {"batch_size": 256, "epochs": 5, "self_play": {"window": 40, "latest_share": 0.2}}


def mean_return(env, choose, episodes=200) -> float:
    """Of a parallel env's agents, from the seeds that `evaluate` uses."""
    returns = []
    for seed in range(episodes):
        (obs, _), total = env.reset(seed=seed), 0.0
        while env.agents:
            obs, rewards, *_ = env.step({agent: choose(agent, obs[agent]) for agent in env.agents})
            total += sum(rewards.values())
        returns.append(total / len(env.possible_agents))
    return statistics.fmean(returns)


def to_own_landmark(agent: str, obs: np.ndarray) -> int:
    """Agent i heads for landmark i, and brakes in time."""
    number = int(agent[-1])
    x, y = obs[4 + 2 * number : 6 + 2 * number] - 0.3 * obs[:2]
    return 0 if max(abs(x), abs(y)) < 0.05 else (1 + (x > 0) if abs(x) > abs(y) else 3 + (y > 0))


def spread(algo: str) -> tuple[bool, str]:
    rng = np.random.default_rng(0)
    random = mean_return(envs.spread(), lambda agent, obs: rng.integers(5))
    scripted = mean_return(envs.spread(), to_own_landmark)
    learned = pl.evaluate(pl.train(envs.spread, algo, progress=False, **SPREAD), episodes=200)
    closed = (learned.return_mean - random) / (scripted - random)
    text = f"{learned.return_mean:.1f}, between random {random:.1f} and scripted {scripted:.1f}"
    return closed >= 0.5, f"{text}: {closed:.0%} of the gap"


def successes(credit: bool, seed: int) -> float:
    """The share of episodes in which the group is paid, with actions drawn as in training."""
    algo = pl.POCA(posthumous_credit=credit)
    agent = pl.train(Sacrifice, algo, steps=20_000, seed=seed, progress=False).agent
    env, paid = Sacrifice(), 0.0
    for _ in range(500):
        obs, _ = env.reset()
        while env.agents:
            obs, rewards, *_ = env.step({name: agent.act(obs[name]) for name in env.agents})
            paid += rewards["agent_1"]
    return paid / 500


def sacrifice() -> tuple[bool, str]:
    on, off = ([successes(credit, seed) for seed in range(3)] for credit in (True, False))
    return min(on) >= 0.9 > 0.5 > max(
        off
    ), f"succeeds in {on} of episodes, and without credit {off}"


def tictactoe(games: int = 1000) -> tuple[bool, str]:
    agent = pl.train(envs.tictactoe, progress=False, **TICTACTOE).agent
    env, rng, results = envs.tictactoe(), np.random.default_rng(0), []
    for game in range(games):
        env.reset(seed=game)
        for player in env.agent_iter():
            obs, reward, is_over, *_ = env.last()
            is_ours = player == env.possible_agents[game % 2]
            if is_over:
                results += [reward] * is_ours
                env.step(None)
            elif is_ours:
                env.step(agent.act(obs, deterministic=True))
            else:
                env.step(rng.choice(np.flatnonzero(obs["action_mask"])))
    won, lost = results.count(1), results.count(-1)
    return lost < 0.03 * games, f"won {won} and lost {lost} of {games}, half of them moving first"


def steps_per_second(env, **options) -> float:
    """From the first report to the last."""
    first, *_, last = pl.Trainer(env, steps=100_000, epochs=1, progress=False, **options)
    return (last.steps - first.steps) / (last.seconds - first.seconds)


def crowd() -> tuple[bool, str]:
    scene = functools.partial(envs.Scene, [f"agent_{n}" for n in range(25)])
    turns = [
        (steps_per_second(scene, envs=1), steps_per_second(envs.Synthetic, envs=25))
        for _ in range(5)
    ]
    together, apart = map(statistics.median, zip(*turns, strict=True))
    return together >= apart, f"{together:,.0f} steps/s in one env, and {apart:,.0f} in 25"


CASES = {
    "spread ppo": functools.partial(spread, "ppo"),
    "spread poca": functools.partial(spread, "poca"),
    "sacrifice": sacrifice,
    "tic-tac-toe": tictactoe,
    "25 agents": crowd,
}

if __name__ == "__main__":
    verdicts = common.Verdicts()
    for name, case in common.selected(CASES).items():
        is_met, text = case()
        verdicts.add(is_met, f"{name}: {text}")
    verdicts.exit()

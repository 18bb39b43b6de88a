"""What overlapping costs PPO: steps to reach a threshold under `exact`, against `serial`.

python benchmarks/overlap.py [WORD...]    # only the envs whose names contain a WORD

Default settings, 20 seeds. The threshold is on the mean of the latest 20 or so training episodes.
"""

import common
import envs
import numpy as np

import paceline as pl

SEEDS, EPISODES, GOAL = range(20), 20, 1.2
TASKS = {
    "CartPole-v1": (475, 100_000),
    "Acrobot-v1": (-100, 200_000),
    "Pendulum-v1": (-250, 200_000),
}


def steps_to_reach(env_id: str, pace: str, seed: int) -> int:
    """The whole budget, if it is never reached."""
    threshold, budget = TASKS[env_id]
    options = {"steps": budget, "pace": pace, "seed": seed, "report_every": 1024, "workers": 0}
    returns: list[float] = []
    with pl.Trainer(
        envs.with_returns, env_kwargs={"id": env_id}, progress=False, **options
    ) as trainer:
        for report in trainer:
            returns += [report.metrics.get("info/episode/r", 0)] * (report.episodes - len(returns))
            if len(returns) >= EPISODES and np.mean(returns[-EPISODES:]) >= threshold:
                return report.steps
    return budget


def main() -> None:
    verdicts, rng = common.Verdicts(), np.random.default_rng(0)
    for env_id, (_, budget) in common.selected(TASKS).items():
        exact, serial = (
            np.array([steps_to_reach(env_id, pace, seed) for seed in SEEDS])
            for pace in ("exact", "serial")
        )
        draws = rng.integers(len(SEEDS), size=(10_000, len(SEEDS)))
        low, high = np.percentile(exact[draws].mean(1) / serial[draws].mean(1), [2.5, 97.5])
        ratio = exact.mean() / serial.mean()
        verdicts.add(
            ratio <= GOAL,
            f"{env_id}: exact {exact.mean():,.0f}, serial {serial.mean():,.0f}, ratio {ratio:.2f} "
            f"(95% bootstrap interval {low:.2f} to {high:.2f}); never reached: "
            f"{(exact == budget).sum()} and {(serial == budget).sum()}",
        )
    verdicts.exit()


if __name__ == "__main__":
    main()

"""Env steps until a sweep first reaches a threshold: random search, and TPE with early stopping.

python benchmarks/tuning.py [SEARCHES]

Each search grows by four trials until one reaches the threshold. Random search is charged only up
to that trial, and TPE for its whole batch. Both begin with the same four trials.
"""

import json
import sys
import tempfile
from pathlib import Path

import common

import paceline as pl

THRESHOLD, BATCH, MOST_TRIALS = 400, 4, 80
SWEEP = {
    "env": "CartPole-v1",
    "preset": False,
    "steps": 72_000,
    "stop": {"return_mean": THRESHOLD},
    "search": {
        "lr": {"loguniform": [1e-6, 1]},
        "entropy_coef": {"loguniform": [1e-4, 1]},
        "gamma": {"uniform": [0.5, 1]},
        "gae_lambda": {"uniform": [0, 1]},
        "clip": {"loguniform": [0.01, 1]},
    },
    "progress": False,
}
METHODS = {"Random search": {}, "TPE with ASHA": {"sampler": "tpe", "scheduler": "asha"}}


def steps_to_threshold(method: dict, search_seed: int) -> tuple[int, bool]:
    """And whether it got there."""
    with tempfile.TemporaryDirectory() as out:
        for samples in range(BATCH * (2 if method else 1), MOST_TRIALS + 1, BATCH):
            pl.sweep(
                out=out, resume=True, samples=samples, search_seed=search_seed, **SWEEP, **method
            )
            files = (Path(out, f"trial-{n + 1}/seed-0/summary.json") for n in range(samples))
            runs = [json.loads(file.read_text()) for file in files]
            reached = [n for n, x in enumerate(runs) if str(x["reason"]).startswith("return_mean")]
            if reached:
                count = (reached[0] // BATCH + 1) * BATCH if method else reached[0] + 1
                return sum(run["steps"] for run in runs[:count]), True
    return sum(run["steps"] for run in runs), False


def main(searches: int = 6) -> None:
    verdicts, totals = common.Verdicts(), []
    for name, method in METHODS.items():
        found = [steps_to_threshold(method, seed) for seed in range(searches)]
        each = ", ".join(f"{'' if is_met else '>'}{steps / 1000:,.0f}k" for steps, is_met in found)
        totals.append(sum(steps for steps, _ in found))
        print(f"| {name} | {totals[-1] / searches / 1000:,.0f}k | {each} |", flush=True)
    share = totals[1] / totals[0]
    verdicts.add(share < 0.5 and all(x for _, x in found), f"TPE takes {share:.2f} of the steps")
    verdicts.exit()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

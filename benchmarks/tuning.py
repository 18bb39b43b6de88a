"""Env steps until a sweep first reaches a threshold: random search, and TPE with early stopping.

python benchmarks/tuning.py [SEARCHES]

Each method's figure is all the steps that it took, divided by the times that it got there. A TPE
search ends with the first batch that does, or gives up after `MOST_TRIALS`. Random trials are
independent, so they are one long sweep.
"""

import json
import sys
import tempfile
from pathlib import Path

import common

import paceline as pl

THRESHOLD, BATCH, MOST_TRIALS, RANDOM_TRIALS = 250, 4, 60, 120
SWEEP = {
    "env": "CartPole-v1",
    "preset": False,
    "steps": 45_000,
    "workers": 0,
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


def trials(out: str, count: int, **method: object) -> list[tuple[int, bool]]:
    """Grow a sweep to `count` trials. Returns each one's steps, and whether it got there."""
    pl.sweep(out=out, resume=True, samples=count, **SWEEP, **method)
    files = (Path(out, f"trial-{n + 1}/seed-0/summary.json") for n in range(count))
    summaries = (json.loads(file.read_text()) for file in files)
    return [(x["steps"], str(x["reason"]).startswith("return_mean")) for x in summaries]


def tpe_search(search_seed: int) -> tuple[int, bool]:
    method = {"sampler": "tpe", "scheduler": "asha", "search_seed": search_seed}
    with tempfile.TemporaryDirectory() as out:
        for count in range(2 * BATCH, MOST_TRIALS + 1, BATCH):
            found = trials(out, count, **method)
            for at in (at for at, (_, is_met) in enumerate(found) if is_met):
                return sum(steps for steps, _ in found[: (at // BATCH + 1) * BATCH]), True
    return sum(steps for steps, _ in found), False


def steps_per_success(name: str, found: list[tuple[int, bool]]) -> float:
    steps, successes = map(sum, zip(*found, strict=True))
    print(f"{name}: {successes} of {len(found)} got there, in {steps:,} steps", flush=True)
    return steps / max(1, successes)


def main(searches: int = 6) -> None:
    verdicts, with_tpe = common.Verdicts(), []
    with tempfile.TemporaryDirectory() as out:
        at_random = steps_per_success("Random trials", trials(out, RANDOM_TRIALS))
    for seed in range(searches):
        with_tpe.append(tpe_search(seed))
        print(f"Search {seed}: {with_tpe[-1]}", flush=True)
    share = steps_per_success("Searches by TPE with ASHA", with_tpe) / at_random
    is_met = share < 0.5 and any(is_met for _, is_met in with_tpe)
    verdicts.add(is_met, f"TPE with ASHA takes {share:.2f} of the steps")
    verdicts.exit()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

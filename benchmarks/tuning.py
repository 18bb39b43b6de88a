"""Env steps until a sweep first reaches a threshold: random search, and TPE with early stopping.

python benchmarks/tuning.py [SEARCHES]

A search is charged for every step up to its first trial that reaches the threshold, and TPE also
for the rest of that trial's batch. Random trials are independent, so one long sweep is cut into
searches.
"""

import itertools
import json
import statistics
import sys
import tempfile
from pathlib import Path

import common

import paceline as pl

THRESHOLD, BATCH, MOST_TRIALS = 250, 4, 60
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


def random_searches(searches: int) -> list[int]:
    with tempfile.TemporaryDirectory() as out:
        for count in range(2 * BATCH, searches * MOST_TRIALS + 1, 2 * BATCH):
            found = trials(out, count)
            if sum(is_met for _, is_met in found) >= searches:
                break
    totals = itertools.accumulate(steps for steps, _ in found)
    ends = [total for total, (_, is_met) in zip(totals, found, strict=True) if is_met][:searches]
    return [end - start for start, end in itertools.pairwise([0, *ends])]


def tpe_search(search_seed: int) -> int:
    method = {"sampler": "tpe", "scheduler": "asha", "search_seed": search_seed}
    with tempfile.TemporaryDirectory() as out:
        for count in range(2 * BATCH, MOST_TRIALS + 1, BATCH):
            found = trials(out, count, **method)
            for at in (at for at, (_, is_met) in enumerate(found) if is_met):
                return sum(steps for steps, _ in found[: (at // BATCH + 1) * BATCH])
    sys.exit(f"TPE did not get there in {MOST_TRIALS} trials, with search_seed={search_seed}.")


def main(searches: int = 6) -> None:
    verdicts, with_tpe = common.Verdicts(), []
    for seed in range(searches):
        with_tpe.append(tpe_search(seed))
        print(f"TPE with ASHA: {with_tpe[-1]:,} steps", flush=True)
    at_random = random_searches(searches)
    print(f"Random search: {'; '.join(f'{steps:,}' for steps in at_random)} steps")
    share = statistics.fmean(with_tpe) / statistics.fmean(at_random)
    verdicts.add(share < 0.5, f"On average, TPE with ASHA takes {share:.2f} of the steps")
    verdicts.exit()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

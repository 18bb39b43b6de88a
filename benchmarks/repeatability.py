"""The same weights for 0, 1, 2 and 5 workers, on one core or all, with random sleeps in the env.

python benchmarks/repeatability.py [WORD...]    # only the cases whose names contain a WORD
"""

import itertools
import os
import sys

import common
import envs

WORKERS = (0, 1, 2, 5)
LARGE = {"hidden": [512] * 3, "batch_size": 2048}
SIZES = {
    "ppo small": {"steps": 1500, "rollout_steps": 256},
    "dqn small": {"steps": 600, "warmup_steps": 200},
    "sac small": {"steps": 400, "warmup_steps": 200},
    "ppo large": {"steps": 6144, "rollout_steps": 2048, "epochs": 1, **LARGE},
    "dqn large": {"steps": 300, "warmup_steps": 200, "updates_per_step": 0.04, **LARGE},
    "ppo cnn": {"steps": 768, "rollout_steps": 256, "epochs": 1},
    "dqn cnn": {"steps": 300, "warmup_steps": 200, "updates_per_step": 0.04},
    "ppo memory": {"steps": 768, "rollout_steps": 256, "memory": 32},
    "sac memory": {"steps": 300, "warmup_steps": 200, "memory": 32},
    "a2c small": {"steps": 768},
    "impala small": {"steps": 768},
    "simpleq small": {"steps": 600, "warmup_steps": 200},
    "sac large": {"steps": 300, "warmup_steps": 200, "updates_per_step": 0.04, **LARGE},
}


def print_hashes(cores: int, size: str) -> None:
    """In a process of its own, whose cores are set before JAX starts."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    import paceline as pl

    algo = size.split()[0]
    kwargs = {"discrete": algo in ("dqn", "simpleq"), "jitter": 0.0005}
    kwargs |= {"size": (36, 36, 3)} if "cnn" in size else {}
    for pace, workers in itertools.product(("exact", "serial"), WORKERS):
        options = {"envs": 6, "workers": workers, "pace": pace, "env_kwargs": kwargs, **SIZES[size]}
        summary = pl.train(envs.Synthetic, algo, progress=False, **options).summary
        assert summary["updates"] >= 3
        print(pace, summary["weights_sha256"])


def main() -> None:
    verdicts = common.Verdicts()
    for size in common.selected(SIZES):
        outputs = (common.output_of([sys.executable, __file__, "--on", n, size]) for n in (1, 1024))
        results = [line.split() for output in outputs for line in output.splitlines()]
        for pace in ("exact", "serial"):
            hashes = [digest for own_pace, digest in results if own_pace == pace]
            distinct = len(set(hashes))
            verdicts.add(distinct == 1, f"{size} {pace}: {distinct} result in {len(hashes)} runs")
    verdicts.exit()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--on"]:
        print_hashes(int(sys.argv[2]), sys.argv[3])
    else:
        main()

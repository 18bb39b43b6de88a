"""Steps a second with 16 workers against one, for 16 envs that sleep 5 ms a step."""

import common
import envs

import paceline as pl

GOAL = 10


def steps_per_second(workers: int, steps: int) -> float:
    """From the first report to the last."""
    options = {"envs": 16, "workers": workers, "steps": steps, "env_kwargs": {"sleep": 0.005}}
    first, *_, last = pl.Trainer(envs.Synthetic, rollout_steps=512, progress=False, **options)
    return (last.steps - first.steps) / (last.seconds - first.seconds)


if __name__ == "__main__":
    one, many = steps_per_second(1, 1536), steps_per_second(16, 20_480)
    verdicts = common.Verdicts()
    verdicts.add(
        many >= GOAL * one, f"{many:,.0f} steps/s against {one:,.0f}: {many / one:.1f} times"
    )
    verdicts.exit()

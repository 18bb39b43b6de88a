"""How close `paceline plan` comes to the whole-process time of `paceline train`."""

import tempfile

import common

TOLERANCE = 0.3
CASES = {
    "ppo": ("CartPole-v1", 200_000),
    "dqn": ("CartPole-v1", 50_000),
    "sac": ("Pendulum-v1", 12_000),
}


def seconds_in(plan: str) -> float:
    """From a line such as "Time  1 min 05 s for 50,000 steps"."""
    words = next(x for x in plan.splitlines() if x.startswith("Time")).split(" for ")[0].split()[1:]
    units = {"h": 3600, "min": 60, "s": 1}
    return sum(float(n) * units[unit] for n, unit in zip(words[::2], words[1::2], strict=True))


if __name__ == "__main__":
    verdicts = common.Verdicts()
    for algo, (env_id, steps) in common.selected(CASES).items():
        arguments = [env_id, "--algo", algo, "--steps", steps, "--no-preset"]
        predicted = seconds_in(common.output_of([*common.PACELINE, "plan", *arguments]))
        with tempfile.TemporaryDirectory() as out:
            real = common.timed([*common.PACELINE, "train", *arguments, "--out", out])
        error = predicted / real - 1
        text = f"{algo}: predicted {predicted:.0f} s, took {real:.0f} s ({error:+.0%})"
        verdicts.add(abs(error) <= TOLERANCE, text)
    verdicts.exit()

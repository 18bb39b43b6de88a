"""What the benchmarks share: running the command as a user would, and judging the figures."""

import json
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
LONGEST_SECONDS = 4 * 3600  # The ten Dreamer runs may need over two hours.
PACELINE = [sys.executable, "-m", "paceline"]


def env(name: str) -> str:
    """The ENV string for a callable in envs.py."""
    return f"{HERE / 'envs.py'}:{name}"


def flags(name: str, values: dict) -> list[str]:
    return [word for key, value in values.items() for word in (name, f"{key}={value}")]


def timed(command: list) -> float:
    """Whole-process seconds."""
    began = time.perf_counter()
    output_of(command)
    return time.perf_counter() - began


def output_of(command: list) -> str:
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, timeout=LONGEST_SECONDS)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def train(out: Path, *arguments: object) -> dict:
    """Returns the summary."""
    output_of([*PACELINE, "train", *arguments, "--out", out])
    return json.loads((out / "summary.json").read_text())


def evaluate(run: Path, *arguments: object, episodes: int = 20) -> float:
    command = [*PACELINE, "evaluate", run, "--episodes", episodes, "--json", *arguments]
    return json.loads(output_of(command))["return_mean"]


class Verdicts:
    def __init__(self) -> None:
        self.missed = 0

    def add(self, is_met: bool, text: str) -> None:
        self.missed += not is_met
        print(f"{'ok    ' if is_met else 'MISSED'} {text}", flush=True)

    def exit(self) -> None:
        sys.exit(1 if self.missed else 0)


def selected(cases: dict) -> dict:
    """The cases whose names contain any of the command's arguments, or else all of them."""
    words = sys.argv[1:] or [""]
    return {name: case for name, case in cases.items() if any(word in name for word in words)}

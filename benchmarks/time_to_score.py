"""Seconds and steps to a threshold, on the tasks in tasks.py: Paceline untuned, and tuned peers.

python benchmarks/time_to_score.py [WORD...] [--peers PYTHON] [--seeds N] [--out FOLDER]

Each trainer runs alone, and its time counts from the start of its process. PYTHON is an interpreter
that has peers/requirements.txt, and this one needs the same MuJoCo. A peer is stopped once it has
taken `PATIENCE` times as long as Paceline, or longer than the other peer, and its figure is then a
lower bound. FOLDER gets a picture of the learning curves, and each task's runs. A task that is
there already is not run again.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import common
from matplotlib.figure import Figure
from tasks import TASKS, WINDOW, Task

PEERS = {"SBX": "sbx", "SB3": "stable_baselines3"}
CALLBACK = f"{common.HERE / 'tasks.py'}:PrintEpisodes"
PATIENCE, LONGEST_SECONDS, CURVE_POINTS = 5, 1800, 60


class Outcome(NamedTuple):
    seconds: float
    steps: int
    is_reached: bool
    curve: list[tuple[float, int, float]]
    """Seconds, steps and the mean return, after evenly spaced episodes."""


def follow(command: list, task: Task, limit: float, environment: dict) -> Outcome:
    """Run a trainer until its episodes reach the threshold, or for `limit` seconds."""
    began, returns, curve, is_reached = time.perf_counter(), [], [], False
    with tempfile.TemporaryFile("w+") as errors:
        pipes = {"stdout": subprocess.PIPE, "stderr": errors, "text": True}
        with subprocess.Popen(
            list(map(str, command)), env=os.environ | environment, **pipes
        ) as run:
            (timer := threading.Timer(limit, run.kill)).start()
            for words in (line.split() for line in run.stdout if line.startswith("episode ")):
                returns.append(float(words[2]))
                mean = statistics.fmean(returns[-WINDOW:])
                curve.append((time.perf_counter() - began, int(words[1]), mean))
                if is_reached := len(returns) >= WINDOW and mean >= task.threshold:
                    run.kill()
                    break
            seconds = time.perf_counter() - began
            timer.cancel()
        if run.returncode and not is_reached and seconds < limit:
            errors.seek(0)
            sys.exit(f"{command} failed:\n{errors.read()[-3000:]}")
    kept = curve[:: -max(1, math.ceil(len(curve) / CURVE_POINTS))][::-1]  # Ends with the last.
    points = [(round(at, 1), steps, round(mean, 2)) for at, steps, mean in kept]
    return Outcome(round(seconds, 1), curve[-1][1] if curve else 0, is_reached, points)


def ours(task: Task, seed: int, folder: str) -> Outcome:
    flags = ["--algo", task.algo, "--steps", task.steps, "--seed", seed, "--no-preset"]
    flags += ["--out", tempfile.mkdtemp(dir=folder), "--callback", CALLBACK]
    flags += ["--set", "her=true"] if task.her else []
    command = [*common.PACELINE, "train", task.env, *flags]
    return follow(command, task, LONGEST_SECONDS, {"XDG_CACHE_HOME": folder})


def theirs(python: str, library: str, name: str, seed: int, folder: str, limit: float) -> Outcome:
    cache = {"JAX_COMPILATION_CACHE_DIR": f"{folder}/{library}"}
    cache |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    command = [python, common.HERE / "peers" / "zoo.py", name, seed, library]
    return follow(command, TASKS[name], limit, cache)


def require_same_mujoco(python: str) -> None:
    script = "import mujoco; print(mujoco.__version__)"
    own, peers = (common.output_of([x, "-c", script]).strip() for x in (sys.executable, python))
    if own != peers:
        sys.exit(f"Paceline has MuJoCo {own}, and the peers {peers}. Install mujoco=={peers}.")


def measure(name: str, python: str | None, seeds: int) -> dict[str, list[Outcome]]:
    if python:
        require_same_mujoco(python)
    runs = {who: [] for who in ("Paceline", *(PEERS if python else ()))}
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(seeds):
            runs["Paceline"].append(own := ours(TASKS[name], seed, folder))
            limit = min(PATIENCE * own.seconds, LONGEST_SECONDS)
            for peer, library in PEERS.items() if python else ():
                runs[peer].append(run := theirs(python, library, name, seed, folder, limit))
                limit = run.seconds if run.is_reached else limit
    return runs


def measure_once(name: str, python: str | None, seeds: int, out: Path) -> dict[str, list[Outcome]]:
    if not (file := out / f"{name}.json").exists():
        file.write_text(json.dumps(measure(name, python, seeds)))
    stored = json.loads(file.read_text())
    if len(stored["Paceline"]) != seeds or (python and PEERS.keys() - stored.keys()):
        sys.exit(f"{file} has other seeds, or no peers. Delete it, or give another --out.")
    return {who: [Outcome(*run) for run in runs] for who, runs in stored.items()}


def median_seconds(runs: list[Outcome]) -> float:
    return statistics.median(run.seconds for run in runs)


def times_as_soon(runs: dict[str, list[Outcome]]) -> float:
    """Paceline's median against the better peer's. It is a lower bound, since a peer that was
    stopped counts as there, and a run of Paceline's that did not get there counts as never."""
    own = statistics.median(x.seconds if x.is_reached else math.inf for x in runs["Paceline"])
    return min(median_seconds(runs[peer]) for peer in PEERS) / own


def cell(runs: list[Outcome]) -> str:
    """Each seed's seconds and steps. A run that did not get there is marked with >."""
    marks = ("" if run.is_reached else ">" for run in runs)
    pairs = zip(marks, runs, strict=True)
    return ", ".join(f"{mark}{run.seconds:.0f} s ({run.steps / 1000:.0f}k)" for mark, run in pairs)


def draw(results: dict[str, dict[str, list[Outcome]]], path: Path) -> None:
    """A chart for each task, with a line for each run."""
    columns = min(len(results), 5)
    rows = math.ceil(len(results) / columns)
    figure = Figure(figsize=(3 * columns, 2.6 * rows), layout="constrained")
    for place, (name, runs) in enumerate(results.items(), 1):
        chart = figure.add_subplot(rows, columns, place, title=name)
        chart.axhline(TASKS[name].threshold, color="grey", linestyle=":")
        for colour, (who, own) in enumerate(runs.items()):
            for seed, run in enumerate(own):
                seconds, returns = ([point[at] for point in run.curve] for at in (0, 2))
                chart.plot(seconds, returns, f"C{colour}", lw=1, label=None if seed else who)
    figure.axes[0].legend()
    figure.supxlabel("Seconds from the start of the process")
    figure.supylabel(f"Mean of {WINDOW} returns")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--peers")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/time_to_score"), metavar="FOLDER")
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # So that no import compiles twice.
    verdicts, ratios, results = common.Verdicts(), {}, {}
    for name in (name for name in TASKS if any(word in name for word in given.words)):
        results[name] = runs = measure_once(name, given.peers, given.seeds, given.out)
        print(f"| {name} | {' | '.join(f'{who}: {cell(x)}' for who, x in runs.items())} |")
        draw(results, given.out / "curves.png")
        verdicts.add(all(x.is_reached for x in runs["Paceline"]), f"{name}: every seed gets there")
        if PEERS.keys() <= runs.keys():
            ratios[name] = ratio = times_as_soon(runs)
            verdicts.add(ratio >= 1, f"{name}: at least {ratio:.2f} times as soon as the peers")
    for group, held_out in ("tuning", {False}), ("held-out", {True}), ("measured", {False, True}):
        if own := [x for name, x in ratios.items() if TASKS[name].is_held_out in held_out]:
            mean = math.prod(own) ** (1 / len(own))
            text = f"On the {len(own)} {group} tasks, the geometric mean is at least {mean:.2f}"
            verdicts.add(mean >= 3, text)
    verdicts.exit()


if __name__ == "__main__":
    main()

"""Paceline and its peers in turn, on the work in workloads.py. The medians of three count.

python benchmarks/speed.py PYTHON [WORKLOAD...]

PYTHON is an interpreter that has peers/requirements.txt. `make bench` makes one.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import common
import psutil
import workloads

sys.path.append(str(common.HERE.parent / "tests"))
import cluster

SEEDS = (0, 1, 2)
PEERS = {
    "SB3": ("baselines.py", "stable_baselines3"),
    "SBX": ("baselines.py", "sbx"),
    "RLlib": ("rllib_ppo.py",),
}
GOALS = {
    "A": {"SB3": 6, "SBX": 5, "RLlib": 12},
    "B": {"SB3": 5, "SBX": 2.5},
    "C": {"SB3": 2.7, "SBX": 1.6},
}
MAX_MEGABYTES = {"A": 700}
COLUMNS = {"seconds": ".1f", "rate": ",.0f", "megabytes": ",.0f", "updates": ",.0f", "score": ".0f"}


def watched(command: list, environment: dict) -> tuple[str, dict]:
    """Its output, its seconds, and the most memory that its processes held together."""
    with tempfile.TemporaryFile("w+") as output:
        began, peak = time.perf_counter(), 0
        options = {"env": os.environ | environment, "stdout": output, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(list(map(str, command)), **options)
        waiter = threading.Thread(target=process.wait)  # Unlike polling, it sees the end at once.
        waiter.start()
        while waiter.is_alive():
            with contextlib.suppress(psutil.Error):
                family = [root := psutil.Process(process.pid), *root.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            if time.perf_counter() - began > common.LONGEST_SECONDS:
                process.kill()
            waiter.join(0.5)
        seconds = time.perf_counter() - began
        output.seek(0)
        text = output.read()
    if process.returncode:
        sys.exit(f"{command} failed:\n{text[-3000:]}")
    return text, {"seconds": seconds, "megabytes": peak / 1e6}


def ours(name: str, seed: int, cache: str) -> dict:
    settings = {key: json.dumps(value) for key, value in workloads.SETTINGS[name].items()}
    with tempfile.TemporaryDirectory() as out:
        flags = "--seed", seed, "--out", out, "--no-preset", *common.flags("--set", settings)
        command = [*common.PACELINE, "train", workloads.ENVS[name], *flags]
        _, figures = watched(command, {"XDG_CACHE_HOME": cache})
        reports = list(map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines()))
        score = common.evaluate(Path(out))
    middle, last = reports[len(reports) // 2], reports[-1]
    rate = (last["steps"] - middle["steps"]) / (last["seconds"] - middle["seconds"])
    return figures | {"rate": rate, "updates": last["updates"], "score": score}


def theirs(python: str, peer: str, name: str, seed: int, cache: str) -> dict:
    script, *arguments = PEERS[peer]
    with cluster.on_this_machine() as environment:
        command = [python, common.HERE / "peers" / script, name, seed, *arguments]
        # SBX's first run fills its compile cache, so the median is of a warm one.
        environment |= {"JAX_COMPILATION_CACHE_DIR": f"{cache}/{peer}"}
        environment |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        text, figures = watched(command, environment)
    figures |= json.loads(next(x for x in text.splitlines() if x.startswith('{"rate"')))
    return figures | {"seconds": figures["seconds"] - figures["excused"]}


def compare(python: str, name: str, verdicts: common.Verdicts) -> None:
    with tempfile.TemporaryDirectory() as cache:
        runs = {"Paceline, cold": [ours(name, SEEDS[0], cache)]}
        for seed in SEEDS:
            runs.setdefault("Paceline", []).append(ours(name, seed, cache))
            for peer in GOALS[name]:
                runs.setdefault(peer, []).append(theirs(python, peer, name, seed, cache))
    medians = {
        who: {key: statistics.median(run[key] for run in own) for key in COLUMNS}
        for who, own in runs.items()
    }
    print(f"| {name} | {' | '.join(COLUMNS)} | each run's seconds |")
    for who, figures in medians.items():
        cells = " | ".join(format(figures[key], form) for key, form in COLUMNS.items())
        each = ", ".join(f"{run['seconds']:.1f}" for run in runs[who])
        print(f"| {who} | {cells} | {each} |")
    for peer, goal in GOALS[name].items():
        ratio = medians[peer]["seconds"] / medians["Paceline"]["seconds"]
        is_same_work = abs(medians[peer]["updates"] / medians["Paceline"]["updates"] - 1) < 0.02
        text = f"{name}: {ratio:.2f} times as fast as {peer} (goal {goal})"
        verdicts.add(ratio >= goal and is_same_work, text + ", on other work" * (not is_same_work))
    if limit := MAX_MEGABYTES.get(name):
        peak = medians["Paceline"]["megabytes"]
        verdicts.add(peak <= limit, f"{name}: {peak:.0f} MB in all (goal {limit})")


if __name__ == "__main__":
    peer_python, results = sys.argv.pop(1), common.Verdicts()
    for workload in common.selected(GOALS):
        compare(peer_python, workload, results)
    results.exit()

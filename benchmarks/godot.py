"""The example game on the real engine: time, longest wait and score, beside godot-rl's own trainer.

python benchmarks/godot.py ENGINE PYTHON

ENGINE is Godot 4, and PYTHON an interpreter that has godot-rl and Stable-Baselines3. Both trainers
run PPO with their own defaults, on one game process that runs as fast as it can. The game itself
measures its waits.
"""

import re
import shlex
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import common

SEEDS, STEPS, THRESHOLD, WINDOW = (0, 1, 2), 50_000, 0.75, 100


class PrintEpisodes:
    def on_episode(self, episode) -> None:
        print("episode", time.time(), episode.total_reward, flush=True)


def measure(command: list) -> tuple[float, ...]:
    """Seconds in all, seconds to the threshold, the longest wait, and the last mean return."""
    began = time.time()
    output = common.output_of(command)
    seconds = time.time() - began
    times, returns = zip(*re.findall(r"^episode (\S+) (\S+)$", output, re.MULTILINE), strict=True)
    ends = range(WINDOW, len(returns) + 1)
    means = {
        float(times[n - 1]): statistics.fmean(map(float, returns[n - WINDOW : n])) for n in ends
    }
    reached = min((at for at, mean in means.items() if mean >= THRESHOLD), default=float("inf"))
    (wait,) = re.findall(r"Longest wait for an action: ([\d.]+)", output)
    return seconds, reached - began, float(wait), means[max(means)]


def main(engine: str, python: str) -> None:
    results = {"Paceline": [], "godot-rl": []}
    with tempfile.TemporaryDirectory() as folder:
        project = shutil.copytree(common.HERE.parent / "examples" / "godot", Path(folder, "game"))
        common.output_of([engine, "--headless", "--path", project, "--import"])
        # godot-rl takes only an exported game, so both get a script in the place of one.
        start = shlex.join([engine, "--path", str(project), "--fixed-fps", "60"])
        (game := Path(folder, "Collect.x86_64")).write_text(f'#!/bin/sh\nexec {start} "$@"\n')
        game.chmod(0o755)
        for seed in SEEDS:
            flags = ["--steps", STEPS, "--seed", seed, "--out", Path(folder, f"run-{seed}")]
            flags += ["--callback", f"{__file__}:PrintEpisodes"]
            results["Paceline"].append(
                measure([*common.PACELINE, "train", f"godot:{game}", *flags])
            )
            peer = common.HERE / "peers" / "godot_rl_ppo.py"
            results["godot-rl"].append(measure([python, peer, game, STEPS, seed]))
    print(f"| Trainer | Seconds | Seconds to {THRESHOLD} | Longest wait, s | Return |")
    for trainer, runs in results.items():
        cells = (", ".join(f"{x:.3g}" for x in column) for column in zip(*runs, strict=True))
        print(f"| {trainer} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])

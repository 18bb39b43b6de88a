"""`paceline mlagents` on a stand-in game: waits and time beside mlagents-learn, and learning.

python benchmarks/unity.py REFERENCE MLAGENTS_LEARN [WORD...]

REFERENCE holds the game and the trainer files. Every figure is from the game's own report.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import common

LONGEST_WAIT, TIME_RATIO, REACHED = 0.1, 0.5, 0.95
TIMED = {  # Trainer file, trainer type, steps, and the game's arguments.
    "time car_ppo": ("car_ppo", "ppo", 45_000, "--agents 6"),
    "time car_sac": ("car_sac", "sac", 5000, "--agents 6"),
    "time crowd_sac": ("crowd_sac", "sac", 5000, "--agents 25 --behavior xyz"),
    "time car_poca": ("car_ppo", "poca", 45_000, "--agents 6 --group-size 3"),
    "time small_ppo": ("small_ppo", "ppo", 50_000, "--agents 24"),
}
WAITS = {  # With the gradient steps that the file asks for, for each env step.
    "wait car_ppo": (("car_ppo", "ppo", 61_440, "--agents 7"), 3 / 2048),
    "wait car_sac": (("car_sac", "sac", 5000, "--agents 7"), 1 / 20),
    "wait crowd_sac": (("crowd_sac", "sac", 10_000, "--agents 31 --behavior xyz"), 1),
}
LEARNED = {
    "learn continuous": ("small_ppo", "ppo", 50_000, "--agents 24"),
    "learn discrete": ("small_ppo", "ppo", 50_000, "--agents 24 --actions discrete"),
    "learn hybrid": ("small_ppo", "ppo", 50_000, "--agents 24 --actions hybrid --period 2"),
    "learn poca": ("small_poca", "poca", 50_000, "--agents 24 --actions discrete --group-size 3"),
    "survive a hang": ("small_ppo", "ppo", 12_000, "--agents 24 --hang-at 300"),
    "survive a crash": ("small_ppo", "ppo", 12_000, "--agents 24 --crash-at 300"),
}


def play(program: list, reference: Path, case: tuple, *flags: str) -> tuple[dict, dict]:
    """The game's report, and Paceline's summary if there is one."""
    name, trainer, steps, arguments = case
    text = (reference / "mlagents" / "configs" / f"{name}.yaml").read_text()
    text = re.sub(r"max_steps: \d+", f"max_steps: {steps}", text)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.yaml").write_text(re.sub(r"(trainer_type:) \w+", rf"\1 {trainer}", text))
        game = ["--env", reference / "game" / "Game", "--env-args", *arguments.split()]
        command = [*program, "a.yaml", "--seed=0", *flags, *game, "--report", f"{folder}/report"]
        # The exit code is left unread: mlagents-learn's last export fails with newer PyTorch.
        subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, timeout=1800)
        summary = Path(folder, "results", "ppo", "summary.json")
        report = json.loads(Path(folder, "report").read_text())
        return report, json.loads(summary.read_text()) if summary.exists() else {}


def main(reference: Path, peer: str) -> None:
    verdicts, program = common.Verdicts(), [*common.PACELINE, "mlagents"]
    for name, (case, ratio) in common.selected(WAITS).items():
        report, summary = play(program, reference, case)
        wait, updates, due = report["wait_max_s"], summary["updates"], ratio * summary["steps"]
        text = f"{name}: longest wait {wait:.3f} s, {updates:,} of {due:,.0f} updates"
        verdicts.add(wait <= LONGEST_WAIT and abs(updates - due) <= 1, text)
    for name, case in common.selected(TIMED | LEARNED).items():
        ours, summary = play(program, reference, case, *["--timeout-wait=5"] * ("hang" in name))
        is_met = summary["status"] == "finished" and not ours["illegal_actions"]
        if name in TIMED:
            theirs, _ = play([peer], reference, case)
            is_met &= ours["wait_max_s"] <= LONGEST_WAIT
            is_met &= ours["seconds"] <= TIME_RATIO * theirs["seconds"]
            text = (
                f"longest wait {ours['wait_max_s']:.2f} s against {theirs['wait_max_s']:.2f}, "
                f"time {ours['seconds']:.1f} s against {theirs['seconds']:.1f}, "
                f"{summary['updates']} updates, {ours['agent_steps']} steps against "
                f"{theirs['agent_steps']}"
            )
        elif "survive" in name:
            is_met, text = is_met and summary["restarts"] > 0, f"{summary['restarts']} restarts"
        else:
            is_met &= ours["reached_last_100"] >= REACHED
            text = f"reached {ours['reached_last_100']}, {ours['illegal_actions']} illegal actions"
        verdicts.add(is_met, f"{name}: {text}")
    verdicts.exit()


if __name__ == "__main__":
    main(Path(sys.argv.pop(1)).absolute(), sys.argv.pop(1))

"""One CartPole run through 200 hangs, crashes and NaNs, and 20 kills of the trainer."""

import json
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path

import common
import psutil

FAULTS, KILLS, STEPS, INTERVAL, STEP_TIMEOUT = 200, 20, 204_800, 4096, 1


def records(path: Path) -> list[dict]:
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def steps_learned(run: Path) -> int:
    return max((record["steps"] for record in records(run / "metrics.jsonl")), default=0)


def starts(run: Path) -> list[int]:
    return [e["steps"] for e in records(run / "events.jsonl") if e["event"] in ("start", "resume")]


def survivors(mark: str) -> list[psutil.Process]:
    everyone = psutil.process_iter(["environ"])
    return [p for p in everyone if (p.info["environ"] or {}).get("SOAK") == mark]


def main(folder: Path) -> None:
    run, shared_memory = folder / "run", set(Path("/dev/shm").glob("*"))
    env_args = {"folder": folder, "faults": FAULTS, "rate": 1.3 * FAULTS / STEPS}
    settings = {"checkpoint_every": INTERVAL, "report_every": 1024}
    command = [*common.PACELINE, "train", common.env("Unreliable"), "--resume", "--out", run]
    command += ["--steps", STEPS, "--workers", 2, "--step-timeout", STEP_TIMEOUT]
    command += common.flags("--env-arg", env_args) + common.flags("--set", settings)
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    options["env"] = os.environ | {"SOAK": folder.name}

    kills, reached, began = [], [], time.time()
    for number, target in enumerate(sorted(random.sample(range(int(0.9 * STEPS)), KILLS))):
        trainer, deadline = subprocess.Popen(list(map(str, command)), **options), time.time() + 300
        while len(starts(run)) <= number or steps_learned(run) < target:
            assert trainer.poll() is None, "the trainer ended before it was killed"
            assert time.time() < deadline, "the trainer is stuck"
            time.sleep(0.05)
        time.sleep(random.random() * 0.1)
        trainer.kill()
        trainer.wait()
        kills.append(time.time())
        reached.append(steps_learned(run))
    code = subprocess.run(list(map(str, command)), timeout=900, **options).returncode
    time.sleep(2)

    faults = [path.read_text().split() for path in folder.glob("fault-*")]
    first_steps = sorted(map(float, (folder / "first-steps").read_text().split()))
    pauses = []
    for hung_at in (float(at) for kind, at in faults if kind in ("sleep", "hold_gil")):
        going_at = next(at for at in first_steps if at > hung_at + STEP_TIMEOUT)
        if not any(hung_at - 1 < kill < going_at for kill in kills):
            pauses.append(going_at - hung_at)
    lost = max(before - after for before, after in zip(reached, starts(run)[1:], strict=True))
    score = common.evaluate(run, "--env", "CartPole-v1")
    left = survivors(folder.name), set(Path("/dev/shm").glob("*")) - shared_memory

    verdicts = common.Verdicts()
    verdicts.add(code == 0, f"ended by itself with code {code}, in {time.time() - began:.0f} s")
    verdicts.add(len(faults) == FAULTS, f"{len(faults)} faults and {len(kills)} kills")
    verdicts.add(score >= 475, f"return {score}")
    verdicts.add(not any(left), f"left {len(left[0])} processes and {len(left[1])} shared segments")
    verdicts.add(
        lost <= INTERVAL, f"a kill lost at most {lost} learned steps, of {INTERVAL} allowed"
    )
    verdicts.add(
        max(pauses) <= STEP_TIMEOUT + 2,
        f"the longest of {len(pauses)} hangs cost step_timeout + {max(pauses) - STEP_TIMEOUT:.2f} "
        "s",
    )
    verdicts.exit()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))

"""One CartPole run through 2,000 hangs, crashes and NaNs, and 200 stops of the trainer.

python benchmarks/soak.py [SHARE]    # such as 0.1, for a tenth of each
"""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common
import psutil

import paceline as pl
from paceline.core import archive
from paceline.runs.divergence import has_diverged
from paceline.runs.folder import RunFolder

SHARE = float(sys.argv[1]) if sys.argv[1:] else 1.0
FAULTS, STOPS, STEPS = (round(SHARE * count) for count in (2000, 200, 2_048_000))
ENVS, INTERVAL, STEP_TIMEOUT = 8, 4096, 1
EXIT_CODES = {
    "SIGKILL": -9,
    "SIGTERM": 143,
    "SIGHUP": 129,
    "SIGINT": 130,
    "divergence": 1,
    "full disk": 143,
}
SAVING_STOPS = "SIGTERM", "SIGHUP", "SIGINT"


def last_records(path: Path) -> list[dict]:
    if not path.exists():
        return []
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 2**17))
        return [json.loads(line) for line in file if line[:2] == b'{"' and line[-2:] == b"}\n"]


def steps_learned(run: Path) -> int:
    return max((record["steps"] for record in last_records(run / "metrics.jsonl")), default=0)


def newest_checkpoint(run: Path) -> int:
    """Its step, once its checksum and its weights have proved sound."""
    for path in sorted(run.glob("checkpoints/step-*.safetensors"))[-1:]:
        state = archive.read(path)
        assert not has_diverged(state), f"{path} has diverged"
        return state.header["run"]["steps"]
    return 0


def survivors(mark: str) -> list[psutil.Process]:
    everyone = psutil.process_iter(["environ"])
    return [p for p in everyone if (p.info["environ"] or {}).get("SOAK") == mark]


def stop(trainer: psutil.Popen, how: str, run: Path) -> int:
    """Returns the exit code."""
    if how == "divergence":
        schedule = RunFolder(run).read_config()["lr"]
        pl.set(run, lr=1e30)
        code = trainer.wait(120)
        pl.set(run, lr=schedule | {"after": 0})
        return code
    if how == "full disk":
        # No checkpoint fits under this limit, but a new worker's shared memory does.
        trainer.rlimit(psutil.RLIMIT_FSIZE, (250_000, 250_000))
        time.sleep(random.random())
    if trainer.poll() is None:
        trainer.send_signal(getattr(signal, how, signal.SIGTERM))
    return trainer.wait(60)


def main(folder: Path) -> None:
    run, shared_memory = folder / "run", set(Path("/dev/shm").glob("*"))
    env_args = {"folder": folder, "faults": FAULTS, "rate": 1.3 * FAULTS / STEPS}
    settings = {"checkpoint_every": INTERVAL, "report_every": 1024, "hidden": [128, 128]}
    command = [*common.PACELINE, "train", common.env("Unreliable"), "--resume", "--out", run]
    command += ["--steps", STEPS, "--envs", ENVS, "--workers", 2, "--step-timeout", STEP_TIMEOUT]
    command += common.flags("--env-arg", env_args) + common.flags("--set", settings)
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    options["env"] = os.environ | {"SOAK": folder.name}

    kinds = [list(EXIT_CODES)[number % len(EXIT_CODES)] for number in range(STOPS)]
    targets = sorted(random.sample(range(int(0.9 * STEPS)), STOPS))
    stops, wrong_codes, began = [], [], time.time()
    lost = dict.fromkeys(EXIT_CODES, 0)
    for how, target in zip(random.sample(kinds, STOPS), targets, strict=True):
        started_at, trainer = time.time(), psutil.Popen(list(map(str, command)), **options)
        resumed_at = newest_checkpoint(run)
        while (
            not (run / "metrics.jsonl").exists()
            or (run / "summary.json").exists()
            or (run / "metrics.jsonl").stat().st_mtime < started_at
            or steps_learned(run) <= max(target, resumed_at)
        ):
            assert trainer.poll() is None, "the trainer ended before it was stopped"
            assert time.time() < started_at + 600, "the trainer is stuck"
            time.sleep(0.05)
        time.sleep(random.random() * 0.1)
        reached, asked_at = steps_learned(run), time.time()
        if (code := stop(trainer, how, run)) != EXIT_CODES[how]:
            wrong_codes.append((how, int(code)))
        stops.append((asked_at, time.time()))
        assert newest_checkpoint(run) >= resumed_at, f"{how} lost a checkpoint"
        lost[how] = max(lost[how], reached - newest_checkpoint(run))
    code = subprocess.run(list(map(str, command)), timeout=1800, **options).returncode
    time.sleep(2)

    faults = [path.read_text().split() for path in folder.glob("fault-*")]
    first_steps = sorted(map(float, (folder / "first-steps").read_text().split()))
    pauses = []
    for hung_at in (float(x[1]) for x in faults if x[:1] in (["sleep"], ["hold_gil"])):
        going_at = next(at for at in first_steps if at > hung_at + STEP_TIMEOUT)
        if not any(hung_at - 1 < ended and asked < going_at for asked, ended in stops):
            pauses.append(going_at - hung_at)
    score = common.evaluate(run, "--env", "CartPole-v1")
    left = survivors(folder.name), set(Path("/dev/shm").glob("*")) - shared_memory

    verdicts = common.Verdicts()
    verdicts.add(code == 0, f"ended by itself with code {code}, in {time.time() - began:.0f} s")
    verdicts.add(len(faults) == FAULTS, f"{len(faults)} faults and {len(stops)} stops")
    verdicts.add(not wrong_codes, f"stops with a wrong exit code: {wrong_codes or 'none'}")
    verdicts.add(score >= 475, f"return {score}")
    verdicts.add(not any(left), f"left {len(left[0])} processes and {len(left[1])} shared segments")
    for how, steps in lost.items():
        # All envs step together, so a checkpoint falls up to a round after its multiple.
        most = 0 if how in SAVING_STOPS else INTERVAL + ENVS - 1
        verdicts.add(steps <= most, f"{how} lost at most {steps} learned steps, of {most} allowed")
    longest = max(pauses) - STEP_TIMEOUT
    verdicts.add(
        longest <= 2, f"the longest of {len(pauses)} hangs cost step_timeout + {longest:.2f} s"
    )
    verdicts.exit()


if __name__ == "__main__":
    signal.signal(signal.SIGHUP, lambda number, frame: None)  # Trainers must not inherit nohup.
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))

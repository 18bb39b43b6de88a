"""What differs on Windows and macOS. Most of these run everywhere, so Linux guards them too."""

import json
import signal
import subprocess
import sys
import time
import venv

import helpers
import numpy as np
import psutil
import pytest
import toys

import paceline as pl
from paceline import errors
from paceline.core import files
from paceline.envs.games.process import find_executable
from paceline.workers import stacks

pytestmark = pytest.mark.platform


class Arrows(toys.Match):
    def step(self, action):
        print("café → 東京")
        return super().step(action)


def test_an_env_may_print_any_character(out, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")  # What a pipe has on Windows.
    assert helpers.train(Arrows, out=out, steps=64).summary["restarts"] == 0
    assert "café → 東京" in (out / "output.log").read_text("utf-8")


@pytest.mark.parametrize(
    ("dumped", "path"),
    [
        (r"work\x64\envs.py", r"work\x64\envs.py"),
        (r"C:\Users\Jos\xe9\x86\\u6771.py", "C:\\Users\\José\\x86\\東.py"),
    ],
)
def test_a_stack_dump_keeps_the_backslashes_of_a_path(dumped, path):
    (frame,) = stacks.from_dump(f'Thread 0x1:\n  File "{dumped}", line 3 in step\n')
    assert frame == (path, 3, "step")


def test_a_games_arguments_keep_a_windows_path():
    args = pl.UnityEnv("game", args=r'-logFile C:\logs\a.txt --in "D:\My Games\#1"').args
    assert args == ("-logFile", r"C:\logs\a.txt", "--in", r"D:\My Games\#1")


@pytest.mark.posix
def test_a_backslash_still_escapes_a_space():
    assert pl.UnityEnv("game", args=r"--name My\ Game").args == ("--name", "My Game")


def test_a_build_is_found_in_its_folder(tmp_path):
    for name in "Game.exe", "Game.console.exe", "UnityCrashHandler64.exe", "UnityPlayer.dll":
        (tmp_path / name).touch(0o755)
    assert find_executable(str(tmp_path), "Unity") == tmp_path / "Game.exe"
    (tmp_path / "Other.exe").touch()
    with pytest.raises(pl.InputError, match=r"holds Game\.exe and Other\.exe"):
        find_executable(str(tmp_path), "Unity")


def test_a_clock_that_has_not_ticked_gives_a_finite_rate(out, monkeypatch):
    now = time.monotonic()
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: now)
        with pl.RunLog(out) as log:
            log.write(10, loss=1)
    assert helpers.summary(out)["steps_per_second"] > 0


def test_windows_exit_codes_are_named():
    assert errors.describe_exit(3221225477) == "was ended by an access violation (0xC0000005)"
    assert errors.describe_exit(3) == "exited with code 3"


def test_install_advice_has_quotes_that_every_shell_removes():
    assert errors.pip_command(["av>=13", "lz4"]).endswith(' -m pip install "av>=13" lz4')


@pytest.mark.slow
def test_files_that_another_program_holds_open_fail_nothing(out, capfd):
    options = {"out": out, "checkpoint_every": 64, "keep_checkpoints": 1, "resume": True}
    helpers.train(toys.Match, **options)
    old = next(out.glob("checkpoints/step-*"))
    names = "status.json", "metrics.jsonl", "summary.json", "config.yaml", "output.log"
    held = [path.open("rb") for path in (old, *(out / name for name in names))]
    summary = helpers.train(toys.Match, steps=512, **options).summary
    for file in held:
        file.close()
    assert (summary["status"], helpers.summary(out)["steps"]) == ("finished", 512)
    assert "Cannot" not in capfd.readouterr().err
    helpers.train(toys.Match, steps=576, **options)
    assert not old.exists()


@pytest.mark.windows
def test_a_file_that_stays_open_is_named_and_kept(tmp_path):
    (path := tmp_path / "best.safetensors").write_bytes(b"old")
    with path.open(), pytest.raises(OSError, match=r"another program has best\.safetensors open"):
        files.write_atomically(path, b"new", patience=0.1)
    assert [x.read_bytes() for x in tmp_path.iterdir()] == [b"old"]


@pytest.mark.windows
def test_ctrl_break_saves_the_run(out):
    with pytest.raises(SystemExit), helpers.trainer(toys.Match, out=out, steps=10**6) as trainer:  # noqa: PT012
        for _ in trainer:
            signal.raise_signal(signal.SIGBREAK)
    assert (trainer.summary["reason"], pl.load(out).updates > 0) == ("SIGBREAK", True)


@pytest.mark.slow
def test_a_worker_that_is_asked_to_stop_closes_its_envs(tmp_path):
    class Noting(toys.Faulty):
        def close(self):
            (tmp_path / "closed").touch()

    with helpers.pool_of(Noting, env_kwargs={"how": "sleep"}) as pool:
        pool.receive()
        pool.send({"agent": np.zeros(1, pool.description.specs["agent"].action_dtype)})
        helpers.wait_until(lambda: pool.activity()[0]["doing"] == "step of env 0")
    assert (tmp_path / "closed").exists()


@pytest.mark.posix
@pytest.mark.slow
def test_many_workers_start_under_a_low_limit_on_open_files():
    program = """
import resource, helpers, toys
resource.setrlimit(resource.RLIMIT_NOFILE, (24, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
with helpers.pool_of(toys.Match, envs=4, workers=4) as pool:
    print(len(pool.receive()["agent"]))
"""
    assert helpers.run_python("-c", program).strip() == "4"


@pytest.mark.windows
@pytest.mark.slow
def test_workers_start_from_a_virtual_environment(tmp_path):
    """Its python.exe is a launcher, whose process id is not the interpreter's."""
    venv.create(tmp_path / "venv", system_site_packages=True)
    program = """
import sys, helpers, toys
def make():
    assert sys.prefix.endswith("venv"), sys.prefix
    return toys.Match()
with helpers.pool_of(make, retry_time=0.01) as pool:
    print(len(pool.receive()["agent"]), pool.events)
"""
    environment = helpers.ENVIRONMENT | {"PYTHONPATH": ";".join(sys.path)}
    python = [tmp_path / "venv" / "Scripts" / "python.exe"]
    done = helpers.run("-c", program, program=python, env=environment)
    assert done.stdout.strip() == "1 []", done.stderr


@pytest.mark.slow
def test_a_killed_sweeps_trial_saves_and_ends(out, tmp_path):
    settings = {"env": "toys:Match", "search": {"steps": [10**9]}, **helpers.SMALL["ppo"]}
    (file := tmp_path / "sweep.yaml").write_text(json.dumps(settings))
    trial = out / "trial-1" / "seed-0"
    with helpers.started("sweep", file, "--out", out, stderr=subprocess.DEVNULL) as process:
        helpers.wait_until(lambda: (trial / "status.json").exists() and pl.status(trial)["steps"])
        children = [x.pid for x in psutil.Process(process.pid).children(recursive=True)]
    helpers.wait_until(lambda: not any(map(helpers.is_running, children)), 30)
    assert helpers.summary(trial)["status"] == "interrupted"
    assert pl.load(trial).updates > 0

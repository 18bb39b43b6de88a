"""Running the command, reading a run folder, and waiting for things to happen."""

import contextlib
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

import paceline as pl
from paceline.envs.source import EnvSource
from paceline.workers.faults import Limits, Supervision
from paceline.workers.pool import Pool

IS_WINDOWS = sys.platform == "win32"
IS_WINE = IS_WINDOWS and hasattr(ctypes.CDLL("ntdll"), "wine_get_version")
TESTS = Path(__file__).parent
PACELINE = [sys.executable, "-m", "paceline"]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(TESTS)}
AS_USERS_COMPILE = {**ENVIRONMENT, "XLA_FLAGS": ""}

SMALL = {
    "ppo": {"hidden": [16], "rollout_steps": 64, "batch_size": 32, "epochs": 2},
    "dqn": {"hidden": [16], "warmup_steps": 64, "batch_size": 16, "replay_size": 5000},
    "sac": {"hidden": [16], "warmup_steps": 64, "batch_size": 16, "replay_size": 5000},
    "td3": {"hidden": [16], "warmup_steps": 64, "batch_size": 16, "replay_size": 5000},
}
"""Settings under which a run takes a moment. Sharing them shares the compiled code."""

SMALL_FLAGS = [word for key, value in SMALL["ppo"].items() for word in ("--set", f"{key}={value}")]


def posix(*values):
    """A slow case that Windows does not have."""
    return pytest.param(*values, marks=[pytest.mark.posix, pytest.mark.slow])


def slow(*values):
    """A case that `make test` leaves out."""
    return pytest.param(*values, marks=pytest.mark.slow)


def train(env, algo="ppo", **options):
    return pl.train(env, algo, **{"progress": False, "steps": 256, **SMALL[algo], **options})


def trainer(env, algo="ppo", **options):
    return pl.Trainer(env, algo, **{"progress": False, "steps": 256, **SMALL[algo], **options})


def buffer_after(env, algo="dqn", **options):
    """The replay buffer and the reports of a whole run."""
    with trainer(env, algo, **options) as running:
        buffer, reports = running._run.training.parts.learners["agent"].buffer, list(running)
    return buffer, reports


def run(*arguments, program=PACELINE, **options):
    options = {"env": ENVIRONMENT, "timeout": 120, **options}
    command = [*program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def run_python(*arguments, **options):
    done = run(*arguments, program=[sys.executable], **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def executable(path, script):
    """A program that runs a Python script. Returns `path`, as a person would name that build."""
    if IS_WINDOWS:
        (path := path.with_suffix(".cmd")).write_text(f'@"{sys.executable}" "{script}" %*')
    else:
        (file := path.with_suffix(".x86_64")).touch(0o755)
        file.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{script}" "$@"\n')
    return path


@contextlib.contextmanager
def started(*arguments, program=PACELINE, **options):
    """The command in the background. It is killed on the way out."""
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, **options}
    if IS_WINDOWS:  # A console of its own, so that `send_signal` reaches nothing else.
        options["creationflags"] = subprocess.CREATE_NEW_CONSOLE
    with subprocess.Popen([*program, *map(str, arguments)], env=ENVIRONMENT, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def send_signal(process, number):
    """To a process from `started`. Windows has only the two that a keyboard sends."""
    if IS_WINE and number != signal.SIGINT:
        pytest.skip("A gap of Wine's: Ctrl-Break reaches no handler")
    if IS_WINDOWS:
        run_python(TESTS / "console_event.py", process.pid, int(number != signal.SIGINT))
    else:
        process.send_signal(number)


@contextlib.contextmanager
def pool_of(env, envs=1, workers=1, env_kwargs=None, **limits):
    """An open pool, with the events that it has given so far as `.events`."""
    events = []
    supervision = Supervision(Limits(**limits), events.append, lambda text: None, threading.Event())
    pool = Pool(EnvSource.of(env, env_kwargs or {}), envs, workers, 0, supervision)
    pool.events = events
    try:
        pool.open()
        yield pool
    finally:
        pool.close()


@contextlib.contextmanager
def compilations():
    """A list that grows by one whenever JAX needs code that this process does not have."""
    import jax

    compiled = []

    def note(event, seconds, **_):
        if "backend_compile" in event:
            compiled.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


@contextlib.contextmanager
def no_compiling():
    import jax

    with compilations() as compiled:
        yield
        assert compiled == []
        jax.jit(lambda x: x + 1)(0)  # A new function, which shows that a compilation is noticed.
        assert compiled


def env_args(**values):
    return [word for key, value in values.items() for word in ("--env-arg", f"{key}={value}")]


def records(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def events(run_folder, kind):
    return [event for event in records(Path(run_folder, "events.jsonl")) if event["event"] == kind]


def summary(run_folder):
    return json.loads(Path(run_folder, "summary.json").read_text())


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def has_checkpoint(run_folder):
    return any(Path(run_folder).glob("checkpoints/step-*.safetensors"))


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def noted_pids(folder):
    return [int(path.stem) for path in Path(folder).glob("*.pid")]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]

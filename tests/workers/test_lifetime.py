"""However a run starts and ends, it leaves nothing behind."""

import contextlib
import gc
import operator
import os
import signal
import subprocess
import sys
import threading
import time

import helpers
import psutil
import pytest
import toys
from helpers import SMALL_FLAGS, wait_until

import paceline as pl

ENV_IN_A_CELL = """
import gymnasium as gym, numpy as np, paceline as pl

class Mine(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    def reset(self, seed=None, options=None):
        return np.zeros(1, np.float32), {}
    def step(self, action):
        return np.zeros(1, np.float32), PAY, True, False, {}

PAY = 3.0
gym.register("Mine-v0", entry_point=Mine)
gym.register("ByName-v0", entry_point="__main__:Mine")
ppo = pl.PPO(hidden=[8], rollout_steps=64)
"""
EVERY_WAY_TO_NAME_IT = """
print("body")
for env in (Mine, lambda: Mine(), Mine(), "Mine-v0", "ByName-v0", lambda: gym.make("Mine-v0")):
    print(pl.train(env, ppo, steps=64, progress=False).summary["return_mean"])
"""
EXPECTED = ["body"] + ["3.0"] * 6


@contextlib.contextmanager
def long_run(tmp_path, out, **env_args):
    """A run whose envs have children of their own, with all of its process ids."""
    arguments = [*helpers.env_args(folder=tmp_path, **env_args), "--envs", 2, "--workers", 2]
    with helpers.started(
        "train", "toys:Parent", *arguments, "--steps", "1e9", *SMALL_FLAGS, "--out", out
    ) as process:
        wait_until(lambda: len(helpers.noted_pids(tmp_path)) == 4)
        yield process, [child.pid for child in psutil.Process(process.pid).children(recursive=True)]


def steps_of(out):
    return pl.status(out)["steps"]


def resources():
    me = psutil.Process()
    handles = me.num_handles() if helpers.IS_WINDOWS else me.num_fds()
    return handles, threading.active_count(), len(me.children(recursive=True))


@pytest.mark.parametrize("form", ["script", "-c"])
@pytest.mark.slow
def test_a_script_needs_no_main_guard(tmp_path, form):
    (tmp_path / "script.py").write_text(ENV_IN_A_CELL + EVERY_WAY_TO_NAME_IT)
    arguments = ["-c", ENV_IN_A_CELL + EVERY_WAY_TO_NAME_IT] if form == "-c" else ["script.py"]
    assert helpers.run_python(*arguments, cwd=tmp_path).split() == EXPECTED
    assert list(tmp_path.iterdir()) == [tmp_path / "script.py"]


def test_what_cannot_be_pickled_is_named():
    connection = threading.Lock()

    def make():
        with connection:
            return toys.Match()

    with pytest.raises(pl.InputError, match=r"'connection' cannot be pickled.*workers=0"):
        helpers.train(make)
    assert helpers.train(make, workers=0).summary["status"] == "finished"


@pytest.mark.parametrize(
    ("number", "code", "target"),
    [
        (signal.SIGINT, 130, "trainer"),
        (STOP := getattr(signal, "SIGBREAK", signal.SIGTERM), 128 + STOP, "trainer"),
        helpers.posix(signal.SIGINT, 130, "everyone"),
        helpers.posix(signal.SIGTERM, 143, "everyone"),
    ],
)
def test_a_signal_saves_and_exits(tmp_path, out, number, code, target):
    with long_run(tmp_path, out) as (process, processes):
        wait_until(lambda: steps_of(out))
        for pid in processes if target == "everyone" else ():
            os.kill(pid, number)
        helpers.send_signal(process, number)
        assert process.wait(15) == code
    summary = helpers.summary(out)
    assert (summary["status"], summary["restarts"]) == ("interrupted", 0)
    assert pl.load(out, summary["steps"]).updates == summary["updates"] > 0
    assert not any(map(helpers.is_running, processes))


@pytest.mark.slow
@pytest.mark.parametrize("call", ["constructor", "step"])
@pytest.mark.platform
def test_ctrl_c_works_while_an_env_is_stuck(tmp_path, out, call):
    at = 1 if call == "constructor" else 100
    with long_run(tmp_path, out, call=call, how="hold_gil", at=at) as (process, processes):
        wait_until(lambda: call == "constructor" or steps_of(out) >= 190)
        helpers.send_signal(process, signal.SIGINT)
        assert process.wait(15) == 130
    assert helpers.has_checkpoint(out) == (call == "step")
    assert not any(map(helpers.is_running, processes))


@pytest.mark.parametrize("delay", [0.3, 0.8, 1.5, 2.5])
@pytest.mark.slow
def test_ctrl_c_during_start_up_exits_cleanly(out, delay):
    arguments = "train", "toys:Match", "--steps", "1e9", "--out", out
    with helpers.started(*arguments, stderr=subprocess.PIPE) as process:
        in_python_itself = 1 if helpers.IS_WINDOWS else 0.15  # CPU seconds.
        wait_until(lambda: psutil.Process(process.pid).cpu_times().user > in_python_itself)
        time.sleep(delay)
        helpers.send_signal(process, signal.SIGINT)
        assert (process.wait(30), process.stderr.read()) == (130, b"")


@pytest.mark.slow
def test_a_second_ctrl_c_does_not_wait_for_the_envs_to_close(tmp_path, out):
    with long_run(tmp_path, out, call="close", how="hold_gil") as (process, processes):
        wait_until(lambda: steps_of(out))
        helpers.send_signal(process, signal.SIGINT)
        wait_until(lambda: helpers.has_checkpoint(out))
        helpers.send_signal(process, signal.SIGINT)
        assert process.wait(15) == 130
    assert not (out / "summary.json").exists()  # Which follows the closing.
    wait_until(lambda: not any(map(helpers.is_running, processes)), 10)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["nothing", "hold_gil"])
@pytest.mark.platform
def test_nothing_outlives_a_killed_trainer(tmp_path, out, how):
    with long_run(tmp_path, out, how=how, at=100) as (process, processes):
        wait_until(lambda: steps_of(out))
        process.kill()
    assert len(processes) == 5  # Two workers, their two simulators, and the reaper.
    wait_until(lambda: not any(map(helpers.is_running, processes)), 10)


@pytest.mark.parametrize("how", ["segfault", "raise"])
@pytest.mark.parametrize("disowns", [False, True])
def test_a_failed_envs_own_processes_end_with_it(tmp_path, how, disowns):
    kwargs = {"folder": tmp_path, "how": how, "marker": tmp_path / "marker", "disowns": disowns}
    with helpers.trainer(toys.Parent, env_kwargs=kwargs, envs=1) as trainer:
        first = helpers.noted_pids(tmp_path)
        next(iter(trainer))
        assert len(first) == 2
        assert not any(map(helpers.is_running, first))
    assert not any(map(helpers.is_running, helpers.noted_pids(tmp_path)))


@pytest.mark.slow
def test_a_trainer_dropped_inside_a_cycle_gives_up_its_folder(out):
    cycle = [helpers.trainer(toys.Match, out=out)]
    cycle.append(cycle)
    next(iter(cycle[0]))
    del cycle
    assert helpers.train(toys.Match, out=out, resume=True).summary["status"] == "finished"


@pytest.mark.slow
def test_a_script_that_ends_in_mid_run_saves(out):
    program = (
        "import sys, helpers, toys; t = helpers.trainer(toys.Match, steps=10**6, "
        "out=sys.argv[1], report_every=64); next(iter(t))"
    )
    helpers.run_python("-c", program, out)
    assert helpers.summary(out)["status"] == "interrupted"


@pytest.mark.slow
def test_runs_in_a_loop_leak_nothing_even_if_never_closed(tmp_path):
    def several(start):
        helpers.train(toys.Match, workers=2, eval_every=128, out=tmp_path / f"{start}")
        helpers.train(toys.Match, workers=0)
        helpers.trainer(toys.Match)
        for _ in helpers.trainer(toys.Match, steps=10**6, report_every=64):
            break
        with pytest.raises(pl.InputError):
            helpers.train(toys.Everything, "dqn")

    several(0)
    gc.collect()
    before = resources()
    for start in (1, 2):
        several(start)
    gc.collect()
    wait_until(lambda: all(now <= then for now, then in zip(resources(), before, strict=True)), 5)
    assert resources()[2] == 0
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


@pytest.mark.posix  # Its kernel listens on a Unix socket.
@pytest.mark.slow
def test_in_a_real_notebook_kernel(tmp_path):
    from jupyter_client.manager import KernelManager

    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=tmp_path)
    client = manager.client()

    displayed = []

    def cell(code):
        text = []

        def keep(message):
            if html := message["content"].get("data", {}).get("text/html"):
                displayed.append((message["msg_type"], html))
            text.append(message["content"].get("text", "") + message["content"].get("ename", ""))

        client.execute_interactive(code, timeout=120, output_hook=keep)
        return "".join(text)

    counts = (
        "import psutil, threading; p = psutil.Process(); print(p.num_fds(), "
        "threading.active_count(), len(p.children()))"
    )
    abandon = (
        "for _ in range(3):\n  for report in pl.Trainer(Mine, ppo, steps=10**6, report_every=64, "
        "progress=False): break"
    )
    try:
        client.start_channels()
        client.wait_for_ready(60)
        cell(ENV_IN_A_CELL)
        assert cell(EVERY_WAY_TO_NAME_IT).split() == EXPECTED
        before = list(map(int, cell(counts).split()))
        assert not cell(abandon)
        wait_until(lambda: all(map(operator.le, map(int, cell(counts).split()), before)), 5)

        interrupter = threading.Thread(
            target=lambda: (
                wait_until(lambda: (tmp_path / "run" / "metrics.jsonl").exists())
                and manager.interrupt_kernel()
            )
        )
        interrupter.start()
        assert "KeyboardInterrupt" in cell("pl.train(Mine, ppo, steps=10**9, out='run')")
        interrupter.join()
        assert helpers.summary(tmp_path / "run")["status"] == "interrupted"
        assert cell(counts).split()[2] == "0"
        displayed.clear()
        assert "Finished: 128 steps" in cell("pl.train(Mine, ppo, steps=128, report_every=64)")
        *live, (kind, result) = displayed
        assert [kind for kind, _ in live].count("display_data") == 1  # The rest replace it.
        assert "128/128" in live[-1][1]
        assert "<polyline" in live[-1][1]
        assert (kind, "<polyline" in result) == ("execute_result", True)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)

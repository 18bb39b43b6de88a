"""The command, as a user meets it."""

import contextlib
import json
import os
import re
import subprocess

import helpers
import pytest
from helpers import SMALL_FLAGS, run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import paceline as pl


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run folder, with what the command printed."""
    out = tmp_path_factory.mktemp("cli") / "run"
    env = f"{helpers.TESTS / 'toys.py'}:Match"
    flags = ["--steps", "2e3", "--seed", 3, "--env-arg", "pay=2", "--eval-every", 500]
    done = run("train", env, *flags, *SMALL_FLAGS, "--out", out)
    assert (done.returncode, done.stderr) == (0, "")
    return out, done.stdout


@pytest.mark.slow
def test_the_summary(finished):
    summary = helpers.summary(finished[0])
    assert (summary["status"], summary["steps"], summary["episodes"]) == ("finished", 2000, 200)
    assert (summary["updates"], summary["restarts"]) == (125, 0)
    assert 0 < summary["return_mean"] <= 20
    assert 0 < summary["longest_env_wait_s"] < summary["seconds"]
    assert summary["weights_sha256"] == pl.load(finished[0]).weights_sha256()


def test_without_a_terminal_progress_is_plain_lines(finished):
    assert not re.search("[\r\x1b]", finished[1])
    assert finished[1].splitlines()[-1].startswith("Finished: 2,000 steps")
    assert finished[1] == (finished[0] / "output.log").read_text()


def test_metrics_reach_the_file_and_tensorboard(finished):
    reports = [r for r in helpers.records(finished[0] / "metrics.jsonl") if "updates" in r]
    assert reports[-1]["info/nested/half"] == 0.5
    assert {"info/time", "loss", "policy_lag", "updates_per_step"} < reports[-1].keys()
    assert {f"time/{x}_s" for x in ("env", "acting", "learning", "waiting")} < reports[-1].keys()
    assert "info/words" not in reports[-1]

    board = EventAccumulator(str(finished[0])).Reload()
    logged = [(point.step, point.value) for point in board.Scalars("return_mean")]
    assert logged == [(r["steps"], pytest.approx(r["return_mean"])) for r in reports]


def test_the_best_evaluation_is_kept(finished):
    records = helpers.records(finished[0] / "metrics.jsonl")
    scores = [(r["eval/return_mean"], r["steps"]) for r in records if "eval/return_mean" in r]
    assert [steps for _, steps in scores] == [512, 1024, 1536, 2000]
    assert pl.load(finished[0], "best").steps == max(scores)[1]


@pytest.mark.slow
def test_evaluate_prints_json_that_repeats(finished):
    arguments = "evaluate", finished[0], "--episodes", 4, "--json", "--checkpoint", "best"
    result = json.loads(run(*arguments, "--sample", "--seed", 5).stdout)
    assert result["return_mean"] == pytest.approx(sum(result["returns"]) / 4)
    assert all(total % 2 == 0 for total in result["returns"])  # The run's own --env-arg applies.
    again = pl.evaluate(finished[0], episodes=4, checkpoint="best", sample=True, seed=5)
    assert again.returns == result["returns"]


@pytest.mark.slow
def test_config_yaml_reruns_the_run(finished, tmp_path):
    assert run("train", "--config", finished[0] / "config.yaml", cwd=tmp_path).returncode == 0
    rerun = helpers.summary(tmp_path / "runs" / "Match-ppo")
    assert rerun["weights_sha256"] == helpers.summary(finished[0])["weights_sha256"]


def test_nothing_on_disk_is_a_pickle(finished):
    for path in finished[0].rglob("*"):
        assert path.is_dir() or re.search(r"\.(jsonl?|yaml|log|safetensors)$|tfevents", path.name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train CartPol-v1", "no Gymnasium env 'CartPol-v1'. Did you mean 'CartPole-v1'"),
        ("train toys:Mtach", "Did you mean 'Match'"),
        ("train nowhere:Env", "no module 'nowhere'"),
        ("train missing.py:Env", "There is no file"),
        ("train CartPole-v1 --env-arg colour=red", "takes no argument 'colour'"),
        ("train Pendulum-v1 --algo dqn", "Use sac or ppo"),
        ("train CartPole-v1 --set gama=0.9", "Did you mean 'gamma'"),
        ("train CartPole-v1 --steps 10.5", "whole number"),
        ("train CartPole-v1 --set lr", "KEY=VALUE"),
        ("train CartPole-v1 --resume", "needs --out"),
        ("evaluate nowhere", "does not exist"),
        ("status .", "has no config.yaml"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing_behind(tmp_path, arguments, message):
    done = run(*arguments.split(), cwd=tmp_path)
    assert done.returncode == 2
    assert done.stdout in ("", "Starting the envs...\n")  # Which is said if it takes a while.
    (line,) = done.stderr.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


@pytest.mark.posix
@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_a_preset_is_announced(out):
    reader, terminal = os.openpty()
    arguments = "train", "CartPole-v1", "--steps", 20_000, "--out", out
    with helpers.started(*arguments, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        printed = b""
        with contextlib.suppress(OSError):  # How Linux says that the other end has closed.
            while text := os.read(reader, 4096):
                printed += text
        os.close(reader)
        assert process.wait(10) == 0
    assert re.search(rb"\r\[#+\.+\] [\d,]+/20,000  return [\d.]+  [\d,]+ steps/s  .* left", printed)
    assert b"preset for CartPole-v1" in printed


@pytest.mark.slow
@pytest.mark.parametrize("pipe", ["full", "closed"])
def test_training_ends_although_nobody_reads_its_output(out, pipe):
    arguments = "train", "toys:Chatty", "--steps", 512, *SMALL_FLAGS, "--out", out
    with helpers.started(*arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        if pipe == "closed":
            process.stdout.close()
        assert process.wait(60) == 0
    assert "Finished: 512 steps" in (out / "output.log").read_text()


@pytest.mark.slow
def test_importing_paceline_and_running_an_env_need_no_jax():
    program = """
import sys, toys, helpers
def make():
    assert not {"jax", "pydantic"} & set(sys.modules)
    return toys.Match()
with helpers.pool_of(make, retry_time=0.01) as pool:
    pool.wait()
print("jax" in sys.modules, pool.events)
"""
    assert helpers.run_python("-c", program).strip() == "False []"


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "is_used"), [(0o700, True), helpers.posix(0o777, False)])
def test_compiled_code_is_kept_only_where_nobody_else_can_write(tmp_path, mode, is_used):
    (cache := tmp_path / "paceline").mkdir()
    cache.chmod(mode)
    own = {k: x for k, x in helpers.ENVIRONMENT.items() if not k.startswith("JAX_")}
    own["XDG_CACHE_HOME"] = str(tmp_path)
    for name in ["a", "b"][: 1 + is_used]:
        command = ["train", "toys:Match", *helpers.SMALL_FLAGS, "--steps=64", "--out", name]
        assert helpers.run(*command, env=own, cwd=tmp_path).returncode == 0
        for entry in (entries := list(cache.glob("*/*-cache"))):
            entry.write_bytes(entry.read_bytes()[:50])  # As if another run were still writing it.
    assert bool(entries) == is_used
    assert len({helpers.summary(x)["weights_sha256"] for x in tmp_path.glob("[ab]")}) == 1

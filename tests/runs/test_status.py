"""`status`, and the watch that is kept on the trainer's own threads."""

import json
import re
import threading

import helpers
import pytest
import toys
from helpers import events, run, wait_until

import paceline as pl
from paceline.algos.ppo import PPOAgent


@pytest.mark.slow
def test_status_shows_a_stuck_env_live_and_then_that_the_run_died(out):
    arguments = [*helpers.env_args(how="hold_gil", at=200), "--envs", 1, *helpers.SMALL_FLAGS]

    def is_stuck():
        workers = pl.status(out)["processes"][-1:] if (out / "status.json").exists() else []
        return any(w["doing"] == "step of env 0" and w["seconds"] > 2 for w in workers)

    with helpers.started("train", "toys:Faulty", *arguments, "--out", out):
        wait_until(is_stuck)
        alive = run("status", out, "--stacks").stdout
    assert "The run is alive" in alive
    assert re.search(r"19\d of 100,000 steps, return 10", alive)
    assert f'toys.py", line {toys.line_of("hold_gil")}' in alive
    assert "line" not in run("status", out).stdout

    dead = run("status", out).stdout
    assert "The run died" in dead
    assert "step of env 0" in dead
    assert json.loads(run("status", out, "--json").stdout)["alive"] is False


def test_status_of_an_ended_run_lists_its_faults(tmp_path, out):
    kwargs = {"how": "raise", "at": 30, "marker": str(tmp_path / "marker")}
    helpers.train(toys.Faulty, env_kwargs=kwargs, out=out)
    state = pl.status(out)
    assert (state["status"], state["steps"], state["restarts"]) == (
        "finished",
        helpers.summary(out)["steps"],
        1,
    )
    assert "gearbox" in state["faults"][0]["message"]


@pytest.fixture
def jam():
    """Wait on this to be stuck until the test is over."""
    released = threading.Event()
    yield released
    released.set()


@pytest.mark.slow
def test_a_stalled_learner_is_reported_with_its_stack_and_the_run_saved(out, jam, monkeypatch):
    update = PPOAgent.update

    def jamming_update(self, buffer, updates=None):
        if self.steps >= 256:
            jam.wait(60)
        return update(self, buffer, updates)

    helpers.train(toys.Match)  # Compile first, which must not count as a stall.
    monkeypatch.setattr(PPOAgent, "update", jamming_update)
    with pytest.raises(pl.RunError, match=r"(?s)learner thread stalled.*jam.wait\(60\)"):
        helpers.train(toys.Match, steps=1000, out=out, warn_after=1, stall_timeout=2)
    assert "jam.wait(60)" in events(out, "slow")[-1]["stack"]
    assert (helpers.summary(out)["status"], pl.load(out).steps) == ("failed", 256)


@pytest.mark.slow
def test_a_slow_loop_body_is_pointed_out_and_waited_for(out):
    options = {"steps": 640, "report_every": 64, "warn_after": 1, "stall_timeout": 30}
    with helpers.trainer(toys.Match, out=out, **options) as trainer:
        for report in trainer:
            if report.steps == 64:
                (paused,) = wait_until(
                    lambda: [e for e in events(out, "slow") if "paused" in e["message"]]
                )
    assert paused["steps"] == 128  # One more report's worth, and no further.
    assert "wait_until" in paused["stack"]
    assert trainer.summary["status"] == "finished"

"""An env that hangs, crashes or lies is named and replaced, and training goes on."""

import re
import time

import helpers
import numpy as np
import psutil
import pytest
import toys
from helpers import events, train

import paceline as pl
from paceline.core.rows import Status
from paceline.workers import system

HASTY = {"step_timeout": 1, "warn_after": 0.5}


def faulty(tmp_path, call, how, at=1, **more):
    return {"call": call, "how": how, "at": at, "marker": str(tmp_path / "marker"), **more}


def play(pool, rounds):
    """Every row of that many rounds."""
    seen = [pool.receive()["agent"]]
    for _ in range(rounds):
        pool.send({"agent": np.zeros(pool.envs, pool.description.specs["agent"].action_dtype)})
        seen.append(pool.receive()["agent"])
    return np.concatenate(seen)


@pytest.mark.parametrize("call", [helpers.slow("constructor"), "reset", "step"])
@pytest.mark.parametrize(
    ("how", "kind", "words"),
    [
        ("sleep", "hang", "no answer after"),
        ("spin", "hang", "no answer after"),
        ("hold_gil", "hang", "no answer after"),
        ("raise", "exception", "the gearbox jammed"),
        ("sys_exit", "exception", "SystemExit"),
        ("exit", "crash", "exited with code 7"),
        ("segfault", "crash", "SIGSEGV|access violation"),
    ],
)
def test_a_fault_is_named_and_the_env_replaced(tmp_path, call, how, kind, words):
    kwargs = faulty(tmp_path, call, how, at={"constructor": 1, "reset": 2, "step": 4}[call])
    limits = {"step_timeout": 1, "startup_timeout": 4 if call == "constructor" else 60}
    with helpers.pool_of(toys.Faulty, env_kwargs=kwargs, **limits) as pool:
        rows = play(pool, 25)

    (fault,) = pool.events
    assert re.search(words, fault.message)
    assert {key: fault.facts[key] for key in ("fault", "env", "call", "file", "line")} == {
        "fault": kind,
        "env": 0,
        "call": call,
        "file": toys.__file__,
        "line": toys.line_of(how),
    }
    assert f"line {toys.line_of(how)}, in misbehave" in fault.stack
    assert Status.TERMINATED not in rows["status"]
    assert (Status.LOST in rows["status"]) or call == "constructor"
    assert Status.TRUNCATED in rows["status"][-12:]  # The replacement plays whole episodes.


@pytest.mark.slow
@pytest.mark.platform
def test_training_survives_a_hang_and_records_it(tmp_path, out, capfd):
    kwargs = faulty(tmp_path, "step", "sleep", at=20)
    result = train(toys.Faulty, env_kwargs=kwargs, envs=4, workers=2, out=out, **HASTY)
    assert (result.summary["status"], result.summary["restarts"]) == ("finished", 1)
    assert result.summary["return_mean"] == 10  # The cut episodes are not counted.
    (fault,) = events(out, "fault")
    # On a busy machine, starting a worker is slow enough to be reported too.
    steps = [x for x in events(out, "slow") if x.get("call") == "step"]
    (slow,) = [x for x in steps if x["env"] == fault["env"]]
    assert "time.sleep(self.seconds)" in slow["stack"]
    assert re.search(r"running for \d\.\d s", slow["message"])  # Not rounded up to the limit.
    assert (fault["call"], fault["line"]) == ("step", toys.line_of("sleep"))
    assert f"Env {fault['env']}, in step at {toys.__file__}" in capfd.readouterr().err


def test_an_exception_costs_the_other_envs_of_its_worker_nothing(tmp_path):
    with helpers.pool_of(toys.Faulty, 3, env_kwargs=faulty(tmp_path, "step", "raise", 4)) as pool:
        rows = play(pool, 10)
    assert rows["env"][rows["status"] == Status.LOST].tolist() == [0]
    assert rows["env"][rows["status"] == Status.TRUNCATED].tolist() == [1, 2]


@pytest.mark.slow
def test_the_time_before_closing_does_not_count_against_an_envs_close():
    kwargs = {"call": "close", "how": "sleep", "at": 1, "seconds": 0.1}
    with helpers.pool_of(toys.Faulty, env_kwargs=kwargs, warn_after=0.99) as pool:
        time.sleep(1)
        (worker,) = pool.workers
        worker.begin_closing()
        helpers.wait_until(lambda: worker.is_closing(0) is False or worker.is_in_close)
    assert [event for event in pool.events if "in close" in event.message] == []


def test_a_worker_that_is_killed_while_idle_is_replaced():
    with helpers.pool_of(toys.Faulty, 2, 2) as pool:
        psutil.Process(pool.activity()[1]["pid"]).kill()
        rows = play(pool, 12)
    assert ("exited with code 15" if helpers.IS_WINDOWS else "SIGKILL") in pool.events[0].message
    assert sorted(rows["env"][rows["status"] == Status.TRUNCATED]) == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["sleep", "hold_gil"])
def test_a_close_that_hangs_is_named_and_the_run_still_finishes(tmp_path, out, how):
    kwargs = {"folder": str(tmp_path), "call": "close", "how": how}
    assert (
        train(toys.Parent, env_kwargs=kwargs, envs=1, out=out, **HASTY).summary["status"]
        == "finished"
    )
    (fault,) = events(out, "fault")
    assert (fault["call"], fault["line"]) == ("close", toys.line_of(how))
    assert not any(map(helpers.is_running, helpers.noted_pids(tmp_path)))


@pytest.mark.slow
@pytest.mark.parametrize(("call", "at"), [("constructor", 1), ("step", 3)])
def test_an_env_that_always_fails_stops_the_run_with_its_traceback_last(out, call, at):
    arguments = helpers.env_args(call=call, how="raise", at=at)
    done = helpers.run("train", "toys:Faulty", *arguments, "--set", "retry_time=1", "--out", out)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1] == "toys.UnpicklableError: the gearbox jammed"
    assert helpers.summary(out)["status"] == "failed"
    assert helpers.has_checkpoint(out) == (call == "step")


@pytest.mark.slow
def test_an_env_that_fails_now_and_then_is_never_given_up_on():
    kwargs = {"how": "raise", "at": 5, "length": 2}
    summary = train(toys.Faulty, env_kwargs=kwargs, envs=1, retry_time=0.001).summary
    assert (summary["status"], summary["restarts"] > 50) == ("finished", True)


@pytest.mark.slow
def test_retries_back_off_until_the_simulator_is_there(tmp_path):
    kwargs = {"folder": str(tmp_path), "refusals": 5}
    assert train(toys.Licensed, env_kwargs=kwargs, envs=1).summary["status"] == "finished"
    times = [float((tmp_path / f"refusal-{n}").read_text()) for n in range(5)]
    assert (np.diff(times) >= [0, 0.1, 0.2, 0.4]).all()


@pytest.mark.slow
def test_the_cap_on_instances_holds_through_evaluation_and_restarts(tmp_path, out):
    kwargs = faulty(tmp_path, "step", "hold_gil", 30, folder=str(tmp_path), licences=3)
    options = {"max_instances": 3, "eval_every": 64, "eval_episodes": 1, "workers": 2, **HASTY}
    train(toys.Licensed, env_kwargs=kwargs, out=out, **options)
    assert events(out, "fault")
    assert (tmp_path / "licence-2").exists()
    assert not (tmp_path / "over-the-limit").exists()
    with pytest.raises(pl.InputError, match="needs 4 live envs"):
        train(toys.Licensed, envs=3, **options)


@pytest.mark.slow
@pytest.mark.parametrize("call", ["constructor", "reset"])
def test_a_slow_start_is_not_held_to_the_step_limit(call):
    kwargs = {"call": call, "how": "sleep", "seconds": 1.5}
    with helpers.pool_of(toys.Faulty, env_kwargs=kwargs, step_timeout=0.5) as pool:
        pool.wait()
    assert not [event for event in pool.events if event.facts["call"] != "idle"]


@pytest.mark.slow
def test_the_limit_is_for_each_call_not_for_a_workers_whole_round():
    with helpers.pool_of(toys.Timed, 6, env_kwargs={"sleep": 0.3}, step_timeout=1.2) as pool:
        play(pool, 1)
    assert not pool.events


@pytest.mark.slow
def test_a_sleeping_laptop_kills_nothing(out):
    arguments = [*helpers.env_args(sleep=0.02), "--steps", 100, "--envs", 1, "--step-timeout", 2]
    with helpers.started("train", "toys:Timed", *arguments, "--out", out) as process:
        helpers.wait_until(lambda: (out / "metrics.jsonl").exists())
        everyone = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
        for member in everyone:
            member.suspend()
        time.sleep(3)
        for member in everyone:
            member.resume()
        assert process.wait(60) == 0
    assert not events(out, "fault")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "how", "words"),
    [
        ("step", "nan", "obs[1] is nan after 7 steps"),
        ("step", "inf_reward", "reward is inf"),
        ("reset", "nan", "obs[1] is nan"),
    ],
)
@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_nan_cuts_the_episode_and_reaches_nothing(tmp_path, out, algo, call, how, words):
    result = train(toys.Faulty, algo, env_kwargs=faulty(tmp_path, call, how, 7), envs=2, out=out)
    (fault,) = events(out, "fault")
    assert fault["message"].startswith("Env 0")
    assert words in fault["message"]
    assert (result.summary["status"], result.summary["return_mean"]) == ("finished", 10)
    assert all(np.isfinite(array).all() for array in result.agent.arrays().values())


@pytest.mark.slow
def test_a_wrong_shape_is_bad_input_at_first_but_a_fault_later(tmp_path, out):
    with pytest.raises(pl.InputError, match=r"in step: obs has shape \(1,\)"):
        train(toys.Faulty, env_kwargs={"how": "shape"}, out=out)
    assert not out.exists()
    train(toys.Faulty, env_kwargs=faulty(tmp_path, "step", "shape", 25), out=out)
    assert events(out, "fault")[0]["fault"] == "invalid"


def test_without_workers_a_stuck_env_is_named_and_the_run_saved(out):
    kwargs = {"how": "sleep", "at": 100, "seconds": 6}
    with pytest.raises(pl.RunError, match=rf"toys.py:{toys.line_of('sleep')}.*workers=0"):
        train(toys.Faulty, env_kwargs=kwargs, envs=1, workers=0, out=out, **HASTY)
    assert pl.load(out).steps == 64


@pytest.mark.slow
def test_an_evaluation_episode_that_never_ends_is_capped(out):
    result = train(
        toys.Faulty,
        env_kwargs={"length": 0},
        out=out,
        eval_every=256,
        eval_episodes=2,
        eval_max_steps=30,
    )
    assert events(out, "capped")[0]["capped"] == 2
    evaluation = pl.evaluate(result, episodes=1)
    assert (evaluation.returns, evaluation.capped) == ([30], 1)


@pytest.mark.slow
def test_floods_of_output_and_info_stall_nothing_and_stay_bounded(out, capfd):
    assert train(toys.Chatty, out=out, steps=1024, report_every=512).summary["status"] == "finished"
    assert "chatter" in capfd.readouterr().out
    assert "chatter" in (out / "output.log").read_text()
    assert len(events(out, "info_keys")) == 1
    assert max(map(len, helpers.records(out / "metrics.jsonl"))) < 300


def test_a_loss_that_turns_nan_stops_the_run_and_keeps_finite_weights(out):
    with helpers.trainer(toys.Match, "dqn", steps=5000, out=out, report_every=128) as trainer:
        next(iter(trainer))
        trainer.set(lr=1e30)
        with pytest.raises(pl.RunError, match="loss became NaN"):
            list(trainer)
    assert helpers.summary(out)["status"] == "failed"
    assert all(np.isfinite(array).all() for array in pl.load(out).arrays().values())


def test_a_replay_that_cannot_fit_is_refused_with_both_sizes(out):
    with pytest.raises(pl.InputError, match=r"needs [\d,.]+ TB of memory.* has [\d,.]+ [MGT]B"):
        train(toys.Match, "dqn", replay_size=10**12, out=out)
    assert not out.exists()


@pytest.mark.slow
def test_more_workers_than_cores_get_one_warning(out, monkeypatch):
    monkeypatch.setattr(system, "usable_cores", lambda: 1)
    train(toys.Match, workers=3, out=out)
    assert len(events(out, "workers")) == 1


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.cfs_quota_us": "50000", "cpu.cfs_period_us": "100000"}, 1),
        ({"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_containers_quota_limits_the_usable_cores(tmp_path, monkeypatch, files, cores):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(system, "_control_groups", lambda controller: [tmp_path])
    monkeypatch.setattr(system.os, "sched_getaffinity", lambda pid: range(64), raising=False)
    assert system.usable_cores() == cores

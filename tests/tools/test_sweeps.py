"""Sweeps, and the stop conditions that they share with single runs."""

import contextlib
import csv
import dataclasses
import enum
import json
import os
import signal
import subprocess
import threading
import time

import helpers
import pytest
import toys

import paceline as pl
from paceline.runs.folder import RunFolder
from paceline.tools.sweeps import space, table
from paceline.tools.sweeps.folder import SweepFolder
from paceline.tools.sweeps.scheduling import train_until

QUICK = {"steps": 128, "progress": False, **helpers.SMALL["ppo"]}


def test_grids_multiply_and_draws_keep_to_their_ranges_whatever_else_is_searched():
    search = {
        "a": [1, 2],
        "env_kwargs": {"b": {"grid": ["x", "y"]}},
        "c": {"loguniform": ["1e-4", 1]},
    }
    found = space.trials(space.read_search(search | {"d": {"randint": [1, 3]}}), 50, 0)
    assert [(x["a"], x["env_kwargs.b"]) for x in found[:4]] == [
        (1, "x"),
        (1, "y"),
        (2, "x"),
        (2, "y"),
    ]
    assert {x["d"] for x in found} == {1, 2}
    assert 80 < sum(1e-4 <= x["c"] < 1e-2 for x in found) < 120
    assert [x["c"] for x in space.trials(space.read_search(search), 2, 0)] == [
        x["c"] for x in found[:8]
    ]


def test_the_table_ranks_whole_trials_first_and_keeps_text_as_text(tmp_path):
    def trial(name, *scores):
        runs = [
            table.Run(tmp_path / name / str(x), 0, "finished" if x else "failed", x) for x in scores
        ]
        return table.Trial(name, {"note": f"={name}()", "shift": -1}, runs)

    trials = [trial("lucky", 99, None), trial("poor", 1, 1), trial("good", 2, 4, 6)]
    results = table.Results.ranked(tmp_path, "return_mean", "max", trials)
    assert ([x.name for x in results.trials], results.best) == (
        ["good", "poor", "lucky"],
        tmp_path / "good/6",
    )
    assert results.trials[0].interval == pytest.approx((4 - 4.303 * 2 / 3**0.5, 8.968), abs=1e-3)
    assert results.to_csv().splitlines()[1].startswith("1,good,'=good(),-1,4.0,-0.968")
    assert table.Results.ranked(tmp_path, "steps", "min", trials).trials[0].name == "poor"


def test_a_run_that_was_cut_off_does_not_win_on_fewest_steps(tmp_path):
    def run(steps, met=""):
        return table.Run(tmp_path / str(steps), 0, "finished", steps, "", met)

    trials = [table.Trial("out of time", {}, [run(1), run(2)])]
    trials += [table.Trial("half", {}, [run(3), run(900, "return_mean >= 9.0")])]
    results = table.Results.ranked(tmp_path, "steps", "min", trials)
    assert (results.trials[0].name, results.best) == ("half", tmp_path / "900")
    assert "Met a condition" in str(table.Results.ranked(tmp_path, "steps", "min", trials[:1]))


@dataclasses.dataclass
class Reward:
    scale: int


def begun(out, fixed, trials=({},)):
    out.mkdir(exist_ok=True)
    (folder := SweepFolder(out)).require_resumable(True, fixed)
    return folder.begin(fixed, trials, [0], "return_mean", "max")


def test_trials_that_search_over_objects_keep_their_own_runs(out):
    def names(*values):
        return begun(out, {"env_kwargs": {"walls": {(0, 1): 2}}}, [{"x": x} for x in values])

    assert names(Reward(1), Reward(2), lambda: 1, lambda: 2) == [f"trial-{n}" for n in (1, 2, 3, 4)]
    assert names(Reward(2), lambda: 1, lambda: 2) == ["trial-2", "trial-3", "trial-4"]
    with pytest.raises(pl.InputError, match="there were 2, and now there are 1"):
        names(lambda: 2)
    mode, loop = enum.Enum("Mode", "A B C"), Reward(0)
    loop.scale = loop
    assert names(mode.A, mode.B) + names(mode.B, mode.C, loop) == [
        f"trial-{n}" for n in (5, 6, 6, 7, 8)
    ]


@pytest.mark.parametrize(
    ("before", "after", "refusal"),
    [
        ({"steps": 500}, {"steps": "1k"}, None),
        ({}, {"steps": 600}, None),
        ({"stop": {"loss": "< 2", "episodes": 3}}, {"stop": {"loss": "< 1"}}, None),
        ({"steps": 500}, {"steps": 400}, "steps of 500 or more"),
        ({"steps": 500}, {}, "steps of 500 or more"),
        ({}, {"steps": 400}, "steps of 500 or more"),
        ({"max_time": 4}, {"steps": 400}, "steps of 500 or more"),
        ({}, {"stop": {"return_mean": 9}}, "sooner, at return_mean >= 9"),
        ({"stop": {"return_mean": 10}}, {"stop": {"return_mean": 9}}, "sooner"),
        ({"stop": {"loss": "< 2"}}, {"stop": {"loss": "> 1"}}, "sooner"),
    ],
)
def test_a_resumed_sweep_may_go_further_but_never_less_far(before, after, refusal, out):
    begun(out, before)
    (run := RunFolder(out / "trial-1" / "seed-0")).root.mkdir(parents=True)
    run.write_config({"steps": None if "max_time" in before else 500})
    run.summary.write_text(json.dumps({"version": 1, "steps": 500 if "max_time" in before else 9}))
    with pytest.raises(pl.InputError, match=refusal) if refusal else contextlib.nullcontext():
        assert begun(out, after) == ["trial-1"]


@pytest.mark.slow
def test_a_stop_condition_that_is_left_out_on_resume_is_lifted(out):
    options = QUICK | {"report_every": 64, "metric": "steps", "out": out, "resume": True}
    assert pl.sweep(toys.Match, stop={"steps": 64}, **options).trials[0].mean == 64
    assert pl.sweep(toys.Match, **options).trials[0].mean == 128


@pytest.mark.slow
def test_a_stop_condition_ends_a_run_at_the_same_place_every_time(out):
    options = {"steps": 10_000, "report_every": 128, "stop": {"episodes": 30, "loss": "< -9"}}
    first, second = (
        helpers.train(toys.Match, out=out, **options),
        helpers.train(toys.Match, steps=384, lr=0),
    )
    assert (first.summary["status"], first.summary["reason"]) == ("finished", "episodes >= 30.0")
    assert (first.summary["steps"], first.summary["updates"]) == (384, second.summary["updates"])
    assert (
        pl.load(out).weights_sha256() == helpers.train(toys.Match, **options).agent.weights_sha256()
    )
    assert pl.train(toys.Match, out=out, resume=True).summary == first.summary
    assert pl.train(toys.Match, out=out, resume=True, stop={"steps": 512}).summary["steps"] == 512


def test_a_snapshot_is_the_agent_as_of_the_report():
    with helpers.trainer(toys.Match, lr=0.01, report_every=64) as trainer:
        kept = [(report.updates, trainer.snapshot()["agent"]) for report in trainer]
    assert (
        [updates for updates, _ in kept] == [agent.updates for _, agent in kept] == [4, 8, 12, 16]
    )


class Moody(toys.Match):
    def __init__(self, mood):
        super().__init__()
        self.mood = mood

    def step(self, action):
        if self.mood == "crash":
            os._exit(3)
        while self.mood == "stuck":
            time.sleep(1)
        return super().step(action)


@pytest.mark.slow
def test_a_run_that_crashes_hangs_or_cannot_work_costs_only_itself(out):
    search = {"env_kwargs": {"mood": ["crash", "fine"]}, "epochs": [2, 0]}
    options = {key: value for key, value in QUICK.items() if key != "epochs"}
    results = pl.sweep(Moody, search=search, workers=0, out=out, **options)
    assert results.best == out / "trial-3" / "seed-0"
    assert pl.load(results.best).steps == 128
    rows = {
        row["trial"]: row for row in csv.DictReader((out / "results.csv").read_text().splitlines())
    }
    assert "exited with code 3" in rows["trial-1"]["error"]
    assert "epochs should be" in rows["trial-2"]["error"]
    with pytest.raises(pl.RunError, match=r"No run has a score.*time limit of 3 s"):
        pl.sweep(Moody, env_kwargs={"mood": "stuck"}, run_timeout=3, out=out, force=True, **QUICK)


@pytest.mark.slow
def test_an_interrupted_sweep_resumes_and_can_be_widened(out, tmp_path):
    file = tmp_path / "sweep.yaml"
    settings = {"env": "toys:Match", "parallel": 1, **helpers.SMALL["ppo"]}
    file.write_text(json.dumps(settings | {"search": {"steps": [128, 10**9]}, "max_time": 100}))
    with helpers.started("sweep", file, "--out", out, stderr=subprocess.PIPE) as process:
        helpers.wait_until(lambda: (out / "trial-2/seed-0/metrics.jsonl").exists())
        helpers.send_signal(process, signal.SIGINT)
        assert "Continue it with --resume" in str(process.communicate(timeout=60)[1])
        assert process.returncode == 130
    assert helpers.summary(out / "trial-2/seed-0")["status"] == "interrupted"
    done = helpers.summary(out / "trial-1/seed-0")

    options = {"config": file, "out": out, "resume": True, "progress": False}
    with pytest.raises(pl.InputError, match="cannot change epochs"):
        pl.sweep(epochs=3, **options)
    results = pl.sweep(search={"steps": [192, 128]}, metric="steps", **options)
    assert [(x.name, x.mean) for x in results.trials] == [("trial-3", 192), ("trial-1", 128)]
    assert helpers.summary(out / "trial-1/seed-0") == done


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stop: {reward: 100}", r"yaml:2: stop names the metric 'reward'.*'return_mean'"),
        ("stop: {eval/return_mean: 100}", "this run does not evaluate"),
        ("metric: eval/return_mean", "Set eval_every"),
        ("search:\n  learning_rate: [1, 2]", r"yaml:3: .*Did you mean 'lr'"),
        ("search:\n  lr: {loguniform: [0, 1]}", r"yaml:3: search: lr needs 0 < low < high"),
        ("search: {lr: 0.1}", "should be a list of values"),
        ("lr: {uniform: [0, 1]}", "put it under search"),
        ("lr: 1\nsearch: {lr: [1]}", "both given a value and searched"),
        ("samples: 3", "no effect without a random range"),
        ("seeds: 1e9", "the limit is 10,000"),
        ("seeds: []", "seeds should be a count such as 3, or a list"),
        ("seeds: [[1]]", "seeds should be a count"),
        ("search: {epochs: {randint: [1, 1e30]}}", "whole numbers, of at most"),
        ("paralel: 2", "Did you mean 'parallel'"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_starts(text, message, out, tmp_path):
    (tmp_path / "a.yaml").write_text(f"env: CartPole-v1\n{text}")
    with pytest.raises(pl.InputError, match=message):
        pl.sweep(config=tmp_path / "a.yaml", out=out)
    assert not out.exists()


@pytest.mark.posix  # Windows cannot rename a folder that has an open file.
@pytest.mark.slow
def test_a_sweep_follows_its_renamed_folder_with_a_trial_that_was_starting(out):
    renamed = out.with_name("renamed")
    mover = threading.Thread(
        target=lambda: (
            helpers.wait_until(lambda: (out / "sweep.json").exists() and not time.sleep(0.3))
            and out.rename(renamed)
        )
    )
    mover.start()
    options = {"steps": 128, "seeds": 2, "parallel": 1, "progress": False, **helpers.SMALL["ppo"]}
    results = pl.sweep("toys:Match", search={"lr": [1e-3]}, out=out, **options)
    mover.join()
    assert [run.score is not None for run in results.trials[0].runs] == [True, True]
    assert (out.exists(), len(list(renamed.glob("trial-1/*/summary.json")))) == (False, 2)


@pytest.mark.slow
def test_max_time_cannot_shrink_on_resume_and_covers_all_of_a_runs_starts(out):
    settings = QUICK | {"env": "toys:Match", "out": out, "resume": True, "workers": 0}
    pl.sweep(max_time=600, **settings)
    with pytest.raises(pl.InputError, match="max_time of 10 min 00 s or more"):
        pl.sweep(max_time=599, **settings)
    run = out / "trial-1" / "seed-0"
    arguments = {"max_time": helpers.summary(run)["seconds"] / 2, "steps": 10**6, "stop": {}}
    train_until(arguments, run)  # Its time is used up.
    assert helpers.summary(run)["steps"] == 128


@pytest.mark.slow
def test_games_are_swept_side_by_side(out, build, tmp_path):
    godot = helpers.executable(tmp_path / "Godot Game", helpers.TESTS / "fake_godot.py")
    games = [pl.UnityEnv(build), f"godot:{godot}"]
    results = pl.sweep(search={"env": games}, out=out, parallel=2, envs=2, **QUICK)
    assert [trial.runs[0].status for trial in results.trials] == ["finished"] * 2
    assert RunFolder(results.best).read_config()["workers"] == 2
    with pytest.raises(pl.InputError, match="cannot share a port"):
        pl.sweep(pl.UnityEnv(build, port=5999), out=tmp_path / "other", **QUICK)

"""Changing a run's settings from another process."""

import threading

import helpers
import parts
import pytest
import toys

import paceline as pl


def values_of(out, key):
    return [record[key] for record in helpers.records(out / "metrics.jsonl") if key in record]


@pytest.mark.slow
@pytest.mark.platform
def test_an_edit_applies_is_logged_and_outlives_a_kill_before_any_checkpoint(out):
    flags = [*helpers.SMALL_FLAGS, "--set", "report_every=64", "--set", "checkpoint_every=1e9"]
    env = ["toys:Timed", "--env-arg", "sleep=0.002", "--out", out]
    with helpers.started("train", *env, "--steps", "1e8", *flags):
        helpers.wait_until(lambda: (out / "metrics.jsonl").exists() and values_of(out, "lr"))
        done = helpers.run("set", out, "lr=2e-4", "clip={start: 0.3, end: 0.1}")
        assert done.returncode == 0, done.stderr
        helpers.wait_until(lambda: values_of(out, "lr")[-1] == pytest.approx(2e-4))
        refused = helpers.run("set", out, "hidden=[4]")
        assert refused.returncode == 2
        assert "These can: lr, gamma" in refused.stderr
        assert helpers.run("set", out, "lr=-1").returncode == 2
    (event,) = helpers.events(out, "set")
    assert event["settings"]["clip"]["after"] > 0

    pl.train(out=out, resume=True, steps=256, progress=False)
    assert values_of(out, "lr") == pytest.approx([2e-4] * 4)


def test_an_edit_to_a_stopped_run_applies_once_on_resume(out):
    helpers.train(toys.Match, out=out, report_every=64)
    assert "not going" in pl.set(out, lr=0.5)
    with pl.Trainer(out=out, resume=True, steps=512, progress=False) as trainer:
        for _ in trainer:
            trainer.set(lr=0.25)
    pl.train(out=out, resume=True, steps=640, progress=False)
    assert values_of(out, "lr")[4:] == [0.5, 0.5, 0.25, 0.25, 0.25, 0.25]


@pytest.mark.slow
def test_a_run_checks_edits_to_an_algorithm_that_only_it_knows(out):
    options = {"steps": 10**8, "env_kwargs": {"jitter": 1e-3}, "out": out, "progress": False}
    with pl.Trainer(toys.Match, parts.Tabular(), **options) as trainer:
        reader = threading.Thread(target=list, args=[trainer])
        reader.start()
        pl.set(out, rate=0.125)
        helpers.wait_until(lambda: trainer.agent.algorithm.rate == 0.125)
        with pytest.raises(pl.InputError, match="These can: rate"):
            pl.set(out, lr=1)
        assert not trainer.summary
    reader.join(10)


def test_setting_the_agent_of_a_trainer_is_logged_too(out):
    with helpers.trainer(toys.Match, out=out) as trainer:
        trainer.agent.set(clip=0.1)
        list(trainer)
    assert [event["settings"] for event in helpers.events(out, "set")] == [{"clip": 0.1}]

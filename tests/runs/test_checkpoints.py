"""Nothing is lost: not to a stop, a kill, a full disk, a damaged file or a second trainer."""

import json
import os
import shutil
import sys
import time

import helpers
import numpy as np
import pytest
import toys
from helpers import events, train, trainer

import paceline as pl
from paceline.core import archive
from paceline.replay import storage
from paceline.runs import lock
from paceline.runs.checkpoints import Checkpoints
from paceline.runs.folder import RunFolder


def saved(out):
    return sorted(out.glob("checkpoints/step-*.safetensors"))


def stop_after(reports, env, algo, **options):
    with trainer(env, algo, **options) as running:
        for _ in zip(range(reports), running, strict=False):
            pass
    return running


@pytest.mark.slow
def test_a_used_folder_is_refused_and_force_deletes_nothing(out):
    first = train(toys.Match, out=out).summary
    with pytest.raises(pl.InputError, match=r"--resume .* --force"):
        train(toys.Match, out=out)
    with pytest.raises(pl.InputError, match="DQN needs"):
        train(toys.Everything, "dqn", out=out, force=True)
    assert helpers.summary(out) == first  # Bad input has put it back.

    train(toys.Match, out=out, force=True, seed=1)
    assert helpers.summary(out.with_name("run.old-1")) == first != helpers.summary(out)


@pytest.mark.slow
def test_resume_starts_an_empty_run_and_leaves_a_finished_one_alone(out, tmp_path):
    kwargs = {"folder": str(tmp_path)}
    first = train(toys.Parent, env_kwargs=kwargs, envs=1, out=out, resume=True)
    again = train(toys.Parent, env_kwargs=kwargs, out=out, resume=True)
    assert again.summary == first.summary == helpers.summary(out)
    assert again.agent.weights_sha256() == first.summary["weights_sha256"]
    assert len(helpers.noted_pids(tmp_path)) == 2  # No env was started the second time.


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [{"seed": 1}, {"lr": 0.5}, {"envs": 3}, {"env_kwargs": {"pay": 2}}, {"pace": "serial"}],
    ids=str,
)
def test_resume_refuses_other_changes_by_name(out, change):
    train(toys.Match, out=out)
    with pytest.raises(pl.InputError, match=f"cannot change {next(iter(change))}"):
        train(toys.Match, out=out, resume=True, steps=512, **change)
    assert (
        pl.train(out=out, resume=True, steps=512, workers=2, progress=False).summary["steps"] == 512
    )


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "dqn", "sac"])
def test_nine_stops_leave_the_schedule_and_the_updates_as_they_were(out, algo):
    options = {
        "env_kwargs": {"actions": "box" if algo == "sac" else "discrete"},
        "lr": {"start": 1e-3, "end": 0},
        "steps": 10_000,
        "envs": 8,
        "workers": 0,
        "report_every": 256,
    } | ({} if algo == "ppo" else {"updates_per_step": 0.1})
    for _ in range(9):
        stopped = stop_after(2, toys.Match, algo, out=out, resume=True, **options)
        assert stopped.summary["status"] == "interrupted"
    resumed = train(toys.Match, algo, out=out, resume=True, **options).summary
    unbroken = train(toys.Match, algo, **options).summary

    assert resumed["steps"] == unbroken["steps"] == 10_000
    assert resumed["updates"] == pytest.approx(unbroken["updates"], abs=9 * (algo == "ppo"))
    reports = helpers.records(out / "metrics.jsonl")
    assert [r["steps"] for r in reports] == sorted({r["steps"] for r in reports})
    for report in reports:  # A report's mean trails its last step by half of its length.
        assert report["lr"] == pytest.approx(1e-3 * (1 - (report["steps"] - 128) / 1e4), abs=2e-5)
    assert max(r["updates_per_step"] for r in reports) < 1.5 * unbroken["updates"] / 10_000


@pytest.mark.parametrize(("algo", "more"), [("sac", {}), ("dqn", {"prioritized": True})])
def test_resume_brings_back_everything(out, algo, more):
    options = {"env_kwargs": {"actions": "box" if algo == "sac" else "discrete"}, "out": out}
    options |= {"steps": 5000, "replay_size": 300, "report_every": 200, **more}
    with trainer(toys.Match, algo, **options) as first:
        live = first._run.training.parts.learners["agent"].buffer
        for report in first:
            if report.steps > 400:
                first.set(tau=0.25)
                break
    with trainer(toys.Match, algo, resume=True, **options) as second:
        restored = second._run.training.parts.learners["agent"].buffer
        assert second.agent.algorithm.tau == 0.25
        arrays = second.agent.arrays()
        assert all(np.array_equal(arrays[name], x) for name, x in first.agent.arrays().items())
        ids = [b.sample(np.random.default_rng(0), 500, bool(more)) for b in (live, restored)]
        assert np.array_equal(*ids)
        assert np.array_equal(
            live.transitions(ids[0]).obs["obs"], restored.transitions(ids[0]).obs["obs"]
        )
        assert next(iter(second)).episodes > first.summary["episodes"]


@pytest.mark.slow
def test_checkpoints_share_their_replay_blocks_and_old_ones_go(out, monkeypatch):
    monkeypatch.setattr(storage, "BLOCK_BYTES", 2000)
    train(
        toys.Timed,
        "dqn",
        env_kwargs={"sleep": 0.001},
        steps=1024,
        out=out,
        checkpoint_every=256,
        keep_checkpoints=3,
    )
    assert Checkpoints(RunFolder(out)).steps() == [512, 768, 1024]
    lists = [archive.read_header(path)["replay"]["agent"]["blocks"] for path in saved(out)]
    assert lists[0][:-1] == lists[2][: len(lists[0]) - 1]
    files = {path.name for path in (out / "checkpoints" / "replay").iterdir()}
    assert files == {name for names in lists for name in names}
    assert len(files) <= len(lists[2]) + 2
    assert pl.load(out, 768).steps == 768


@pytest.mark.slow
def test_checkpoints_are_taken_by_time_too(out):
    train(
        toys.Timed,
        env_kwargs={"sleep": 0.003},
        out=out,
        checkpoint_every=10**6,
        checkpoint_time=0.1,
    )
    assert len(saved(out)) > 1


@pytest.mark.slow
def test_without_replay_a_resumed_run_refills_before_it_learns(out):
    before = train(toys.Match, "dqn", out=out, save_replay=False).summary["updates"]
    assert not (out / "checkpoints" / "replay").exists()
    after = train(toys.Match, "dqn", out=out, resume=True, steps=512).summary["updates"]
    assert after == 2 * before


def damage(path, how):
    data = bytearray(path.read_bytes())
    if how == "flip":
        data[-3] ^= 1
    path.write_bytes(data if how == "flip" else data[: len(data) // 2 if how == "cut" else 0])


@pytest.mark.parametrize("how", ["cut", "flip", "empty"])
def test_a_damaged_checkpoint_falls_back_to_the_previous_one(out, how):
    train(toys.Match, "dqn", out=out, checkpoint_every=128)
    damage(saved(out)[-1], how)
    with pytest.warns(UserWarning, match="damaged.*previous checkpoint"):
        assert pl.load(out).steps == 128
    with pytest.raises(pl.InputError, match="damaged"):
        pl.load(out, 256)
    assert train(toys.Match, "dqn", out=out, resume=True).summary["status"] == "finished"
    assert events(out, "resume")[0]["steps"] == 128
    assert pl.load(out).steps == 256


@pytest.mark.slow
def test_a_damaged_replay_block_falls_back_too(out):
    train(toys.Match, "dqn", out=out, checkpoint_every=128)
    (block,) = archive.read_header(saved(out)[-1])["replay"]["agent"]["blocks"]
    damage(out / "checkpoints" / "replay" / block, "flip")
    train(toys.Match, "dqn", out=out, resume=True, steps=512)
    assert block in events(out, "damaged_checkpoint")[0]["message"]
    assert events(out, "resume")[0]["steps"] == 128


def test_a_newer_format_is_refused_rather_than_misread(tmp_path):
    archive.write(tmp_path / "policy", archive.Archive({"version": 2}, {}))
    with pytest.raises(pl.InputError, match="Upgrade Paceline"):
        pl.load(tmp_path / "policy")


@pytest.mark.posix  # A limit on the size of files stands in for the disk.
@pytest.mark.slow
def test_a_disk_that_fills_costs_only_the_later_checkpoints(out):
    program = """
import resource, sys, helpers, toys
resource.setrlimit(resource.RLIMIT_FSIZE, (250_000, 250_000))
sizes = dict(steps=12_000, replay_size=10**5, envs=8, updates_per_step=0.01)
helpers.train(toys.Match, "dqn", out=sys.argv[1], **sizes)
"""
    done = helpers.run("-c", program, out, program=[sys.executable])
    assert "Cannot save a checkpoint" in done.stderr.splitlines()[-1]
    assert (helpers.summary(out)["status"], helpers.summary(out)["steps"]) == ("failed", 12_000)
    assert 0 < pl.load(out).steps < 12_000
    assert not list(out.rglob("*.partial"))


@pytest.mark.slow
def test_counters_and_schedules_go_on_past_32_bits(out):
    start, options = 2**32, {"lr": {"start": 1e-3, "end": 0, "steps": 2**33}, "out": out}
    train(toys.Match, "dqn", **options)
    header, arrays = archive.read(saved(out)[-1])
    agent = header["policies"]["agent"]
    header["run"]["steps"] = header["run"]["policy_steps"]["agent"] = start
    agent["steps"] = agent["updates"] = start
    archive.write(Checkpoints(RunFolder(out)).path(start), archive.Archive(header, arrays))

    summary = train(toys.Match, "dqn", resume=True, steps=start + 128, **options).summary
    assert (summary["steps"], summary["updates"]) == (start + 128, start + 64)
    assert helpers.records(out / "metrics.jsonl")[-1]["lr"] == pytest.approx(5e-4)


@pytest.mark.slow
def test_initialize_from_takes_the_weights_and_starts_counting_again(out):
    source = train(toys.Match, out=out).summary
    started = train(toys.Match, initialize_from=out, lr=0, steps=64, seed=9).summary
    assert (started["steps"], started["weights_sha256"]) == (64, source["weights_sha256"])
    with pytest.raises(pl.InputError, match="activation is tanh, and this run's is relu"):
        train(toys.Match, initialize_from=out, activation="relu")


@pytest.mark.slow
def test_without_evaluation_the_best_is_judged_only_on_enough_episodes(out):
    assert train(toys.Match, out=out).summary["best"] is None
    with pytest.warns(UserWarning, match="Using the last"):
        assert pl.load(out, "best").steps == 256
    best = train(toys.Match, out=out, resume=True, steps=2000).summary["best"]
    assert pl.load(out, "best", algo="ppo").steps == best["steps"] > 1080


@pytest.mark.slow
def test_evaluation_keeps_the_runs_env_arguments(out):
    result = train(toys.Constant, env_kwargs={"reward": 7.0}, out=out)
    in_memory = train(lambda: toys.Constant(reward=7.0))
    for arguments in ([out], [out, toys.Constant], [result], [in_memory]):
        assert pl.evaluate(*arguments, episodes=1, workers=0).returns == [35]


@pytest.mark.slow
def test_max_time_saves_and_stops(out):
    train(toys.Match)  # So that compiling takes none of the time.
    summary = train(toys.Match, out=out, steps=10**9, max_time=3).summary
    assert (summary["status"], summary["reason"]) == ("interrupted", "max_time")
    assert pl.load(out).updates == summary["updates"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["resume", "force"])
def test_two_trainers_cannot_write_one_folder(out, flag):
    with trainer(toys.Match, out=out), pytest.raises(pl.InputError, match="is being written by"):
        train(toys.Match, out=out, **{flag: True})


@pytest.mark.slow
def test_a_lock_from_another_host_holds_until_its_heartbeat_stops(out):
    train(toys.Match, out=out)
    theirs = out / ".lock.7"
    theirs.write_text(json.dumps({"host": "elsewhere", "pid": os.getpid(), "started": 1}))
    assert pl.status(out)["status"] == "running"
    with pytest.raises(pl.InputError, match="on elsewhere"):
        train(toys.Match, out=out, resume=True, steps=512)

    long_ago = time.time() - 2 * lock.SILENT_SECONDS
    os.utime(theirs, (long_ago, long_ago))
    assert train(toys.Match, out=out, resume=True, steps=512).summary["steps"] == 512
    assert not list(out.glob(".lock*"))


@pytest.mark.posix  # Windows cannot remove an open file.
@pytest.mark.slow
def test_a_trainer_whose_lock_is_gone_stops_writing(out):
    with trainer(toys.Match, out=out, steps=10**9, checkpoint_every=10**9) as running:
        helpers.wait_until((out / "status.json").exists)
        next(out.glob(".lock.*")).unlink()
        helpers.wait_until(running._run.has_ended.is_set)
        with pytest.raises(pl.RunError, match="taken over"):
            list(running)
    assert not saved(out)


@pytest.mark.slow
def test_damage_to_the_replay_that_all_checkpoints_share_does_not_cost_the_weights(out):
    train(toys.Match, "dqn", out=out, checkpoint_every=128)
    shutil.rmtree(out / "checkpoints" / "replay")
    assert train(toys.Match, "dqn", out=out, resume=True, steps=512).summary["steps"] == 512
    assert events(out, "resume")[0]["steps"] == 256
    assert "left out" in events(out, "damaged_checkpoint")[-1]["message"]


@pytest.mark.slow
def test_a_stop_in_the_last_update_is_not_called_finished(out):
    summary = train(
        toys.Match, out=out, steps=64, epochs=50_000, hidden=[512, 512], max_time=8
    ).summary
    assert summary["status"] == "interrupted"

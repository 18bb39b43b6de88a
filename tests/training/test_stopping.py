"""Work survives however a run ends: by divergence, a signal, an exit, or a folder that moves."""

import functools
import gzip
import itertools
import json
import signal
import sys
import threading
import time
import zipfile

import helpers
import numpy as np
import parts
import pytest
import toys
from helpers import SMALL_FLAGS, events, train, trainer, wait_until

import paceline as pl
from paceline.core import archive
from paceline.runs import lines


def largest_weight(agent):
    return max(
        abs(x).max(initial=0) for name, x in agent.arrays().items() if name.startswith("weights/")
    )


def evaluated_steps(out):
    return [x["steps"] for x in helpers.records(out / "metrics.jsonl") if "eval/return_mean" in x]


@pytest.mark.parametrize("algo", ["ppo", "dqn", helpers.slow("sac")])
def test_a_resume_after_divergence_goes_back_to_weights_that_work(out, algo):
    options = {"out": out, "checkpoint_every": 32, "keep_checkpoints": 1, "resume": True}
    options["env_kwargs"] = {"actions": "box" if algo == "sac" else "discrete"}
    train(toys.Match, algo, **options)
    pl.set(out, lr=1e30)
    for _ in range(3):
        with pytest.raises(pl.RunError, match="Lower lr"):
            train(toys.Match, algo, steps=10**5, **options)
        assert (pl.load(out).steps, largest_weight(pl.load(out)) < 10) == (256, True)
    assert "paceline set" in events(out, "diverged")[-1]["message"]

    pl.set(out, lr=1e-3)
    result = train(toys.Match, algo, steps=512, **options)
    assert (result.summary["status"], largest_weight(result.agent) < 10) == ("finished", True)


@pytest.mark.slow
@pytest.mark.parametrize("judging", [{}, {"eval_every": 256, "eval_episodes": 1}], ids=str)
def test_ruined_weights_that_stay_finite_are_never_the_best_nor_resumed(out, judging):
    options = {"out": out, "checkpoint_every": 64, "report_every": 64, "resume": True, **judging}
    train(toys.Constant, steps=1024, **options)
    pl.set(out, lr=1e4)
    assert largest_weight(train(toys.Constant, steps=1536, **options).agent) > 1e3
    assert largest_weight(pl.load(out, 1024)) == largest_weight(pl.load(out, "best")) < 10
    assert len(events(out, "large_weights")) == 1

    pl.set(out, lr=1e-3)
    assert largest_weight(train(toys.Constant, steps=1600, **options).agent) < 10
    assert events(out, "resume")[-1]["steps"] == 1024


def long_run(out, *more, program=helpers.PACELINE):
    arguments = "train", "toys:Match", "--steps", "1e9", *SMALL_FLAGS, "--out", out, *more
    heed_sighup = functools.partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)
    return helpers.started(*arguments, program=program, preexec_fn=heed_sighup)


def steps_of(out):
    return pl.status(out)["steps"] if (out / "config.yaml").exists() else 0


@pytest.mark.posix
@pytest.mark.slow
def test_sighup_saves_unless_it_is_ignored_as_under_nohup(out):
    with long_run(out) as process:
        wait_until(lambda: steps_of(out))
        process.send_signal(signal.SIGHUP)
        process.send_signal(signal.SIGHUP)
        assert process.wait(30) == 129
    summary = helpers.summary(out)
    assert (summary["reason"], pl.load(out).updates) == ("SIGHUP", summary["updates"])

    with long_run(out, "--resume", program=["nohup", *helpers.PACELINE]) as process:
        wait_until(lambda: steps_of(out) > summary["steps"])
        process.send_signal(signal.SIGHUP)
        then = steps_of(out)
        wait_until(lambda: steps_of(out) > then)
        assert process.poll() is None


LOGGING_CALLBACK = """
import atexit, gzip, pathlib, threading, zipfile
here = pathlib.Path(__file__).parent
plain, packed = open(here / "plain.txt", "w"), gzip.open(here / "packed.gz", "wt")
archive = zipfile.ZipFile(here / "log.zip", "w")
archive.writestr("a", "b")
atexit.register(lambda: plain.write("end"))
{more}

def log(report):
    plain.write(f"{{report.steps}} ")
    packed.write(f"{{report.steps}} ")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "more"),
    [
        ("train", ""),
        ("sweep", ""),
        helpers.slow(
            "train", "threading.Thread(target=threading.Event().wait, daemon=False).start()"
        ),
    ],
    ids=["train", "sweep", "endless thread"],
)
def test_a_callbacks_files_and_exit_handlers_are_seen_to(tmp_path, out, command, more):
    (tmp_path / "cb.py").write_text(LOGGING_CALLBACK.format(more=more))
    settings = {"env": "toys:Match", "steps": 128, "report_every": 64, **helpers.SMALL["ppo"]}
    settings |= {"callbacks": f"{tmp_path}/cb.py:log"}
    settings |= {"search": {"lr": [1e-3]}} if command == "sweep" else {}
    (file := tmp_path / "settings.yaml").write_text(json.dumps(settings))
    source = [file] if command == "sweep" else ["--config", file]
    done = helpers.run(command, *source, "--out", out)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "plain.txt").read_text() == "64 128 end"
    assert gzip.decompress((tmp_path / "packed.gz").read_bytes()) == b"64 128 "
    assert zipfile.ZipFile(tmp_path / "log.zip").read("a") == b"b"


@pytest.mark.slow
@pytest.mark.parametrize(("code", "status"), [(0, "interrupted"), (3, "failed")])
def test_a_callbacks_sys_exit_gives_a_status_that_agrees_with_its_code(out, code, status):
    with pytest.raises(SystemExit) as raised:
        train(toys.Match, out=out, steps=10**6, callbacks=lambda report: sys.exit(code))
    summary = helpers.summary(out)
    assert (raised.value.code, summary["status"]) == (code, status)
    assert pl.load(out, summary["steps"]).updates == summary["updates"] > 0


class Gated(toys.Match):
    """Evaluation's copy, which is the second, takes no step until the file `gate` exists."""

    def __init__(self, gate):
        super().__init__()
        first = gate.with_name("first")
        self.gate = gate if first.exists() else None
        first.touch()

    def step(self, action):
        if self.gate is not None:
            wait_until(self.gate.exists)
        return super().step(action)


def gated(out, gate, **options):
    options = {"envs": 1, "eval_every": 64, "report_every": 64, "eval_episodes": 2, **options}
    running = trainer(Gated, env_kwargs={"gate": gate}, out=out, **options)
    running._run.reports.has_reader = False  # As under `train`, where no report waits for a score.
    return running


@pytest.mark.slow
def test_evaluations_that_wait_at_a_stop_are_made(tmp_path, out):
    with gated(out, tmp_path / "gate", steps=10**6) as running:
        list(itertools.islice(running, 2))
        threading.Timer(0.5, (tmp_path / "gate").touch).start()
    assert evaluated_steps(out) == list(range(64, running.summary["steps"] // 64 * 64 + 1, 64))


@pytest.mark.slow
@pytest.mark.parametrize("steps", [192, 10**6], ids=["after the last step", "in mid run"])
def test_evaluations_that_a_hurried_stop_leaves_are_made_by_the_resume(
    tmp_path, out, steps, monkeypatch
):
    monkeypatch.setattr("paceline.training.supervisor._EVALUATION_GRACE", 0)
    gate, options = tmp_path / "gate", {"steps": steps, "lr": 1e-2}
    with pytest.raises(SystemExit), gated(out, gate, **options) as running:  # noqa: PT012
        for report in running:
            if report.steps == 192:
                signal.raise_signal(signal.SIGTERM)
    assert (running.summary["status"], evaluated_steps(out)) == ("interrupted", [])

    gate.touch()
    reached = running.summary["steps"]
    resumed = pl.train(out=out, resume=True, steps=reached, progress=False).summary
    with gated(tmp_path / "unbroken", gate, **options | {"steps": reached // 64 * 64}) as unbroken:
        list(unbroken)
    assert (resumed["status"], resumed["best"]) == ("finished", unbroken.summary["best"])
    assert evaluated_steps(out) == evaluated_steps(unbroken.out)
    assert pl.load(out, "best").weights_sha256() == pl.load(unbroken.out, "best").weights_sha256()


@pytest.mark.slow
def test_an_error_in_the_loop_body_does_not_wait_for_the_evaluations(tmp_path, out, monkeypatch):
    monkeypatch.setattr("paceline.training.supervisor._EVALUATION_GRACE", 0)
    with pytest.raises(ZeroDivisionError), gated(out, tmp_path / "gate") as running:
        next(iter(running)).steps / 0
    assert (evaluated_steps(out), events(out, "evaluation_failed")) == ([], [])


@pytest.mark.slow
def test_training_waits_when_too_many_evaluations_do(tmp_path, out):
    with gated(out, tmp_path / "gate", steps=1280) as running:
        reader = threading.Thread(target=list, args=[running])
        reader.start()
        wait_until(lambda: "for an evaluation" in str(pl.status(out)["processes"]))
        assert running.agent.steps == 5 * 64
        (tmp_path / "gate").touch()
        reader.join(60)
    assert evaluated_steps(out) == list(range(64, 1281, 64))


class TwoStage(parts.Tabular):
    """Its two counters agree only between updates. The third update calls `trouble`."""

    def create(self, spec, seed):
        return TwoStageAgent(self, spec, seed)


class TwoStageAgent(parts.TabularAgent):
    first = second = 0

    def update(self, buffer, updates=None):
        self.first += 1
        if self.first == 3:
            self.trouble()
        self.second += 1
        yield from super().update(buffer, updates)

    def arrays(self):
        return super().arrays() | {"counters": np.array([self.first, self.second])}


def counters(out):
    last = max(out.glob("checkpoints/step-*"))
    return archive.read(last).arrays["policies/agent/counters"].tolist()


@pytest.mark.slow
def test_a_learner_that_outlasts_the_stop_leaves_no_torn_checkpoint(out, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(TwoStageAgent, "trouble", lambda self: released.wait(60), raising=False)
    with pl.Trainer(toys.Match, TwoStage(), out=out, report_every=64, progress=False) as running:
        next(iter(running))
        wait_until(lambda: running.agent.first == 3)
    released.set()
    assert (counters(out), pl.load(out, algo=TwoStage).steps) == ([2, 2], 64)


def test_an_update_that_raises_leaves_no_torn_checkpoint(out, monkeypatch):
    monkeypatch.setattr(TwoStageAgent, "trouble", lambda self: 1 / 0, raising=False)
    with pytest.raises(ZeroDivisionError):
        pl.train(toys.Match, TwoStage(), out=out, progress=False)
    assert counters(out) == [2, 2]


def is_paused_since_a_moment_ago(out):
    state = pl.status(out)
    doing = {x["name"]: x["doing"] for x in state["processes"]}
    is_idle = doing.get("saver thread") == doing.get("learner thread") == "idle"
    return is_idle and "loop body" in doing["acting thread"] and state["heartbeat_age_s"] < 0.2


def test_a_record_follows_a_folder_that_is_renamed_while_it_is_being_written(out):
    renamed = out.with_name("renamed")
    for folder in out, renamed:
        folder.mkdir()
    (renamed / "log.jsonl").write_text('{"n": 1}\n')
    places = iter([out / "log.jsonl", renamed / "log.jsonl"])
    lines.append_record(lambda: next(places), {"n": 2})
    assert (helpers.records(renamed / "log.jsonl"), [*out.iterdir()]) == ([{"n": 1}, {"n": 2}], [])


@pytest.mark.posix  # Windows cannot rename a folder that has an open file.
@pytest.mark.slow
def test_a_run_goes_on_in_its_renamed_folder(out):
    renamed = out.with_name("renamed")
    with trainer(toys.Match, "dqn", out=out, steps=512, checkpoint_every=64) as running:
        reports = iter(running)
        next(reports)
        # A checkpoint or a heartbeat that is under way would be finished at the old path.
        wait_until(lambda: is_paused_since_a_moment_ago(out))
        out.rename(renamed)
        out.mkdir()
        wait_until(lambda: events(renamed, "moved"))
        list(reports)
    assert (running.out, list(out.iterdir())) == (renamed, [])
    assert (pl.status(renamed)["status"], pl.load(renamed).steps) == ("finished", 512)


@pytest.mark.posix  # A limit on the size of files stands in for the disk.
@pytest.mark.parametrize("limit", [0, 200])
@pytest.mark.parametrize("call", ["helpers.train(toys.Match, out=out)", "pl.RunLog(out, agent)"])
def test_a_full_disk_at_the_start_is_one_message_and_leaves_nothing(out, limit, call):
    import resource

    agent = pl.PPO(hidden=[4]).build(toys.UNBOUNDED, toys.UNBOUNDED)  # noqa: F841
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))
    try:
        with pytest.raises(pl.InputError, match=r"Cannot write to .*Free some space"):
            eval(call)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert not out.exists()


@pytest.mark.slow
def test_a_cut_line_of_events_costs_only_itself(out):
    train(toys.Match, out=out)
    with (out / "events.jsonl").open("a") as file:
        file.write('{"time": "20')
    train(toys.Match, out=out, resume=True, steps=320)
    lines = (out / "events.jsonl").read_text().splitlines()
    assert json.loads(lines[lines.index('{"time": "20') + 1])["event"] in ("settings", "resume")


@pytest.mark.parametrize("resume", [False, True])
def test_a_run_that_never_took_a_step_does_not_block_the_retry(out, resume):
    broken = {"call": "constructor", "how": "raise"}
    options = {"out": out, "resume": resume, "retry_time": 0.1, "workers": 0}
    with pytest.raises(pl.RunError, match="gearbox"):
        train(toys.Faulty, env_kwargs=broken, **options)
    assert pl.status(out)["status"] == "failed"
    (out / "notes.txt").write_text("mine")
    assert train(toys.Faulty, env_kwargs={"how": "nothing"}, **options).summary["steps"] == 256
    assert ((out / "notes.txt").read_text(), events(out, "fault")) == ("mine", [])
    with pytest.raises(pl.InputError, match="already in use"):
        train(toys.Faulty, out=out)


@pytest.mark.slow
def test_a_time_limit_that_ends_during_compiling_still_gives_the_agent(monkeypatch):
    monkeypatch.setattr("paceline.training.build.compile_learning", lambda *_: time.sleep(2.5))
    result = pl.train(toys.Match, parts.Tabular(), max_time=1.5, workers=0, progress=False)
    assert (result.summary["steps"], result.agent.steps) == (0, 0)

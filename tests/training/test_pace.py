"""The link between collecting and learning. How long the waits are is for benchmarks/."""

import itertools
import threading
import time

import helpers
import pytest
import toys
from helpers import events, train

import paceline as pl
from paceline.agents.agent import Cadence
from paceline.algos.dqn import DQNAgent
from paceline.training import forecast
from paceline.training.pacer import Pacer, even_delay


@pytest.fixture
def slow_learner(monkeypatch):
    """Each of DQN's compiled calls takes 0.2 s longer."""
    replay = DQNAgent._replay

    def slow_replay(self, *arguments):
        time.sleep(0.2)
        return replay(self, *arguments)

    monkeypatch.setattr(DQNAgent, "_replay", slow_replay)


@pytest.mark.parametrize(
    ("settings", "lag"), [({"pace": "serial"}, 0), ({}, 1), ({"policy_lag": 3}, 3)]
)
def test_the_policy_lags_by_what_was_asked(settings, lag):
    with helpers.trainer(toys.Match, steps=640, report_every=320, **settings) as trainer:
        assert list(trainer)[-1].metrics["policy_lag"] == lag


@pytest.mark.parametrize(("pace", "steps"), [("serial", 96), ("exact", 128), ("realtime", 640)])
def test_how_far_the_envs_get_while_the_learner_is_held_up(monkeypatch, pace, steps):
    released, replay = threading.Event(), DQNAgent._replay

    def held_replay(self, *arguments):
        released.wait(60)
        return replay(self, *arguments)

    with helpers.trainer(toys.Match, "dqn", steps=640, report_every=640, pace=pace) as trainer:
        monkeypatch.setattr(DQNAgent, "_replay", held_replay)
        reader = threading.Thread(target=list, args=[trainer])
        reader.start()
        helpers.wait_until(lambda: trainer._run.steps >= steps)
        time.sleep(0.3)
        assert trainer._run.steps == steps
        released.set()
        reader.join()
    configured = (640 - 64) // 2
    assert (trainer.summary["updates"] == configured) == (pace != "realtime")
    assert 0 < trainer.summary["updates"] <= configured
    assert trainer.agent.steps == 640


def test_the_wait_is_shared_equally_among_the_rounds():
    # 1.01 s of learning, less 9 rounds of 0.01 s and a harmless 0.02 s, in 9 shares.
    assert even_delay(1.01, 9, 0.01) == pytest.approx(0.1)
    assert even_delay(0.1, 9, 0.01) == 0


@pytest.mark.slow
def test_with_a_longer_lag_one_long_update_is_spread_over_several_segments(monkeypatch):
    """Each segment is one round, and only every fourth has a gradient step."""
    replay, waits = DQNAgent._replay, []
    monkeypatch.setattr(DQNAgent, "_replay", lambda *given: time.sleep(0.1) or replay(*given))

    def before_rounds(self, *arguments, delay=Pacer.before_rounds):
        before, rounds = self.seconds_waited, delay(self, *arguments)
        waits.append(self.seconds_waited - before)
        return rounds

    monkeypatch.setattr(Pacer, "before_rounds", before_rounds)
    sizes = {"envs": 8, "update_every": 8, "updates_per_step": 1 / 32, "report_every": 800}
    summary = train(toys.Match, "dqn", workers=0, steps=800, policy_lag=16, **sizes).summary
    assert summary["updates"] == (800 - 64) // 32
    assert sum(wait > 0 for wait in waits[-50:]) > 35  # With a lag of 1, it is one round in four.


def test_a_slow_learner_delays_many_steps_a_little_and_is_named_once(slow_learner, out):
    class Stamped(toys.Timed):
        def step(self, action):
            stamps.append(time.monotonic())
            return super().step(action)

    stamps = []
    train(Stamped, "dqn", workers=0, steps=1100, out=out)
    gaps = sorted(b - a for a, b in itertools.pairwise(stamps[200:]))
    assert gaps[-len(gaps) // 8] > 0.001  # Unspread, 31 steps in 32 would not wait at all.
    (advice,) = events(out, "bottleneck")
    assert "The learner is the bottleneck" in advice["message"]
    assert "updates_per_step" in advice["message"]


@pytest.mark.slow
def test_a_slow_env_is_named_once(out):
    train(toys.Timed, env_kwargs={"sleep": 0.006}, steps=1024, workers=1, out=out)
    (advice,) = events(out, "bottleneck")
    assert "Raise workers (now 1, for 8 envs)" in advice["message"]


@pytest.mark.slow
@pytest.mark.parametrize("call", ["step", "constructor"])
def test_in_real_time_a_stuck_or_restarting_env_holds_back_no_other(tmp_path, call):
    class Troubled(toys.Faulty):
        """One copy gets stuck: in a step, or in the constructor that follows a crash."""

        def __init__(self):
            how = "sleep" if call == "step" else "exit"
            time.sleep(1000 * (tmp_path / "marker").exists())
            super().__init__(how=how, at=20, marker=tmp_path / "marker")

    summary = train(
        Troubled, envs=2, workers=2, steps=2000, pace="realtime", step_timeout=1000
    ).summary
    assert summary["status"] == "finished"


def test_the_forecast():
    costs = forecast.Costs(collecting=1, learning=3, collecting_beside=2, learning_beside=4)
    assert [costs.per_step(pace) for pace in ("serial", "exact", "realtime")] == [4, 3.5, 2]
    cadence = Cadence(32, 1.0, warmup_steps=100)
    assert forecast.seconds_between(40, 110, cadence, 1, 3.5) == 60 * 1 + 10 * 3.5


@pytest.mark.slow
def test_plan_finds_the_slow_side(slow_learner):
    slow_env = pl.plan(toys.Timed, env_kwargs={"sleep": 0.005}, workers=2, **helpers.SMALL["ppo"])
    assert (slow_env.bottleneck, slow_env.workers) == ("env", 8)
    assert slow_env.steps_per_second < 2 / 0.005

    heavy = pl.plan(toys.Timed, "dqn", steps=3264, **helpers.SMALL["dqn"])
    assert heavy.bottleneck == "learner"
    assert heavy.steps_per_second < 32 / 0.2 < heavy.steps_per_second_in_warmup
    assert heavy.seconds > 100 * 0.2


@pytest.mark.slow
def test_the_plan_command_writes_nothing(tmp_path):
    done = helpers.run("plan", "CartPole-v1", "--algo", "dqn", "--steps", "1e5", cwd=tmp_path)
    assert done.returncode == 0
    assert all(
        word in done.stdout for word in ("warm-up", "Time", "Memory", "Bottleneck", "Workers")
    )
    assert not list(tmp_path.iterdir())

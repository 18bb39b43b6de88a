"""The user's own encoder, exploration rule, callbacks and agent."""

import threading

import equinox as eqx
import helpers
import jax
import numpy as np
import parts
import pytest
import toys
from helpers import no_compiling
from learning import learn, score

import paceline as pl


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "dqn", "sac"])
def test_an_encoder_is_trained_with_the_rest(algo):
    agent = learn(algo, toys.Match, {}, gamma=0.5, encoder=parts.Encoder)
    assert score(agent, toys.Match, {}) > 9
    fresh = agent.algorithm.create(agent.spec, 0).arrays()
    own = [name for name in fresh if name.startswith("weights/trunk/encoder")]
    assert len(own) == 4
    assert not any(np.array_equal(fresh[name], agent.arrays()[name]) for name in own)


@pytest.mark.slow
def test_an_encoder_is_compiled_before_the_first_step():
    with helpers.trainer(toys.Match, encoder=parts.Encoder) as trainer:
        jax.config.update("jax_log_compiles", True)  # The context manager is for one thread.
        try:
            with no_compiling():
                list(trainer)
        finally:
            jax.config.update("jax_log_compiles", False)


@pytest.mark.slow
def test_a_run_with_parts_loads_with_them_and_names_what_is_missing(out):
    def local_rule(choice):
        return choice.action

    algo = pl.PPO(encoder=parts.Encoder, exploration=local_rule)
    options = {"out": out, "progress": False, **helpers.SMALL["ppo"]}
    result = pl.train(toys.Match, algo, steps=128, **options)
    with pytest.raises(pl.InputError, match=r"encoder is your own code, parts:Encoder"):
        pl.load(out, algo=pl.PPO(exploration=local_rule))
    with pytest.raises(pl.InputError, match=r"exploration is .*local_rule.*PPO\(exploration="):
        pl.load(out, algo=pl.PPO(encoder=parts.Encoder))
    loaded = pl.load(out, algo=algo)
    assert loaded.value([1, 2]) == result.agent.value([1, 2])
    assert pl.evaluate(result, workers=0).returns == pl.evaluate(out, algo=algo).returns

    with pytest.raises(pl.InputError, match=r"exploration rule was .*local_rule"):
        pl.train(toys.Match, steps=256, resume=True, **options)
    assert pl.train(toys.Match, algo, steps=256, resume=True, **options).summary["updates"] == 16
    with pytest.raises(pl.InputError, match="cannot change encoder"):
        pl.train(toys.Match, encoder=eqx.nn.MLP, steps=512, resume=True, **options)


@pytest.mark.slow
def test_parts_by_name_work_from_the_command_line(out):
    sets = ["--set", "encoder=parts:Encoder", "--set", "exploration=parts:at_random"]
    flags = [*helpers.SMALL_FLAGS, *sets, "--set", "report_every=128", "--callback", "parts:Diary"]
    assert helpers.run("train", "toys:Match", "--steps", 128, "--out", out, *flags).returncode == 0
    assert helpers.run("train", "--resume", "--steps", 256, "--out", out).returncode == 0
    assert helpers.run("evaluate", out, "--episodes", 1).returncode == 0

    diary = helpers.records(out / "diary.jsonl")
    assert {entry["id"] for entry in diary if "id" in entry} == {helpers.summary(out)["run_id"]}
    calls = [(entry["call"], entry["steps"]) for entry in diary]
    episodes = [("episode", steps) for steps in range(73, 81)]  # Eight envs, in the tenth round.
    assert calls[:12] == [("start", 0), *episodes, ("report", 128), ("end", 128), ("start", 128)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder": 3}, "encoder should be your own class or function"),
        ({"encoder": "parts:Encodr"}, "Did you mean 'Encoder'"),
        ({"encoder": lambda: None}, r"built as encoder\(observation_space, key=key\)"),
        ({"encoder": lambda space, key: eqx.nn.Linear(5, 5, key=key)}, "does not work"),
        ({"encoder": parts.Encoder, "cnn": "small"}, "cnn has no effect"),
        ({"sequence_length": 4}, "no effect without memory"),
        ({"memory": 4, "sequence_length": 5}, "multiple of sequence_length"),
        ({"exploration": lambda choice: 7}, "exploration rule .*action holds 7"),
        ({"exploration": lambda: 0}, "should take one choice"),
        ({"callbacks": [lambda: None]}, "should take one argument"),
        ({"callbacks": type("Odd", (), {"on_episode_end": print})}, "Did you mean 'on_episode'"),
        ({"callbacks": ["parts:nothing"]}, "parts has no 'nothing'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_part_that_cannot_work_is_refused_before_training(settings, message, out):
    with pytest.raises(pl.InputError, match=message):
        helpers.train(toys.Match, workers=0, out=out, **settings)
    assert not out.exists()


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "dqn", "sac"])
def test_a_rule_decides_each_action_but_not_the_deterministic_ones(algo):
    taken = []

    class Watched(toys.Match):
        def step(self, action):
            taken.append(action)
            return super().step(action)

    class Cycle:
        memory = 1

        def __call__(self, choice):
            assert choice.action in (-1, 0, 1)
            assert choice.scores.shape == (3,)
            choice.memory[0] += 1
            return int(choice.memory[0]) % 3 - 1

    agent = helpers.train(Watched, algo, envs=1, workers=0, exploration=Cycle(), steps=100).agent
    assert taken == [0, 1, -1, 0, 1, -1, 0, 1, -1, 0] * 10
    assert len({agent.act([1, 0], deterministic=True) for _ in range(3)}) == 1


def test_a_rule_cannot_take_a_masked_action():
    env = toys.Masked()
    agent = pl.DQN(exploration=lambda choice: 3).build(env.observation_space, env.action_space)
    with pytest.raises(pl.InputError, match="its mask forbids"):
        agent.act({"action_mask": [1, 1, 1, 0], "parts": (1, [0, 0])})


@pytest.mark.slow
def test_rules_and_edits_from_callbacks_repeat_on_any_number_of_workers():
    class Editor:
        def on_start(self, run):
            self.run = run

        def on_episode(self, episode):
            self.run.set(lr=episode.steps * 1e-5)

    options = {"exploration": parts.at_random, "callbacks": Editor, "envs": 4, "steps": 500}
    results = [
        helpers.train(toys.Match, "dqn", workers=n, env_kwargs={"jitter": 3e-4}, **options)
        for n in (0, 3)
    ]
    assert results[0].summary["weights_sha256"] == results[1].summary["weights_sha256"]
    assert 1e-3 < results[0].agent.algorithm.lr < 5e-3


def test_a_callback_can_stop_the_run_and_all_share_a_thread(out):
    threads = set()

    class Stopper:
        def on_start(self, run):
            self.run = run
            threads.add(threading.get_ident())

        def on_report(self, report):
            threads.add(threading.get_ident())
            self.run.stop()

    summary = helpers.train(toys.Match, steps=10**6, report_every=64, callbacks=Stopper).summary
    assert (summary["status"], len(threads)) == ("interrupted", 1)


def test_a_failing_callback_saves_the_run_and_the_others_hear_of_the_end(out):
    def failing(report):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        helpers.train(toys.Match, steps=6400, out=out, callbacks=[failing, parts.Diary])
    assert helpers.has_checkpoint(out)
    assert helpers.records(out / "diary.jsonl")[-1]["call"] == "end"


@pytest.mark.slow
def test_a_stuck_callback_is_named_with_its_stack(out):
    limits = {"stall_timeout": 4, "warn_after": 3}
    helpers.train(toys.Match)  # So that compiling cannot be what stalls.
    with pytest.raises(pl.RunError, match=r"(?s)on_report of parts:stuck.*parts\.py"):
        helpers.train(toys.Match, steps=6400, out=out, callbacks=parts.stuck, **limits)
    assert helpers.has_checkpoint(out)


@pytest.mark.slow
def test_a_whole_agent_of_ones_own_trains_resumes_and_loads(out):
    options = {"out": out, "progress": False, "envs": 4, "eval_every": 128}
    with pl.Trainer(toys.Match, parts.Tabular(), steps=256, report_every=64, **options) as trainer:
        for _ in trainer:
            trainer.set(rate=0.25)
    assert helpers.run("train", "--resume", "--steps", 512, "--out", out).returncode == 0
    assert helpers.records(out / "metrics.jsonl")[0]["rate"] == 0.5
    assert pl.load(out, algo=parts.Tabular).algorithm.rate == 0.25
    assert (helpers.summary(out)["updates"], pl.evaluate(out).return_mean) == (16, 10)
    with pytest.raises(pl.InputError, match=r"not built in.*algo=Tabular\(\)"):
        pl.load(out)
    assert pl.load(out, algo=parts.Tabular()).act([-1, 0], deterministic=True) == -1


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (pl.Decision(discrete=np.zeros(4)), r"Return .*discrete of shape \(4, 1\)"),
        (pl.Decision(discrete=np.full((4, 1), 7)), "outside Discrete"),
        (pl.Decision(), "no discrete part"),
        (np.zeros((4, 1)), "Return a Decision"),
    ],
    ids=["shape", "range", "missing", "type"],
)
def test_a_policy_that_answers_wrongly_is_told_so(monkeypatch, answer, message):
    monkeypatch.setattr(parts.TabularAgent, "policy", lambda self: lambda *inputs: answer)
    with pytest.raises(pl.InputError, match=message):
        pl.train(toys.Match, parts.Tabular(), envs=4, workers=0, progress=False)


def test_an_agent_must_honour_masks_and_yield():
    agent = parts.Tabular().build(toys.UNBOUNDED, toys.Match().action_space)
    with pytest.raises(pl.InputError, match="mask forbids"):
        agent.act([0, 0], mask=[0, 1, 1], deterministic=True)
    with pytest.raises(pl.InputError, match="should yield"):
        type("Mine", (parts.TabularAgent,), {"update": lambda self, buffer, updates: {}})

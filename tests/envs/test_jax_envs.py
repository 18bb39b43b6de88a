"""Training on envs written in JAX."""

import sys

import helpers
import jax_toys
import numpy as np
import pytest
import vector_envs
from helpers import slow

import paceline as pl
from paceline.envs.source import EnvSource
from paceline.worker_rollouts.actor import RolloutLength


def keep_choice(choice):
    return choice.action


@pytest.mark.parametrize("options", [{}, slow({"exploration": keep_choice, "epsilon": 1.0})])
def test_every_stored_transition_is_true(options):
    """An exploration rule is Python, so with one the env runs in a worker."""
    buffer, reports = helpers.buffer_after(jax_toys.Countdown, envs=5, **options)
    vector_envs.assert_true_transitions(buffer, least=256, name="obs.x")
    assert reports[-1].metrics["info/one"] == 1


def test_the_time_limit_truncates_and_actions_are_in_the_envs_units():
    buffer, reports = helpers.buffer_after(jax_toys.Drift(), "sac", envs=2, steps=64)
    rows, decisions = buffer.records(np.array(buffer.ids))
    own, acted = rows[rows["env"] == 1][:6], rows["status"] != 0
    assert own["obs"][:, 0].tolist() == [0, 0.25, 0.5, 0.75, 1, 0]
    assert own["status"].tolist() == [0, 1, 1, 1, 3, 0]
    actions = decisions["action"]["continuous"][acted]
    np.testing.assert_allclose(rows["reward"][acted], 3 + actions, rtol=1e-6)
    assert reports[-1].metrics["length_mean"] == 4


@pytest.mark.slow
def test_memory_is_stored_as_the_policy_had_it_and_starts_from_zeros():
    options = {"envs": 3, "memory": 4, "lr": 0, "normalize": False, "steps": 64}
    with helpers.trainer(jax_toys.Countdown, **options) as trainer:
        buffer = trainer._run.training.parts.learners["agent"].buffer
        list(trainer)
    steps = buffer.transitions(ids := buffer.sample(np.random.default_rng(0), 64))
    again = trainer.agent.retrace(*steps[:5])
    np.testing.assert_allclose(again.memory, buffer.memories(ids), atol=1e-6)
    np.testing.assert_allclose(again.log_prob, steps.log_prob, atol=1e-6)
    assert (steps.memory.any(axis=1) == (steps.obs["obs.x"][:, 1] > 0)).all()


@pytest.mark.slow
def test_the_weights_do_not_depend_on_the_length_of_a_call_or_on_workers(monkeypatch):
    def weights(**options):
        return helpers.train(jax_toys.Countdown, envs=5, **options).summary["weights_sha256"]

    usual = weights()
    monkeypatch.setattr(RolloutLength, "adapt", lambda *_: None)  # One round in each call.
    assert weights(workers=2) == usual != weights(seed=1)


@pytest.mark.slow
def test_nan_cuts_only_that_episode(out):
    options = {"envs": 5, "env_kwargs": {"nan_share": 0.02}, "out": out}
    buffer, _ = helpers.buffer_after("jax:jax_toys:Countdown", **options)
    vector_envs.assert_true_transitions(buffer, least=256, name="obs.x")
    assert "reward holds NaN" in helpers.events(out, "fault")[0]["message"]
    with pytest.raises(pl.RunError, match="Every step of the env fails"):
        helpers.train(jax_toys.Countdown, env_kwargs={"nan_share": 1})


@pytest.mark.slow
def test_a_step_that_never_ends_stops_the_run_and_saves_it(out):
    flags = "--out", out, "--set", "stall_timeout=15", *helpers.SMALL_FLAGS
    done = helpers.run("train", "jax:jax_toys:Endless", *flags)
    assert done.returncode == 1
    assert "stepping the JAX env" in done.stderr
    assert helpers.summary(out)["status"] == "failed"


@pytest.mark.slow
def test_gymnax_learns_resumes_and_is_evaluated(out):
    options = {"envs": 32, "env_kwargs": {"max_steps_in_episode": 100}, "eval_every": 20_000}
    pl.train("gymnax:CartPole-v1", steps=20_000, lr=1e-3, out=out, progress=False, **options)
    run = pl.train(out=out, resume=True, steps=40_000, progress=False)
    assert run.summary["steps"] == 40_000
    assert pl.evaluate(out, episodes=3).returns == [100] * 3
    assert pl.evaluate(run.agent, "CartPole-v1", episodes=3).return_mean >= 100
    assert pl.plan("gymnax:CartPole-v1").steps_per_second > 0
    assert pl.check("gymnax:CartPole-v1", steps=200).ok


@pytest.mark.slow
def test_every_env_of_gymnax_fits():
    import gymnax

    for name in set(gymnax.registered_envs) - {"MNISTBandit-bsuite"}:  # That one downloads data.
        assert EnvSource.of(f"gymnax:{name}", {}).batched(2).spec.inputs


@pytest.mark.slow
def test_pgx_fits_and_its_mask_is_honoured():
    _, reports = helpers.buffer_after(jax_toys.Pgx, "ppo", envs=4, steps=1024)
    assert {report.metrics["info/legal"] for report in reports} == {1}
    assert reports[-1].return_mean > 100


@pytest.mark.slow
def test_mjx_fits_and_is_learned():
    run = pl.train(jax_toys.Mjx, envs=16, steps=16_000, progress=False)
    assert run.summary["return_mean"] > 1.5  # Full force gives 2.2.


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (jax_toys.Branching, {}, r"fails at .*jax_toys.py:\d+ \(TracerBool"),
        (jax_toys.FourValues, {}, r"step should return \(state, observation"),
        (jax_toys.WrongShape, {}, r"obs has shape \(1,\), and \(2,\) is needed"),
        (jax_toys.Drift, {"env_kwargs": {"colour": 1}}, "colour"),
        (jax_toys.Drift(), {"env_kwargs": {"colour": 1}}, "Pass its class"),
        (jax_toys.Drift, {"env_params": {"low": 0}}, "env_params cannot reach it"),
        ("jax_toys:Drift", {}, "Write jax:jax_toys:Drift"),
        ("jax:CartPole-v1", {}, "Name a JaxEnv"),
        ("jax:vector_envs:Countdown", {}, "subclass of paceline.JaxEnv"),
        slow("gymnax:CartPol-v1", {}, "Did you mean 'CartPole-v1'"),
        slow("gymnax:CartPole-v1", {"env_kwargs": {"gravty": 1}}, "no argument 'gravty'"),
    ],
)
def test_bad_input_is_refused_with_the_fix(env, options, message):
    with pytest.raises(pl.InputError, match=message):
        helpers.train(env, workers=0, **options)


def test_a_gymnax_wrapper_that_would_be_bypassed_is_refused():
    pytest.importorskip("gymnax")
    with pytest.raises(pl.InputError, match="LogWrapper overrides reset"):
        helpers.train("gymnax:jax_toys:logged_cartpole")


def test_a_metric_that_is_mostly_nan_is_in_every_report():
    _, reports = helpers.buffer_after(jax_toys.Sparse, "sac", envs=1, steps=64, report_every=32)
    assert [report.metrics["info/last"] for report in reports] == [1, 1]


@pytest.mark.slow
def test_a_refusal_during_compiling_does_not_abort_python():
    script = (
        "import paceline as pl, jax_toys; pl.train(jax_toys.Drift, envs=4, envs_per_instance=2)"
    )
    done = helpers.run("-c", script, program=[sys.executable])
    assert (done.returncode, "Remove envs_per_instance" in done.stderr) == (1, True)

"""Training on Gymnasium vector envs, EnvPool and ale-py's vector env."""

import sys
import threading
import warnings

import gymnasium as gym
import helpers
import numpy as np
import pytest
import vector_envs
from helpers import slow

import paceline as pl

COUNTDOWNS = "vector:vector_envs:countdowns"
MODES = "NextStep", "SameStep", "Disabled"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("envs", [1, 5])
def test_every_stored_transition_is_true_in_each_autoreset_mode(mode, envs):
    options = {"envs": envs, "env_kwargs": {"mode": mode}, "workers": 0, "report_every": 256}
    buffer, (report,) = helpers.buffer_after(COUNTDOWNS, **options)
    vector_envs.assert_true_transitions(buffer, least=256)
    ids = np.array(buffer.ids)
    steps = buffer.records(ids[buffer.statuses(ids) != 0]).rows
    assert report.steps == len(steps)
    assert report.metrics["info/at"] == pytest.approx(steps["obs"][:, 1].mean())


@pytest.mark.parametrize("mode", MODES)
def test_the_action_masks_method_of_the_envs_inside_is_honoured(mode):
    kwargs = {"mode": mode, "wrapper": vector_envs.WithMaskMethod}
    buffer, _ = helpers.buffer_after(COUNTDOWNS, envs=5, env_kwargs=kwargs, workers=0)
    vector_envs.assert_true_transitions(buffer, least=256)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_nested_spaces_work_in_each_mode(mode):
    env = pl.Vectorized(vector_envs.nested)
    buffer, _ = helpers.buffer_after(env, "sac", envs=3, env_kwargs={"mode": mode}, workers=0)
    steps = buffer.random_steps(np.random.default_rng(0), (500,))
    expected = np.stack([steps.obs["obs.rest"][:, 0] + 1, steps.discrete[:, 0]], axis=1)
    np.testing.assert_array_equal(steps.next_obs["obs.rest"], expected)
    np.testing.assert_array_equal(steps.next_obs["obs.length"], steps.obs["obs.length"])


@pytest.mark.parametrize(
    ("env", "kwargs"),
    [
        ("vector:CartPole-v1", {}),
        slow(COUNTDOWNS, {"mode": "SameStep"}),
        slow("envpool:CartPole-v1", {}),
    ],
)
def test_the_weights_do_not_depend_on_the_workers(env, kwargs):
    options = {"envs": 7, "envs_per_instance": 3, "env_kwargs": kwargs, "steps": 512}
    runs = [helpers.train(env, workers=n, **options) for n in (0, 1, 3)]
    assert len({run.summary["weights_sha256"] for run in runs}) == 1
    other = helpers.train(env, workers=0, seed=1, **options)
    assert other.summary["weights_sha256"] != runs[0].summary["weights_sha256"]


@pytest.mark.parametrize(
    ("how", "kind", "fault"),
    [
        slow("hang", "Sync", "hang"),
        slow("hang", "Async", "hang"),
        slow("exit", "Sync", "crash"),
        slow("exit", "Async", "exception"),
        ("nan", "Sync", "non_finite"),
    ],
)
def test_a_fault_inside_is_named_and_survived(how, kind, fault, out, tmp_path):
    kwargs = {"how": how, "kind": kind, "marker": str(tmp_path / "marker")}
    options = {"envs": 4, "env_kwargs": kwargs, "step_timeout": 2, "out": out, "steps": 512}
    buffer, _ = helpers.buffer_after(COUNTDOWNS, **options)
    vector_envs.assert_true_transitions(buffer, least=512)
    (event,) = helpers.events(out, "fault")
    assert event["fault"] == fault
    assert event["message"].startswith("Envs 0 to 3, in step")
    if (how, kind) == ("hang", "Sync"):
        assert "Stuck here" in event["stack"]
    if how == "nan":
        assert "reward of env" in event["message"]


def test_rare_faults_among_many_envs_do_not_end_the_run():
    """One call in eight fails, so 16 clean ones in a row are rare."""

    def make(num_envs):
        rng, env = np.random.default_rng(0), gym.make_vec("CartPole-v1", num_envs)
        spoil = lambda x: np.where(rng.random(num_envs) < 0.004, np.nan, x)  # noqa: E731
        return gym.wrappers.vector.TransformReward(env, spoil)

    run = helpers.train(pl.Vectorized(make), envs=32, steps=2048, retry_time=0.1, workers=0)
    assert run.summary["status"] == "finished"


@pytest.mark.slow
def test_no_python_runs_for_each_row():
    def lines_run(envs):
        count, root = 0, pl.__path__[0]

        def trace(frame, event, argument):
            nonlocal count
            count += 1
            return trace if frame.f_code.co_filename.startswith(root) else None

        steps = envs * 8  # No episode ends so soon.
        options = {"envs": envs, "steps": steps, "rollout_steps": steps, "batch_size": steps}
        with helpers.trainer("vector:CartPole-v1", workers=0, **options):
            pass  # Compiles.
        threading.settrace(trace)
        try:
            with helpers.trainer("vector:CartPole-v1", workers=0, **options) as trainer:
                count = 0
                list(trainer)
        finally:
            threading.settrace(None)
        return count

    assert 1000 < lines_run(256) < lines_run(16) + 8 * 240


@pytest.mark.slow
def test_a_run_resumes_and_is_evaluated_recorded_and_checked(out, tmp_path):
    env = f"vector:{vector_envs.__file__}:countdowns"
    helpers.train(env, envs=4, envs_per_instance=2, out=out, eval_every=128, eval_episodes=2)
    assert pl.train(out=out, resume=True, steps=512, progress=False).summary["steps"] >= 512
    evaluation = pl.evaluate(out, episodes=4, seed=3, workers=0)
    lengths = [int(vector_envs.Countdown().reset(seed=seed)[0][0]) for seed in range(3, 7)]
    assert evaluation.lengths == lengths
    pl.record(out, tmp_path / "episodes", episodes=4, seed=3, workers=0)
    assert list(pl.read_episodes(tmp_path / "episodes").returns) == evaluation.returns
    assert pl.check(env, steps=100).ok
    for change in {"envs_per_instance": 4}, {"env": "vector_envs:countdowns"}:
        with pytest.raises(pl.InputError, match="cannot change env"):
            pl.train(out=out, resume=True, **change)


@pytest.mark.slow
@pytest.mark.parametrize("env", ["vector:CartPole-v1", "envpool:CartPole-v1"])
def test_it_learns_and_its_evaluation_repeats(env, tmp_path):
    run = pl.train(env, envs=32, steps=60_000, progress=False)
    assert pl.evaluate(run, episodes=3).return_mean > 200
    first, later = (pl.evaluate(run, episodes=n, seed=3 - n, sample=True) for n in (3, 2))
    assert first.returns[1:] == later.returns
    pl.evaluate(run, episodes=1, max_steps=3, video=tmp_path / "a.gif")
    assert (tmp_path / "a.gif").stat().st_size


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "kwargs"),
    [
        ("vector:ALE/Pong-v5", {"max_num_frames_per_episode": 200}),
        ("vector:ALE/Pong-v5", {"max_num_frames_per_episode": 200, "autoreset_mode": "SameStep"}),
        ("envpool:Pong-v5", {"max_episode_steps": 40}),
    ],
)
def test_atari_steps_follow_from_each_other(env, kwargs):
    options = {"envs": 2, "env_kwargs": kwargs, "warmup_steps": 500, "steps": 200, "preset": False}
    buffer, _ = helpers.buffer_after(env, **options)
    ids = np.array(buffer.ids)
    steps = buffer.transitions(ids := ids[buffer.statuses(ids) != 0])
    assert 3 in buffer.statuses(ids)
    # A stack of frames moves on by one, also in an episode's last step.
    np.testing.assert_array_equal(steps.obs["obs"][:, 1:], steps.next_obs["obs"][:, :-1])


def test_an_id_with_a_vector_env_gets_a_hint_and_is_not_switched(tmp_path):
    for env, hints in ("CartPole-v1", 1), ("Acrobot-v1", 0):
        helpers.train(env, out=tmp_path / env, workers=0, preset=False)
        found = helpers.events(tmp_path / env, "hint")
        assert [f"vector:{env}" in event["message"] for event in found] == [True] * hints
        assert f"env: {env}\n" in (tmp_path / env / "config.yaml").read_text()


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: gym.make_vec("CartPole-v1", 2), '"vector:CartPole-v1"'),
        (lambda: gym.make_vec("Acrobot-v1", 2), "pl.Vectorized(make)"),
        (lambda: pl.VectorEnv("CartPole-v1", 2, workers=0), "Give the env inside it"),
    ],
)
def test_a_vector_env_object_gets_one_line(make, advice, capfd):
    env = make()
    with warnings.catch_warnings(action="error"), pytest.raises(pl.InputError) as caught:
        pl.train(env)
    env.close()
    assert advice in str(caught.value)
    assert "\n" not in str(caught.value)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("vector:", {}, "Name the env after the prefix"),
        ("vector:Acrobot-v1", {}, "no vector env of its own"),
        ("vector:CartPol-v1", {}, "Did you mean 'CartPole-v1'"),
        ("vector:CartPole-v1", {"env_kwargs": {"num_envs": 2}}, "set envs=N"),
        ("vector:CartPole-v1", {"env_kwargs": {"colour": 2}}, "takes no argument 'colour'"),
        ("vector:CartPole-v1", {"env_params": {"low": 0}}, "env_params cannot reach it"),
        ("vector:CartPole-v1", {"max_agents": 2}, "remove teams and max_agents"),
        ("CartPole-v1", {"envs_per_instance": 2}, "is for a vector env"),
        ("vector_envs:countdowns", {"env_kwargs": {"num_envs": 2}}, "vector:module:make"),
        ("vector_envs:countdowns", {}, r"pl.Vectorized\(make\)"),
        ("vector:vector_envs:Countdown", {}, "should take num_envs"),
        (pl.Vectorized(lambda n: gym.make_vec("CartPole-v1", 3)), {}, "Pass num_envs on"),
        (pl.Vectorized(lambda n: gym.make("CartPole-v1")), {}, "not a Gymnasium vector env"),
        ("vector:vector_envs:undeclared", {"env_kwargs": {"mode": "SameStep"}}, "autoreset_mode"),
        ("envpool:CartPol-v1", {}, "Did you mean 'CartPole-v1'"),
        ("envpool:CartPole-v1", {"env_kwargs": {"seed": 2}}, "Remove the env's argument seed"),
        ("envpool:CartPole-v1", {"env_kwargs": {"colour": 2}}, "takes no argument 'colour'"),
    ],
)
def test_bad_input_is_refused_with_the_fix(env, options, message):
    if str(env).startswith("envpool:"):
        pytest.importorskip("envpool")
    with pytest.raises(pl.InputError, match=message):
        helpers.train(env, workers=0, **options)


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", None)
    with pytest.raises(pl.InputError, match="the extra envpool"):
        helpers.train("envpool:CartPole-v1")

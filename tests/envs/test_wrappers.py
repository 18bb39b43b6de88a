"""The `wrappers` setting: how it is written, and that it goes wherever the agent goes."""

import functools
import json

import gymnasium as gym
import helpers
import keyed_envs
import numpy as np
import onnx
import pytest

import paceline as pl
from paceline.config.resolving import resolve
from paceline.config.run_settings import RunSettings
from paceline.settings import text

LIMIT = "TimeLimit(max_episode_steps=7)"
OWN = ["keyed_envs:Repeated(times=3)", "TimeLimit(7)"]


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (" TimeLimit( max_episode_steps = 7 ) ", [LIMIT]),
        ({"TimeLimit": {"max_episode_steps": 7}, "ClipAction": None}, [LIMIT, "ClipAction"]),
        ([{"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 7}}], [LIMIT]),  # The Zoo's form.
        ((gym.wrappers.TimeLimit, {"max_episode_steps": 7}), [LIMIT]),
        ([functools.partial(gym.wrappers.TimeLimit, max_episode_steps=7)], [LIMIT]),
        ([keyed_envs.Repeated, "a.b.C(x=true)"], ["keyed_envs:Repeated", "a.b.C(x=True)"]),
        ([lambda env: env], ["<Python object: lambda>"]),
        ({"TransformReward": {"func": abs}}, ["<Python object: TransformReward>"]),
        (None, []),
    ],
)
def test_each_form_is_stored_as_text_that_reads_back(given, stored):
    wrappers = RunSettings(wrappers=given).wrappers
    assert [wrapper.name for wrapper in wrappers] == stored
    assert RunSettings(wrappers=stored).wrappers == wrappers


def test_a_list_in_a_file_needs_no_quotes(tmp_path):
    (path := tmp_path / "a.yaml").write_text("wrappers: [Resize(shape=(8, 8), a='b'), Other]")
    wrappers = RunSettings(**text.read_file(path).values).wrappers
    assert [wrapper.name for wrapper in wrappers] == ["Resize(shape=(8, 8), a='b')", "Other"]


@pytest.mark.slow
def test_they_reach_training_evaluation_the_loaded_agent_and_the_export(out, tmp_path):
    flags = [word for name in OWN for word in ("--wrapper", name)]
    done = helpers.run(
        "train", "CartPole-v1", *flags, *helpers.SMALL_FLAGS, "--steps", 128, "--out", out
    )
    assert (done.returncode, helpers.summary(out)["return_mean"]) == (0, 7), done.stderr
    assert pl.train(out=out, resume=True, steps=256, progress=False).summary["return_mean"] == 7
    agent, env = pl.load(out), gym.make("CartPole-v1")
    assert (
        pl.evaluate(out, episodes=1).lengths
        == pl.evaluate(agent, "CartPole-v1", episodes=1).lengths
        == [7]
    )
    assert pl.evaluate(out, episodes=1, wrappers=[OWN[0], "TimeLimit(3)"]).lengths == [3]
    assert agent.act(agent.wrap(env).reset()[0]) in (0, 1)
    with pytest.raises(pl.InputError, match=r"agent.wrap\(env\)"):
        agent.act(env.reset()[0])
    (metadata,) = onnx.load(pl.export(out, tmp_path / "a.onnx")).metadata_props
    assert (metadata.key, json.loads(metadata.value)) == ("wrappers", OWN)
    with pytest.raises(pl.InputError, match="cannot change wrappers"):
        pl.train(out=out, resume=True, wrappers=[OWN[0], "TimeLimit(8)"])

    agent.save(tmp_path / "agent")
    with pytest.raises(pl.InputError, match="never chooses code"):
        pl.evaluate(tmp_path / "agent", "CartPole-v1")
    assert pl.evaluate(tmp_path / "agent", "CartPole-v1", wrappers=OWN, episodes=1).lengths == [7]


def test_an_object_must_be_given_again(out):
    wrappers = [lambda env: gym.wrappers.TimeLimit(env, 4)]
    run = helpers.train("CartPole-v1", wrappers=wrappers, out=out, workers=0)
    assert pl.evaluate(run, episodes=1).lengths == [4]
    with pytest.raises(pl.InputError, match="Give the wrappers again"):
        pl.train(out=out, resume=True, steps=320, progress=False)
    again = pl.train(out=out, resume=True, steps=320, wrappers=wrappers, progress=False)
    assert again.summary["return_mean"] == 4


def test_a_vector_env_gets_gymnasiums_vector_wrappers():
    buffer, _ = helpers.buffer_after("vector:CartPole-v1", wrappers="ClipReward(0, 0.5)", workers=0)
    assert buffer.rewards(np.array(buffer.ids)).max() == 0.5


def test_an_env_that_is_wrapped_already_gets_a_warning(capfd):
    agent = helpers.train("CartPole-v1", wrappers="ClipReward(0, 0.5)", workers=0).agent
    pl.evaluate(agent, gym.make("CartPole-v1"), episodes=1)
    assert "twice" not in capfd.readouterr().err
    pl.evaluate(agent, agent.wrap(gym.make("CartPole-v1")), episodes=1)
    assert "has them twice" in capfd.readouterr().err


def test_a_wrapper_with_running_statistics_gets_a_warning():
    (warning,) = resolve("CartPole-v1", "ppo", {"wrappers": "NormalizeReward"}).warnings
    assert "The setting normalize_rewards" in warning


def test_initialize_from_names_the_wrappers_that_are_missing(out):
    helpers.train("CartPole-v1", wrappers=OWN[0], workers=0, out=out)
    with pytest.raises(pl.InputError, match=r"had the wrappers keyed_envs:Repeated\(times=3\)"):
        helpers.train("CartPole-v1", initialize_from=out, workers=0)


def test_check_plays_the_wrapped_env():
    assert "(8,)" in str(pl.check("CartPole-v1", wrappers=keyed_envs.Repeated, steps=20))


@pytest.mark.parametrize(
    ("env", "wrappers", "message"),
    [
        ("CartPole-v1", "TimeLimt(3)", "Did you mean 'TimeLimit'"),
        ("CartPole-v1", "TimeLimit", "missing a required argument: 'max_episode_steps'"),
        ("CartPole-v1", "TimeLimit(open('x'))", "only numbers, quoted text and lists"),
        ("CartPole-v1", "TimeLimit(3", "a list of names"),
        ("CartPole-v1", "TimeLimit(501)", "own limit is 500"),
        ("CartPole-v1", "ClipAction", "ClipAction does not suit this env"),
        ("CartPole-v1", "Atari", "is for a game of ale-py"),
        ("CartPole-v1", "atari", "Did you mean 'Atari'"),
        ("CartPole-v1", "Atari(lives=1)", "wrapper Atari: .* It takes frame_skip, screen_size"),
        ("CartPole-v1", "FrameStack(4)", "Use the setting frame_stack"),
        ("CartPole-v1", [3], "a list of names"),
        ("CartPole-v1", "nowhere.Thing", "no module 'nowhere'"),
        ("CartPole-v1", lambda env: None, "returned None"),
        ("jax:jax_toys:Drift", "TimeLimit(3)", "takes no wrappers"),
    ],
)
def test_bad_input_is_refused_with_the_fix(env, wrappers, message):
    with pytest.raises(pl.InputError, match=message):
        helpers.train(env, wrappers=wrappers, workers=0)

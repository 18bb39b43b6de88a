"""The well-known families of envs, by their ids alone."""

import sys

import gymnasium as gym
import helpers
import numpy as np
import pytest

import paceline as pl
from paceline.config.resolving import resolve
from paceline.envs import ids
from paceline.settings.wrappers import Wrapper


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "algo", "options"),
    [
        ("MiniGrid-Empty-5x5-v0", "ppo", {}),
        ("MinAtar/Breakout-v1", "dqn", {}),
        ("FetchReach-v4", "sac", {"her": True}),
        ("PointMaze_UMaze-v3", "td3", {"her": True}),
        ("highway-fast-v0", "dqn", {"steps": 8, "warmup_steps": 4}),
        ("parking-v0", "sac", {"her": True, "steps": 110}),
    ],
)
def test_it_trains_and_is_evaluated_in_workers(env, algo, options):
    run = helpers.train(env, algo, **{"envs": 1, "steps": 128, "preset": False, **options})
    assert run.summary["updates"]
    assert 1 <= pl.evaluate(run, episodes=1, max_steps=3).lengths[0] <= 3


@pytest.mark.slow
def test_an_id_that_does_not_name_its_family_is_found():
    assert pl.check("Pong-v4", steps=5).ok


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "minigrid", None)
    with pytest.raises(pl.InputError, match=r"pip install minigrid$"):
        ids._register_family("MiniGrid-Empty-5x5-v0", known=())


@pytest.mark.slow
@pytest.mark.parametrize("env", ["ALE/SpaceInvaders-v5", "vector:ALE/SpaceInvaders-v5"])
def test_atari_is_preprocessed_and_reports_the_games_own_score(env):
    buffer, reports = helpers.buffer_after(env, envs=1, steps=1000, warmup_steps=1000)
    rows = buffer.records(np.array(buffer.ids)).rows
    assert rows["obs"].shape[-2:] == (84, 84) == rows["obs"].squeeze().shape[1:]
    assert {0, 5, 10} <= set(rows["reward"].ravel())
    assert reports[-1].metrics["return_mean"] >= 30
    assert 250 < reports[-1].metrics["length_mean"] < 1000  # Four frames to a step.


@pytest.mark.parametrize(
    ("env", "algo", "given", "wrappers"),
    [
        ("ALE/Pong-v5", "ppo", {}, ["Atari"]),
        ("ALE/Pong-v5", {"agent": "dqn"}, {"wrappers": []}, ["Atari"]),
        ("ALE/Pong", "ppo", {}, ["Atari"]),
        ("PongNoFrameskip-v4", "ppo", {"env_kwargs": {"difficulty": 1}}, ["Atari"]),
        ("games:Signs", "dqn", {"preset": "atari"}, ["Atari"]),
        ("ALE/Pong-v5", "ppo", {"wrappers": "TimeLimit(9)"}, ["Atari", "TimeLimit(9)"]),
        ("ALE/Pong-v5", "ppo", {"wrappers": "Atari(2)"}, ["Atari(2)"]),
        ("ALE/Pong-v5", "ppo", {"preset": False}, []),
        ("ALE/Pong-v5", "ppo", {"wrappers": "AtariPreprocessing"}, ["AtariPreprocessing"]),
        ("ALE/Pong-v5", "ppo", {"env_kwargs": {"obs_type": "ram"}}, []),
    ],
)
def test_the_preset_applies_whole_or_not_at_all(env, algo, given, wrappers):
    config = resolve(env, algo, given)
    algorithm, is_applied = (
        config.policy("agent").algorithm,
        wrappers[:1] in (["Atari"], ["Atari(2)"]),
    )
    assert config.to_config()["wrappers"] == wrappers
    parts = algorithm.frame_stack == 4, algorithm.clip_rewards, config.algorithm.hidden == ()
    assert parts == (is_applied,) * 3
    is_left_out = not is_applied and "preset" not in given
    assert ["It is left out" in warning for warning in config.warnings] == [True] * is_left_out
    resumed = resolve(env, algo, given, stored=config.to_config())
    assert resumed.to_config() == config.to_config()


def test_a_named_preset_is_refused_beside_other_preprocessing():
    with pytest.raises(pl.InputError, match="cannot go with frameskip"):
        resolve("ALE/Pong-v5", "dqn", {"preset": "atari", "env_kwargs": {"frameskip": 1}})


@pytest.mark.slow
def test_an_atari_games_time_limit_counts_steps_and_it_is_preprocessed_only_once():
    env = (atari := Wrapper("Atari"))(gym.make("ale_py:ALE/Pong-v5", max_episode_steps=50))
    env.reset(seed=0)
    assert [env.step(0)[3] for _ in range(50)] == [False] * 49 + [True]
    with pytest.raises(pl.InputError, match="already changes them"):
        atari(env)
    with pytest.raises(pl.InputError, match="Did you mean 'ALE/Pong-v5'"):
        ids.make_registered(gym.make, "Pong-v5")


@pytest.mark.slow
def test_an_atari_agent_plays_the_plain_game_away_from_its_run(tmp_path, capfd):
    env = gym.make("ale_py:ALE/Pong-v5")  # So the worker is sent ale-py's ids.
    helpers.train("ALE/Pong-v5", "dqn", steps=4, envs=1).agent.save(tmp_path / "agent")
    assert "Overriding" not in "".join(capfd.readouterr())
    assert pl.evaluate(tmp_path / "agent", "ALE/Pong-v5", episodes=1, max_steps=2).lengths == [2]
    agent = pl.load(tmp_path / "agent")
    obs, info = (wrapped := agent.wrap(env)).reset()
    after = wrapped.step(agent.act(obs))[4]
    assert after["frame_number"] - info["frame_number"] == 4

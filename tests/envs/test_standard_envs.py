"""The well-known families of envs, by their ids alone."""

import sys

import helpers
import numpy as np
import pytest

import paceline as pl
from paceline.config.resolving import resolve
from paceline.envs import ids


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
    assert pl.evaluate(run, episodes=1, max_steps=3).lengths[0] >= 1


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
    ("env", "algo", "given", "is_applied"),
    [
        ("ALE/Pong-v5", "ppo", {}, True),
        ("PongNoFrameskip-v4", "a2c", {"env_kwargs": {"difficulty": 1}}, True),
        ("games:Signs", "dqn", {"preset": "atari"}, True),
        ("ALE/Pong-v5", "ppo", {"preset": False}, False),
        ("ALE/Pong-v5", "ppo", {"wrappers": "TimeLimit(9)"}, False),
        ("ALE/Pong-v5", "ppo", {"env_kwargs": {"obs_type": "ram"}}, False),
    ],
)
def test_the_preprocessing_applies_whole_or_not_at_all(env, algo, given, is_applied):
    config = resolve(env, algo, given)
    parts = (
        config.source.kwargs.get("frameskip") == config.settings.env_kwargs.get("frameskip") == 1,
        "AtariPreprocessing" in config.to_config()["wrappers"],
        config.algorithm.frame_stack == 4,
        config.algorithm.clip_rewards,
    )
    assert parts == (is_applied,) * 4

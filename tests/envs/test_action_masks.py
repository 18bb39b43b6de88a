"""An env's `action_masks()` method is honoured wherever the env is played."""

import gymnasium as gym
import helpers
import numpy as np
import pytest
from user_envs import Masker, MaskMethod, OldWrapper, Plain, Reversed, Strict

import paceline as pl

WRAPPED = {
    "bare": MaskMethod,
    "gymnasium": lambda: gym.wrappers.RecordEpisodeStatistics(MaskMethod()),
    "old gym": lambda: OldWrapper(OldWrapper(MaskMethod())),
    "masker": lambda: gym.wrappers.TimeLimit(Masker(Strict(), Strict.mask), 5),
    "multi-discrete": lambda: MaskMethod(gym.spaces.MultiDiscrete([3, 2])),
    "multi-binary": lambda: MaskMethod(gym.spaces.MultiBinary(3)),
    "outermost": lambda: Masker(Reversed(MaskMethod()), lambda env: env.unwrapped.mask()[::-1]),
}


def first_rows(env, steps=0):
    with helpers.pool_of(env, workers=0) as pool:
        rows = pool.receive()["agent"]
        for _ in range(steps):
            actions = np.zeros(1, pool.description.specs["agent"].action_dtype)
            actions["discrete"] = rows["mask"][-1].argmax()
            pool.send({"agent": actions})
            rows = pool.receive()["agent"]
        return rows.copy()


@pytest.mark.parametrize("name", WRAPPED)
def test_random_play_takes_only_allowed_actions(name):
    assert pl.check(WRAPPED[name], steps=40).problems == []


@pytest.mark.parametrize(("algo", "workers"), [("ppo", 0), ("ppo", 1), ("dqn", 0)])
def test_training_and_evaluation_take_only_allowed_actions(algo, workers, out):
    env = WRAPPED["gymnasium"]
    result = helpers.train(env, algo, envs=2, workers=workers, out=out, retry_time=1)
    assert result.summary["restarts"] == 0
    assert list(pl.evaluate(out, env=env, episodes=2, sample=True, workers=0).returns) == [8, 8]


def test_recordings_and_videos_take_only_allowed_actions(out):
    pytest.importorskip("av")
    helpers.train(MaskMethod, envs=2, workers=0, out=out, steps=64, retry_time=1)
    pl.record(out, out=out / "play.episodes", episodes=2)
    assert list(pl.read_episodes(out / "play.episodes").returns) == [8, 8]
    assert list(pl.evaluate(out, episodes=1, video=out / "play.gif").returns) == [8]


@pytest.mark.parametrize("name", ["gymnasium", "old gym"])
def test_a_vector_env_gives_the_masks_in_its_info(name):
    with pl.VectorEnv(WRAPPED[name], 2, workers=0) as envs:
        _, info = envs.reset(seed=0)
        assert np.array_equal(envs.call("action_masks"), info["action_mask"])
        for _ in range(20):
            *_, info = envs.step(info["action_mask"].argmax(axis=1))
            assert "fault" not in info


def test_a_truncated_episode_keeps_its_last_mask_if_the_env_can_give_one():
    assert first_rows(WRAPPED["masker"], 5)["mask"][0].tolist() == [0, 1, 0, 0]

    class Truncates(MaskMethod):
        def step(self, action):
            obs, reward, is_over, _, info = super().step(action)
            return obs, reward, False, is_over, info

    assert first_rows(Truncates, 8)["mask"].tolist() == [[1, 1, 1, 1], [1, 0, 0, 0]]


class InfoMask(gym.Wrapper):
    def reset(self, **kwargs):
        return self.env.reset(**kwargs)[0], {"action_mask": [0, 1, 1, 0]}


def test_a_choice_must_be_allowed_by_every_mask_that_describes_the_action_space():
    both = first_rows(lambda: InfoMask(Masker(Plain(), lambda env: [1, 1, 0, 0])))
    assert both["mask"].tolist() == [[0, 1, 0, 0]]
    assert first_rows(lambda: InfoMask(Reversed(MaskMethod())))["mask"].tolist() == [[0, 1, 1, 0]]


@pytest.mark.parametrize("outer", [lambda env: env, OldWrapper])
def test_a_wrapper_that_changes_the_actions_needs_its_own_masks(outer):
    with pytest.raises(pl.InputError, match=r"Reversed changes the actions.*Define action_masks"):
        first_rows(lambda: outer(Reversed(MaskMethod())))


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        ([1, 0], "has 2 entries, but the action space has 4"),
        ([0, 0, 0, 0], "forbids every action"),
        ([0, -np.inf, 0, 0], "holds negative numbers"),
        ([1, np.nan, 0, 0], "holds NaN"),
        (["up", "down", "", ""], r"is \['up'"),
        ([1, [1, 0], 0], r"is \[1, \["),
        (None, "returned None"),
    ],
)
def test_a_malformed_mask_is_named(mask, words):
    with pytest.raises(pl.InputError, match=rf"action_masks\(\) {words}"):
        first_rows(lambda: Masker(Plain(), lambda env: mask))

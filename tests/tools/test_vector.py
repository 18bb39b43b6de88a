"""The supervised pool as a Gymnasium vector env."""

import gc

import gymnasium as gym
import helpers
import numpy as np
import psutil
import pytest
import toys
from gymnasium.utils.env_checker import data_equivalence

import paceline as pl


def precise():
    """Its observations do not fit in float32."""
    space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    env = toys.Match("mixed")
    return gym.wrappers.TransformObservation(env, lambda x: np.float64(x) / 3 + 1e9, space)


def blackjack():
    return gym.make("Blackjack-v1")


@pytest.mark.slow
@pytest.mark.parametrize("make", [precise, toys.Masked, blackjack])
@pytest.mark.parametrize("workers", [0, 2])
def test_it_gives_exactly_what_gymnasiums_own_does(make, workers):
    theirs = gym.vector.SyncVectorEnv([make] * 3)
    with pl.VectorEnv(make, 3, workers=workers) as ours:
        assert isinstance(ours, gym.vector.VectorEnv)
        assert ours.action_space == theirs.action_space
        assert data_equivalence(ours.reset(seed=4), theirs.reset(seed=4), exact=True)
        theirs.action_space.seed(0)
        for _ in range(25):
            actions = theirs.action_space.sample() if make is not toys.Masked else np.zeros(3, int)
            assert data_equivalence(ours.step(actions), theirs.step(actions), exact=True)
        some = [{"reset_mask": np.array([False, True, False])} for _ in range(2)]
        assert data_equivalence(ours.reset(options=some[0]), theirs.reset(options=some[1]))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["sleep", "raise", "segfault", "nan"])
def test_a_fault_truncates_the_episode_and_play_goes_on(how, tmp_path):
    kwargs = {"how": how, "at": 3, "marker": str(tmp_path / "marker")}
    with pl.VectorEnv(toys.Faulty, 2, workers=2, env_kwargs=kwargs, step_timeout=1) as envs:
        envs.reset(seed=0)
        results = [envs.step([0, 0]) for _ in range(5)]
    _, rewards, terminated, truncated, info = results[2]
    (lost,) = np.flatnonzero(truncated)
    assert (rewards[lost], terminated.any()) == (0, False)
    assert f"Env {lost}, in step" in info["fault"][lost]
    assert [obs[lost, 0] for obs, *_ in results] == [1, 2, 2, 0, 1]
    assert [obs[1 - lost, 0] for obs, *_ in results] == [1, 2, 3, 4, 5]


@pytest.mark.slow
def test_attributes_calls_and_wrappers_work():
    with pl.VectorEnv(toys.Match, 2) as envs:
        envs.reset(seed=0)
        envs.set_attr("pay", [0, 5])
        assert envs.get_attr("pay") == (0, 5)
        signs = envs.get_attr("sign")
        assert envs.call("score", action=signs[1])[1] == 1
        with pytest.raises(pl.InputError, match="AttributeError"):
            envs.call("nothing")
        counted = gym.wrappers.vector.RecordEpisodeStatistics(envs)
        counted.reset()
        infos = [counted.step(np.array(envs.get_attr("sign")))[-1] for _ in range(10)]
    assert infos[-1]["episode"]["r"].tolist() == [0, 50]
    with pytest.raises(pl.InputError, match="closed"):
        envs.reset()


@pytest.mark.slow
def test_an_env_that_always_fails_stops_it_and_a_dropped_one_leaves_nothing():
    before = psutil.Process().children()
    envs = pl.VectorEnv(toys.Faulty, env_kwargs={"how": "raise"}, retry_time=0.1)
    with pytest.raises(pl.RunError, match="gearbox"):  # noqa: PT012
        for _ in range(1000):
            envs.step([0])
    pl.VectorEnv(toys.Match, 2).reset()
    gc.collect()
    helpers.wait_until(lambda: psutil.Process().children() == before, seconds=10)


@pytest.mark.slow
def test_it_needs_no_jax():
    script = "import paceline, sys; paceline.VectorEnv('CartPole-v1'); print('jax' in sys.modules)"
    assert helpers.run_python("-c", script).strip() == "False"


def test_it_takes_an_env_with_the_api_and_the_spaces_of_old_gym():
    def old(name, **attributes):
        return type(name, (), attributes)()

    class Old(toys.OldApi):
        bounds = {"low": np.float32([-9, -9]), "high": np.float32([999, 9])}  # noqa: RUF012
        observation_space = old("Box", shape=(2,), dtype=np.float32, **bounds)
        action_space = old("Discrete", n=2, shape=(), dtype=np.int64)

    with pl.VectorEnv(Old, 2, workers=0) as envs:
        assert envs.reset(seed=3)[0].tolist() == [[3, 0], [4, 0]]
        steps = [envs.step(envs.action_space.sample()) for _ in range(5)]
        assert envs.single_action_space == gym.spaces.Discrete(2)
    assert [x.tolist() for x in steps[-1][2:4]] == [[False, False], [True, True]]

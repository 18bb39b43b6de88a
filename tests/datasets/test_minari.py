"""Datasets that Minari's own collector wrote."""

import json
import sys

import gymnasium as gym
import minari
import numpy as np
import pytest

import paceline as pl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # About a dataset's author and such.


@pytest.fixture
def collect(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def collect(env, data_format="hdf5", **spaces):
        collector = minari.DataCollector(env, data_format=data_format, **spaces)
        env.action_space.seed(0)
        for seed in range(3):
            collector.reset(seed=seed)
            while not any(collector.step(env.action_space.sample())[2:4]):
                pass
        return collector.create_dataset("mine/play-v0"), tmp_path / "mine" / "play-v0"

    return collect


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1"])
def test_every_step_is_read(collect, env_id, data_format):
    dataset, folder = collect(env := gym.make(env_id), data_format)
    recording = pl.read_episodes(folder, env.observation_space, env.action_space)
    assert recording.steps == dataset.total_steps
    assert recording.returns == pytest.approx([episode.rewards.sum() for episode in dataset])
    first = dataset[0]
    rows, actions = (x[: len(first) + 1] for x in (recording.rows, recording.actions))
    if env_id == "Blackjack-v1":
        np.testing.assert_array_equal(rows["obs.0"], first.observations[0])
    else:
        np.testing.assert_array_equal(rows["obs"], first.observations)
    if env_id == "Pendulum-v1":
        np.testing.assert_allclose(2 * actions["continuous"][1:], first.actions, 1e-6)
    else:
        np.testing.assert_array_equal(actions["discrete"][1:, 0], first.actions)
    assert rows["status"][-1] == (3 if env_id == "Pendulum-v1" else 2)


def test_any_path_into_the_dataset_will_do(collect):
    dataset, folder = collect(gym.make("CartPole-v1"))
    for path in folder / "data", folder / "data/main_data.hdf5", folder / "data/metadata.json":
        assert pl.read_episodes(path).steps == dataset.total_steps
    for path in folder.parent, "mine/play-v0":
        with pytest.raises(pl.InputError, match="folder of one Minari dataset"):
            pl.read_episodes(path)
    (folder / "data/metadata.json").unlink()
    with pytest.raises(pl.InputError, match="is incomplete"):
        pl.read_episodes(folder)


def test_episode_files_are_read_beside_a_data_folder_that_is_not_minaris(tmp_path):
    step = {"obs": [[0.5]], "new_obs": [[0.5]], "actions": [0], "rewards": [1], "dones": [True]}
    (tmp_path / "steps.json").write_text(json.dumps(step))
    (tmp_path / "data").mkdir()
    (tmp_path / "data/metadata.json").write_text("{}")
    assert pl.read_episodes(tmp_path).steps == 1


@pytest.mark.slow
def test_iql_trains_on_a_goal_envs_dataset(collect):
    _, folder = collect(gym.make("gymnasium_robotics:PointMaze_UMaze-v3", max_episode_steps=20))
    run = pl.train("PointMaze_UMaze-v3", "iql", demos=folder, her=True, steps=64, progress=False)
    assert run.summary["updates"] == 64


def test_a_damaged_dataset_is_refused_with_the_cause(collect, monkeypatch):
    _, folder = collect(gym.make("CartPole-v1"))
    path = folder / "data/metadata.json"
    whole = json.loads(path.read_text())
    for change, message in [
        ({"total_steps": 3}, "more steps than metadata.json says"),
        ({"total_steps": 10**12}, "over the limit"),
        ({"action_space": None}, "lacks the observation_space or the action_space"),
        ({"total_episodes": 9}, "Cannot read the Minari dataset"),
    ]:
        path.write_text(json.dumps({k: x for k, x in (whole | change).items() if x is not None}))
        with pytest.raises(pl.InputError, match=message):
            pl.read_episodes(folder)
    path.write_text(json.dumps(whole))
    (folder / "data/main_data.hdf5").write_bytes(
        (folder / "data/main_data.hdf5").read_bytes()[:999]
    )
    with pytest.raises(pl.InputError, match="truncated file"):
        pl.read_episodes(folder)
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(pl.InputError, match="the extra minari"):
        pl.read_episodes(folder)

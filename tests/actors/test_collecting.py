"""The step format, beyond one agent that decides at every step."""

import helpers
import numpy as np
import pytest
import toys

from paceline.actors.collector import LocalCollector
from paceline.actors.episodes import EpisodeTracker
from paceline.actors.policy_snapshot import PolicySnapshot
from paceline.core.policy import Decision, StateSize
from paceline.core.rows import Status
from paceline.replay.buffer import Buffer
from paceline.supervision.threads import WatchedThread


def runner_policy(obs, mask, memory, keys, deterministic):
    """Its memory counts its decisions in the episode."""
    count = len(keys)
    assert count == 6  # Always the full block: two envs of three slots.
    return Decision(np.zeros((count, 0)), keys[:, :1] % 5, np.zeros(count), memory + 1)


def judge_policy(obs, mask, memory, keys, deterministic):
    count = len(keys)
    return Decision(np.full((count, 1), 0.5), np.zeros((count, 0)), np.zeros(count), memory)


def collect(workers):
    thread = WatchedThread("test", print)
    with helpers.pool_of(toys.Crowd, envs=2, workers=workers) as pool:
        snapshot = PolicySnapshot({"runner": runner_policy, "judge": judge_policy})
        sizes = {"runner": StateSize(memory=1), "judge": StateSize()}
        collector = LocalCollector(pool, sizes, snapshot, 0, thread)
        for _ in range(12):
            collector.play(snapshot)
        assert not pool.events
    thread.close()
    return collector.take_batch().segments, collector.steps


def test_agents_may_come_go_and_take_turns():
    segments, steps = collect(workers=2)
    assert steps == 2 * (12 + 11 + 10 + 6)
    assert set(segments["runner"].rows["team"]) == {2}
    assert segments["judge"].decisions["action"]["continuous"][2:].tolist() == [[0.5]] * 12

    buffer = Buffer(1000)
    buffer.extend(segments["runner"])
    taken = buffer.transitions(buffer.take_new())
    age = taken.obs["obs"][:, 0]
    assert (taken.next_obs["obs"][:, 0] == age + 1).all()
    assert (taken.memory[:, 0] == age).all()  # It starts afresh when a slot is reused.
    assert (taken.terminated == (age == 2)).all()
    assert (taken.reward == np.column_stack([taken.discrete[:, 0], -np.ones(len(age))])).all()
    assert len(set(taken.discrete[:, 0])) == 5
    assert {episode.length for episode in EpisodeTracker().add(segments["runner"].rows)} == {3}


def test_segments_are_the_same_wherever_the_envs_run():
    here, there = collect(workers=0)[0], collect(workers=2)[0]
    for name, segment in here.items():
        assert (segment.rows == there[name].rows).all()
        assert (segment.decisions == there[name].decisions).all()
    with pytest.raises(ValueError, match="read-only"):
        here["runner"].rows["reward"] = 0


def test_an_old_gym_env_works_and_its_time_limit_is_a_truncation():
    with helpers.pool_of(toys.OldApi) as pool:
        first = pool.receive()["agent"]
        for _ in range(5):
            pool.send({"agent": np.zeros(1, pool.description.specs["agent"].action_dtype)})
            rows = pool.receive()["agent"]
    assert rows["status"].tolist() == [Status.TRUNCATED, Status.FIRST]
    assert rows["obs"][:, 1].tolist() == [5, 0]
    assert rows["obs"][0, 0] == first["obs"][0, 0]

"""Workers that act by themselves give what the trainer would have, and lose nothing to a fault."""

import pickle
import time

import equinox as eqx
import gymnasium as gym
import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toys

import paceline as pl
from paceline.actors.collector import LocalCollector
from paceline.actors.policy_snapshot import PolicySnapshot
from paceline.core.noise import as_pairs
from paceline.core.rows import Status
from paceline.replay.buffer import Buffer
from paceline.supervision.threads import WatchedThread
from paceline.worker_rollouts.transcribe import to_numpy_policy


def agent_for(env, algo):
    return algo.build(env.observation_space, env.action_space, steps=1)


@pytest.mark.parametrize(
    ("env", "algo"),
    [
        (toys.Match("mixed"), pl.PPO(hidden=[8], memory=4, activation="silu")),
        (toys.Match("mixed"), pl.SAC(hidden=[8], warmup_steps=0, activation="elu", noise_steps=3)),
        (toys.Match("box"), pl.SAC(hidden=[8])),
        (gym.make("FrozenLake-v1"), pl.DQN(hidden=[8], warmup_steps=0, epsilon=0.5)),
    ],
)
def test_numpy_chooses_as_the_compiled_policy_does(env, algo):
    agent, rng, rows = agent_for(env, algo), np.random.default_rng(0), 64
    env.observation_space.seed(0)
    obs, _, _ = agent._inputs([env.observation_space.sample() for _ in range(rows)], [], None)
    mask = rng.random((rows, sum(agent.spec.branches))) < 0.7
    mask[:, np.cumsum(agent.spec.branches, dtype=int) - 1] = True
    memory = rng.normal(size=(rows, agent.memory)).astype(np.float32)
    inputs = obs, mask, memory, rng.integers(2**32, size=(rows, 2), dtype=np.uint32), False
    numpy_policy = pickle.loads(pickle.dumps(to_numpy_policy(agent.policy(), rows)))
    for ours, compiled in zip(numpy_policy(*inputs), agent.policy()(*inputs), strict=True):
        np.testing.assert_allclose(np.broadcast_to(ours, compiled.shape), compiled, atol=1e-4)


def test_a_users_dense_encoder_runs_in_numpy_too():
    agent = agent_for(toys.Match(), pl.PPO(encoder=eqx.nn.Linear(2, 4, key=jax.random.key(0))))
    inputs = *agent._inputs([[1, 2], [3, -4]], [None] * 2, None), np.ones((2, 2), np.uint32), False
    ours, compiled = to_numpy_policy(agent.policy(), 2)(*inputs), agent.policy()(*inputs)
    np.testing.assert_allclose(ours.log_prob, compiled.log_prob, atol=1e-6)


@pytest.mark.parametrize(
    "encode",
    [
        jnp.sort,
        lambda x: x.astype(jnp.bfloat16) @ jnp.eye(2, dtype=jnp.bfloat16),
        lambda x: (300 * x).astype(jnp.uint8),
        lambda x: x + jax.random.normal(jax.random.key(0)),
    ],
)
def test_what_numpy_would_do_differently_stays_compiled(encode):
    agent = agent_for(toys.Match(), pl.PPO(encoder=eqx.nn.Lambda(encode)))
    assert to_numpy_policy(agent.policy(), 1) is None


def test_a_large_policy_stays_compiled():
    assert to_numpy_policy(agent_for(toys.Match(), pl.PPO(hidden=[512, 512])).policy(), 1) is None


def collect(env, kwargs, algo, workers, lengths, envs=5, **limits):
    agent, thread = agent_for(env(), algo), WatchedThread("test", print)
    snapshot = PolicySnapshot({"agent": to_numpy_policy(agent.policy(), envs)})
    with helpers.pool_of(env, envs, workers, kwargs, **limits) as pool:
        collector = LocalCollector(pool, {"agent": agent.state_size}, snapshot, 0, thread)
        for rounds in lengths:
            collector.play(snapshot, rounds)
    thread.close()
    return collector.take_batch().segments["agent"], collector.steps, pool.events


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "algo"), [(toys.Recall, pl.PPO(memory=4)), (toys.Masked, pl.DQN(noise_steps=4))]
)
def test_the_segment_is_the_same_however_the_rounds_are_grouped(env, algo):
    one_by_one, steps, _ = collect(env, {}, algo, 0, [1] * 40)
    assert (steps, Status.FIRST in one_by_one.rows["status"][5:]) == (200, True)
    for workers, lengths in (0, [40]), (2, [7, 1, 2, 30]):
        segment, *rest = collect(env, {}, algo, workers, lengths)
        assert rest == [200, []]
        assert all((a == b).all() for a, b in zip(segment, one_by_one, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["raise", "nan", "exit", "sleep"])
def test_the_rounds_before_a_fault_are_kept(tmp_path, how):
    kwargs = {"how": how, "at": 14, "marker": str(tmp_path / "marker")}
    segment, steps, events = collect(toys.Faulty, kwargs, pl.PPO(), 1, [19], 1, step_timeout=1)
    assert (steps, len(events)) == (18, 1)
    (buffer := Buffer(100)).extend(segment)
    taken = buffer.transitions(buffer.take_new())
    assert taken.next_obs["obs"][:, 0].tolist() == [*range(1, 11), 1, 2, 3, 1, 2, 3, 4, 5]
    assert (taken.obs["obs"][:, 0] + 1 == taken.next_obs["obs"][:, 0]).all()
    assert (taken.log_prob < 0).all()


class Moody(toys.Faulty):
    """Now and then a step is slow, or gives NaN."""

    def step(self, action):
        obs, *rest = super().step(action)
        luck = self.np_random.random()
        time.sleep(0.12 * (luck < 0.02))
        return obs * np.nan if luck > 0.97 else obs, *rest


@pytest.mark.slow
def test_a_worker_that_falls_behind_catches_up():
    one_by_one, steps, events = collect(Moody, {}, pl.PPO(memory=4), 1, [1] * 60, envs=4)
    assert steps == 240 - len(events) < 240
    segment, _, _ = collect(Moody, {}, pl.PPO(memory=4), 3, [30, 30], envs=4)
    assert all((a == b).all() for a, b in zip(segment, one_by_one, strict=True))


def test_noise_is_kept_for_as_many_steps_as_asked():
    agent = agent_for(toys.Match("box"), pl.SAC(hidden=[8], noise_steps=4))
    changes = np.flatnonzero(np.diff([agent.act([0, 0])[0] for _ in range(20)]))
    assert np.diff(changes).tolist() == [4] * 4
    noise = to_numpy_policy(agent.policy(), 1).noise(as_pairs(np.arange(12, dtype=np.uint64)))
    assert len(np.unique(noise[:, 0])) == 3


@pytest.mark.slow
def test_a_run_acts_in_its_workers_unless_it_is_in_real_time(monkeypatch):
    longest, play = {}, LocalCollector.play

    def noting(self, snapshot, rounds=1):
        longest[pace] = max(longest.get(pace, 0), rounds)
        play(self, snapshot, rounds)

    monkeypatch.setattr(LocalCollector, "play", noting)
    for pace in "serial", "realtime":
        helpers.train(toys.Match, envs=2, steps=2048, pace=pace)
    assert longest["serial"] > longest["realtime"] == 1

"""What TD3, IQL and PPO's `target_kl` do in a whole update."""

import gymnasium as gym
import helpers
import numpy as np
import onnx_models
import pytest
import toys
from gymnasium import spaces

import paceline as pl
from paceline.core.rows import blank_segment

BOX = spaces.Box(-1, 1, (2,))


def changed_parts(agent, buffer):
    before = agent.arrays()
    agent.learn(buffer, updates=1)
    moved = (key for key, x in agent.arrays().items() if not np.array_equal(x, before[key]))
    return {"/".join(key.split("/")[:2]) for key in moved if key.startswith(("weights", "target"))}


def test_td3_moves_its_actor_and_targets_at_every_second_step():
    agent, buffer = pl.TD3(hidden=[8], batch_size=8).build(BOX, BOX), pl.Buffer(99)
    buffer.extend(blank_segment(agent.spec, 0, 20))
    everything = {"weights/critics", "weights/actor", "target/critics", "target/actor"}
    for _ in range(2):
        assert changed_parts(agent, buffer) == {"weights/critics"}
        assert changed_parts(agent, buffer) == everything


def first_losses(kind, weights, **settings):
    """For linear networks with these weights and otherwise zeros, on one step that pays 1."""
    line, buffer = spaces.Box(-1, 1, (1,)), pl.Buffer(9)
    settings |= {"hidden": [], "gamma": 0.5, "normalize": False, "normalize_rewards": False}
    agent = kind(**settings).build(line, line)
    arrays = agent.arrays()
    zeros = {key: 0 * x for key, x in arrays.items() if key.startswith(("weights", "target"))}
    agent.restore(arrays | zeros | {key: zeros[key] + np.float32(x) for key, x in weights.items()})
    buffer.add(np.zeros(1), np.full(1, 0.5), 1, np.zeros(1), False)
    return agent.learn(buffer, updates=1)


def test_td3s_target_is_the_lower_target_critic_at_the_target_actors_action():
    weights = {
        "target/actor/body/layers/0/bias": np.arctanh(0.5),
        "target/critics/twins/0/layers/0/weight": 4,  # So its value is 4 * 0.5.
        "target/critics/twins/1/layers/0/bias": 7,
    }
    losses = first_losses(pl.TD3, weights, target_noise=0)
    assert losses["value_loss"] == pytest.approx((1 + 0.5 * 2) ** 2)


def test_iqls_critics_learn_from_its_value_and_the_rest_from_the_lower_target_critic():
    weights = {
        "weights/value/layers/0/bias": 1,
        "target/twins/0/layers/0/bias": 5,
        "target/twins/1/layers/0/bias": 3,  # So the advantage is 2.
    }
    losses = first_losses(pl.IQL, weights, advantage_scale=0.5)
    assert losses["q_loss"] == pytest.approx((1 + 0.5 * 1) ** 2)
    assert losses["value_loss"] == pytest.approx(0.7 * 2**2)
    assert losses["policy_loss"] == pytest.approx(np.exp(0.5 * 2) * 0.5**2)


def test_td3_explores_with_the_noise_that_is_set():
    agent = pl.TD3(hidden=[8], warmup_steps=0, action_noise=0.1).build(BOX, BOX)
    obs = np.zeros((1000, 2))
    assert agent.act_batch(obs).std() == pytest.approx(0.1, rel=0.1)
    agent.set(action_noise=0)
    assert (agent.act_batch(obs) == agent.act_batch(obs, deterministic=True)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "more"), [("td3", {}), ("sac", {"quantiles": 5}), ("dqn", {"quantiles": 5})]
)
def test_it_repeats_resumes_and_exports(algo, more, out, tmp_path):
    env = "CartPole-v1" if algo == "dqn" else "Pendulum-v1"
    runs = [helpers.train(env, algo, workers=n, envs=2, out=out / str(n), **more) for n in (0, 2)]
    assert runs[0].summary["weights_sha256"] == runs[1].summary["weights_sha256"]
    assert pl.train(out=out / "0", resume=True, steps=320, progress=False).agent.steps == 320
    assert "action" in onnx_models.signature(pl.export(out / "0", tmp_path / "a.onnx"))


def test_target_kl_ends_updates_early_and_is_live():
    settings = {"epochs": 20, "lr": 0.01, "steps": 512, "report_every": 128, "workers": 0}
    with helpers.trainer(toys.Match, target_kl=0.002, **settings) as trainer:
        reports = iter(trainer)
        limited = next(reports).metrics
        trainer.set(target_kl=100)
        *_, before, free = (report.metrics for report in reports)
    assert 2 <= limited["updates"] < 40
    assert limited["approx_kl"] < 0.003 < free["approx_kl"]
    assert free["updates"] - before["updates"] == 80


class Fork(gym.Env):
    """Two choices in a row. Only going right twice pays 1. Going left first pays 0.3."""

    observation_space = spaces.Discrete(2)

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(-1, 1, ()) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return 0, {}

    def step(self, action):
        is_right, self.place = bool(action > 0), self.place + 1
        reward = 0.3 * (not is_right) if self.place == 1 else float(is_right)
        return 1, reward, self.place == 2 or not is_right, False, {}


@pytest.mark.slow
@pytest.mark.parametrize("continuous", [False, True])
def test_iql_finds_the_good_choices_that_the_recorded_player_seldom_made(continuous, tmp_path):
    """Going right first pays 0.25 on average, so the recorded policy's own values would not do."""
    env, rng, path = Fork(continuous), np.random.default_rng(0), tmp_path / "mixed.episodes"
    with pl.EpisodeWriter(path, env.observation_space, env.action_space) as writer:
        for _ in range(600):
            (obs, _), terminated = env.reset(), False
            while not terminated:
                is_right = rng.random() < 0.25
                action = np.float32(is_right - 0.5) if continuous else int(is_right)
                next_obs, reward, terminated, _, _ = env.step(action)
                writer.add(obs, action, reward, obs := next_obs, terminated)
    options = {"env_kwargs": {"continuous": continuous}, "demos": path, "steps": 2000}
    options |= {"hidden": [16], "lr": 5e-3, "workers": 0, "progress": False}
    scores = [
        pl.evaluate(pl.train(Fork, algo, **options), episodes=1).return_mean
        for algo in (pl.IQL(expectile=0.9), pl.IQL(expectile=0.5), pl.BC())
    ]
    assert scores == pytest.approx([1, 0.3, 0.3])
    pl.train(Fork, pl.IQL(expectile=0.9), out=tmp_path / "iql", **options)
    start = {"initialize_from": tmp_path / "iql", "env_kwargs": options["env_kwargs"], "lr": 0}
    tuned = helpers.train(Fork, activation="relu", **start)
    assert pl.evaluate(tuned, episodes=1).return_mean == 1


@pytest.mark.parametrize(
    ("env", "algo", "message"),
    [
        ("CartPole-v1", pl.TD3(), "TD3 needs continuous actions"),
        ("Pendulum-v1", pl.IQL(), "IQL needs demonstrations"),
    ],
)
def test_bad_input_is_refused_with_the_fix(env, algo, message):
    with pytest.raises(pl.InputError, match=message):
        pl.train(env, algo, workers=0)

"""The reward scale of on-policy algorithms, and the initial weights of reward models."""

import equinox as eqx
import gymnasium as gym
import jax
import numpy as np
import pytest

import paceline as pl
from paceline.core.rows import Segment, Status
from paceline.core.specs import Spec

SPEC = Spec.from_spaces(gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2))
SMALL = {"hidden": [16], "rollout_steps": 64, "batch_size": 64, "epochs": 1}
ROUNDS, ENVS = 128, 4


def experience():
    """Rows, [ROUNDS, ENVS], in episodes of many lengths and with rewards of both signs."""
    rng = np.random.default_rng(0)
    rows = np.zeros((ROUNDS, ENVS), SPEC.row_dtype)
    rows["env"], rows["mask"] = np.arange(ENVS), True
    rows["obs"], rows["reward"] = rng.normal(0, 1, (2, ROUNDS, ENVS, 1)) + 0.3
    for at in range(1, ROUNDS):
        status = rng.choice([1, 2, 3, 4], ENVS, p=[0.955, 0.015, 0.015, 0.015])
        rows["status"][at] = np.where(rows["status"][at - 1] > Status.MIDDLE, Status.FIRST, status)
    return rows


def scale_after(algorithm, rounds_per_update, reload_from=None):
    agent, buffer, rows = algorithm.resolved(1000).create(SPEC, 0), pl.Buffer(10_000), experience()
    decisions = np.zeros(rows.shape, SPEC.decision_dtype(0))
    decisions["round"], decisions["log_prob"] = np.arange(ROUNDS)[:, None], np.log(0.5)
    for start in range(0, ROUNDS, rounds_per_update):
        part = slice(start, start + rounds_per_update)
        buffer.extend(Segment(rows[part].ravel(), decisions[part].ravel()))
        list(agent.update(buffer, 1))
        if reload_from and start == ROUNDS // 2:
            agent.save(reload_from)
            agent = pl.load(reload_from)
    return agent.normalizer.reward_scale


@pytest.mark.slow
def test_the_scale_is_that_of_whole_returns_wherever_rollouts_end(tmp_path):
    returns = []
    for chain in experience().T:
        later = 0.0
        for row in chain[::-1]:
            is_step = Status.FIRST < row["status"] < Status.LOST
            later = float(row["reward"][0]) + 0.99 * later if is_step else 0.0
            returns += [later] * int(is_step)
    expected, ppo = np.sqrt(np.mean(np.square(returns))), pl.PPO(**SMALL)
    for rounds in (2, 7, ROUNDS):
        assert scale_after(ppo, rounds) == pytest.approx([expected], rel=1e-5)
    assert scale_after(ppo, 4, tmp_path / "agent.safetensors") == scale_after(ppo, 4)


FIXED_RND = {"rnd": 0.5, "rnd_gamma": 0.9, "rnd_lr": 0, "rnd_hidden": [8], "normalize": False}


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm",
    [
        pl.A2C(**SMALL),
        pl.IMPALA(**SMALL),
        pl.POCA(**SMALL),
        pl.PPO(**SMALL, **FIXED_RND),
        pl.PPO(**SMALL, **FIXED_RND, normalize_rewards="together"),
    ],
    ids=["a2c", "impala", "poca", "streams", "together"],
)
def test_every_algorithm_and_stream_shares_that(algorithm):
    assert scale_after(algorithm, 4) == pytest.approx(scale_after(algorithm, ROUNDS), rel=1e-4)


class Encoder(eqx.Module):
    layer: eqx.nn.Linear

    def __init__(self, space, key):
        self.layer = eqx.nn.Linear(int(np.prod(space.shape)), 4, key=key)

    def __call__(self, obs):
        return self.layer(jax.numpy.ravel(obs))


@pytest.mark.parametrize("encoder", [None, Encoder])
def test_rnds_target_and_predictor_start_from_different_encoders(encoder):
    spec = Spec.from_spaces(gym.spaces.Box(0, 255, (36, 36, 1), np.uint8), gym.spaces.Discrete(2))
    arrays = pl.PPO(**SMALL, rnd=1, encoder=encoder).create(spec, 0).arrays()
    weights = [key for key, x in arrays.items() if "weights/encoders/0" in key and x.ndim > 1]
    assert weights
    for key in weights:
        assert not np.array_equal(arrays[key], arrays[key.replace("encoders/0", "encoders/1")])

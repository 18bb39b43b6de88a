"""DreamerV3: its maths against numbers worked by hand, its replay, and the agent as a whole."""

import math

import gymnasium as gym
import helpers
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import paceline as pl
from paceline.algos.dreamerv3 import losses, maths, predictions
from paceline.algos.dreamerv3.layers import BlockLinear
from paceline.algos.dreamerv3.sizes import SIZES
from paceline.config.resolving import resolve
from paceline.core.rows import Segment, Status
from paceline.core.specs import Spec
from paceline.replay import sequences

BINS = np.float32([-10, -1, 0, 1, 10])


def test_symlog():
    assert_allclose(maths.symlog(np.array([1 - math.e, 0, math.e**2 - 1])), [-1, 0, 2], 1e-6)
    assert_allclose(maths.symlog(maths.BINS), np.linspace(-20, 20, 255), atol=1e-5)


def test_two_hot_splits_a_value_between_its_neighbours():
    weights = maths.two_hot(np.float32([0.25, -7, 1, 99]), BINS)
    expected = [[0, 0, 0.75, 0.25, 0], [2 / 3, 1 / 3, 0, 0, 0], [0, 0, 0, 1, 0], [0, 0, 0, 0, 1]]
    assert_allclose(weights, expected, atol=1e-6)


@pytest.mark.slow
def test_the_prediction_is_the_mean_bin_and_starts_at_exactly_zero():
    assert_allclose(maths.bin_mean(jnp.log(jnp.array([1, 2, 2, 1, 4])), BINS), 2.9, 1e-6)
    assert maths.bin_mean(jnp.zeros(255)) == 0
    values = np.float32([-12345, 0.3, 77])
    assert_allclose(maths.bin_mean(jnp.log(maths.two_hot(values) + 1e-30)), values, 1e-4)


@pytest.mark.slow
def test_lambda_returns():
    reward, discount, value = jnp.array([[1.0, 2, 3], [0.5, 0, 0.5], [10, 20, 30]])[..., None]
    # Last: 3 + 0.5 * 30. Then an ending: 2. First: 1 + 0.5 * (0.75 * 10 + 0.25 * 2).
    assert_allclose(maths.lambda_returns(reward, discount, value, 0.25).ravel(), [5, 2, 18])


def test_the_kl_terms_are_summed_floored_and_each_move_one_side():
    posterior = jnp.array([[[0.9, 0.9], [0.1, 0.1]], [[0.6, 0.5], [0.4, 0.5]]])
    prior = jnp.array([[[0.1, 0.1], [0.9, 0.9]], [[0.5, 0.5], [0.5, 0.5]]])
    assert_allclose(maths.kl_terms(posterior, prior), [[2 * 0.8 * math.log(9), 1]] * 2, 1e-6)
    for term in 0, 1:
        gradients = jax.grad(lambda x, at=term: maths.kl_terms(*x)[at].sum())((posterior, prior))
        assert [[bool(x.any()) for x in side] for side in gradients] == [
            [term == 1, 0],
            [term == 0, 0],
        ]


def test_samples_follow_the_mixed_probabilities_and_pass_gradients_straight_through():
    probs = maths.unimix_probs(
        jnp.broadcast_to(jnp.array([math.log(3), 0, -99])[:, None], (3, 20_000))
    )
    assert_allclose(probs[:, 0], np.array([0.7425, 0.2475, 0]) + 0.01 / 3, 1e-5)
    uniform = np.random.default_rng(0).random(probs.shape, np.float32)
    assert_allclose(maths.sample_one_hot(probs, uniform).mean(axis=1), probs[:, 0], atol=0.01)
    assert (jax.grad(lambda x: maths.sample_one_hot(x, uniform).sum())(probs) == 1).all()


def test_the_return_range_and_the_optimiser():
    assert_allclose(maths.return_range(jnp.array([0, 1]), jnp.arange(101.0)), [0.05, 1.94], 1e-5)
    assert_allclose(
        maths.clip_adaptively(jnp.array([30.0, 40]), jnp.array([0.0, 10])), [1.8, 2.4], 1e-6
    )
    weights, laprop = jnp.array([100.0, 100]), maths.laprop({"lr": 1, "lr_warmup": 1})
    updates, state = laprop.update(jnp.array([2, -0.1]), laprop.init(weights), weights)
    moved = optax.apply_updates(weights, updates)
    assert_allclose(moved, [99, 101], 1e-5)
    # The scale is about 2 ** -0.5 of the first gradient's, and the momentum 0.09 / 0.19 of 1.
    moved += laprop.update(jnp.array([0, 0.1]), state, moved)[0]
    assert_allclose(moved, [99 - 9 / 19, 101 + 9 / 19 - 10 / 19], 1e-5)


@pytest.mark.parametrize("size", [2, 200])
def test_a_block_reads_its_own_inputs_and_the_shared_ones(size):
    layer = BlockLinear(np.random.default_rng(0), 2, size, 3, shared=1)
    own = np.arange(2 * size, dtype=np.float32)[None] / size
    blocks = [own[0, :size] @ layer.weight[0], own[0, size:] @ layer.weight[1]]
    expected = np.concatenate(blocks) + 5 * layer.shared_weight[0]
    for rows in 1, 8:  # Which take different routes.
        answers = layer(own.repeat(rows, 0), np.full((rows, 1), 5, np.float32))
        assert_allclose(answers, [expected] * rows, 1e-4)


def test_sequences_cross_episodes_but_never_a_fault_or_another_env():
    spec = Spec.from_spaces(gym.spaces.Discrete(99), gym.spaces.Discrete(2))
    rows, buffer = np.zeros(10, spec.row_dtype), pl.Buffer(99)
    rows["env"], rows["obs"] = [0, 1] * 5, [0, 10, 1, 11, 2, 98, 3, 20, 4, 21]
    rows["status"] = [0, 0, 1, 1, Status.TERMINATED, Status.LOST, 0, 0, 1, 1]
    buffer.extend(Segment(rows, np.zeros(10, spec.decision_dtype(0))))
    ids, jumps = sequences.sample_rows(buffer, np.random.default_rng(0), 200, 4)
    batch = sequences.read_sequences(buffer, ids, jumps)
    obs = batch.obs["obs"]
    assert set(obs.ravel()) == set(rows["obs"]) - {98}
    assert (np.diff(obs, axis=0)[~jumps[1:]] == 1).all()
    assert set(obs[1:][batch.restarts[1:] & ~jumps[1:]]) == {3}
    assert np.array_equal(batch.terminated, obs == 2)


def test_sizes_and_the_papers_preset():
    assert (pl.DreamerV3(size="xs").size, SIZES["12M"].recurrent) == ("XS", 2048)
    paper = resolve("CartPole-v1", "dreamerv3", {"preset": "paper", "size": "1m"}).algorithm
    assert (paper.size, paper.lr, paper.cadence().updates_per_step) == ("1M", 4e-5, 32 / 1024)
    assert pl.DreamerV3(size="XS").resolved(100).lr == pl.Schedule(
        start=2.5e-4, end=2.5e-5, steps=100
    )
    with pytest.raises(pl.InputError, match="size should be one of"):
        pl.DreamerV3(size="XXS")


class Lamps(gym.Env):
    """Each action moves a light one way round a ring of four. The third place pays.

    The second part of the action should be high, and choice 2 is never allowed.
    """

    observation_space = gym.spaces.Dict(
        camera=gym.spaces.Box(0, 255, (5, 5, 1), np.uint8),
        place=gym.spaces.Discrete(4),
        level=gym.spaces.Box(0, 30, (1,)),
    )
    action_space = gym.spaces.Tuple([gym.spaces.Discrete(3), gym.spaces.Box(0, 2, (1,))])
    INFO = {"action_mask": [1, 1, 0]}  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = int(self.np_random.integers(4)), 0
        return self.observe(), self.INFO

    def step(self, action):
        assert action in self.action_space
        self.place, self.time = (self.place + (-1, 1)[action[0]]) % 4, self.time + 1
        return self.observe(), float(self.place == 2), False, self.time == 20, self.INFO

    def observe(self):
        camera = np.zeros((5, 5, 1), np.uint8)
        camera[:, self.place] = 255
        return {"camera": camera, "place": self.place, "level": np.float32([10 * self.place])}


SMALL = {"batch_size": 4, "batch_length": 8, "horizon": 3, "warmup_steps": 256, "lr": 3e-3}
SMALL |= {"training_ratio": 16, "gamma": 0.5, "lr_warmup": 10}
# With the defaults, the actor settles on circling the ring for about one seed in three.
SMALL |= {"entropy_coef": 0.05, "reward_loss_coef": 1}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("dreamer")
    return pl.train(Lamps, pl.DreamerV3(**SMALL), steps=1500, envs=2, out=out, progress=False)


def played_by_hand(agent, steps):
    env, buffer, rng = Lamps(), pl.Buffer(1000), np.random.default_rng(0)
    for step in range(steps):
        if not step % 20:
            obs, _ = env.reset(seed=step)
        action = int(rng.integers(2)), np.float32([1])
        next_obs, reward, terminated, truncated, _ = env.step(action)
        masks = dict.fromkeys(("mask", "next_mask"), Lamps.INFO["action_mask"])
        buffer.add(obs, action, reward, next_obs, terminated, truncated, **masks)
        obs = next_obs
    buffer.attach(agent)
    return buffer


@pytest.mark.xdist_group("dreamer")
class TestATrainedAgent:
    @pytest.mark.slow
    def test_its_predictions_come_true(self, trained):
        agent, rng = trained.agent, np.random.default_rng(0)
        shape = 1, 64, predictions.LENGTH
        batch = jax.tree.map(
            lambda x: x[0], agent._sample(played_by_hand(agent, 400), rng, shape)[1]
        )
        seen = predictions.forecast(agent.state.weights, agent.normalizer.features, batch)
        assert (~batch.restarts[predictions.CONTEXT_STEPS :]).mean() > 0.8
        for truth, prediction in seen.values():
            assert (
                np.abs(prediction - truth)[predictions.CONTEXT_STEPS :].mean()
                < 0.1 * np.std(truth) + 0.03
            )

    @pytest.mark.slow
    def test_it_plays_well_and_imagines_only_allowed_actions(self, trained):
        assert pl.evaluate(trained, workers=0).return_mean >= 10
        networks, (obs, _) = trained.agent.state.weights, Lamps().reset(seed=0)
        state, mask = trained.agent._encode(obs, None, Lamps.INFO["action_mask"])
        trajectory, _ = losses.imagine(networks, state, mask, np.zeros(2, np.uint32), 3)
        assert np.asarray(trajectory.mask).reshape(3, 3).tolist() == [[True, True, False]] * 3

    @pytest.mark.slow
    def test_its_images_are_logged(self, trained):
        tags = EventAccumulator(str(trained.out)).Reload().Tags()["images"]
        assert sorted(tags) == [
            f"prediction/{x}" for x in ("obs.camera", "obs.level", "obs.place", "reward")
        ]
        sheet = np.asarray(Image.open(trained.out / "pictures" / "prediction_obs.camera.png"))
        truth, prediction = sheet.reshape(predictions.EXAMPLES, 2, -1).swapaxes(0, 1).astype(float)
        assert np.abs(truth - prediction).mean() < 0.2 * truth.std()

    @pytest.mark.slow
    def test_it_exports_and_learns_by_hand(self, trained, tmp_path):
        agent = pl.load(trained.out)
        assert pl.export(agent, tmp_path / "a.onnx", sample=True).exists()
        buffer = played_by_hand(agent, 320)
        assert agent.learn(buffer)["updates"] == (320 - 256) / 2
        with pl.RunLog(tmp_path / "log", agent) as log:
            log.write(agent.steps, agent.pictures(buffer))
        assert len(list((tmp_path / "log" / "pictures").iterdir())) == 4

    @pytest.mark.slow
    def test_it_repeats_resumes_and_compiles_only_once(self, trained, out):
        def run(**options):
            return pl.train(Lamps, "dreamerv3", envs=2, progress=False, **SMALL, **options).summary

        with helpers.compilations() as compiled:
            first, second = run(steps=320, workers=0), run(steps=320, workers=2, out=out)
            assert run(steps=384, out=out, resume=True)["updates"] == 64
        assert first["weights_sha256"] == second["weights_sha256"]
        assert not compiled

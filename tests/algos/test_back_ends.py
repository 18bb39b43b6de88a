"""The layers' CPU forms, and those for other back ends. Both are run on the CPU here."""

import re

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import paceline as pl
from paceline.nets import runtime
from paceline.nets.encoders import convolution
from paceline.nets.encoders.cnns import max_pool
from paceline.nets.encoders.convolution import Convolution
from paceline.nets.layers import Dense
from paceline.nets.products import precision
from paceline.training.forecast import precision_advice
from paceline.worker_rollouts.transcribe import to_numpy_policy

RNG = np.random.default_rng(0)


def test_the_cpu_is_recognised_however_it_was_chosen():
    for device in "cpu", jax.devices("cpu")[0]:
        with jax.default_device(device):
            assert runtime.is_on_cpu()
    with jax.default_device("gpu"):
        assert not runtime.is_on_cpu()


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (Dense(RNG, 3, 5, 1.0), (2, 4, 3)),
        (Dense(RNG, 5, 3, 1.0), (4, 5)),
        (Convolution(Dense(RNG, 3 * 3 * 2, 5, 1.0), 3, 1), (2, 6, 7, 2)),
        (Convolution(Dense(RNG, 8 * 8 * 3, 5, 1.0), 8, 4), (2, 15, 21, 3)),
        (Convolution(Dense(RNG, 4 * 4 * 2, 3, 1.0), 4, 2), (6, 9, 8, 2)),
        (Convolution(Dense(RNG, 3 * 3 * 16, 2, 1.0), 3, 1), (6, 4, 6, 16)),
    ],
)
def test_both_forms_give_the_same_values_and_gradients(layer, shape, monkeypatch):
    x = np.random.default_rng(1).normal(size=shape).astype(np.float32)
    monkeypatch.setattr(convolution, "_CHUNK_BYTES", 2000)  # So that there are several.

    def run(is_on_cpu):
        monkeypatch.setattr(runtime, "is_on_cpu", lambda: is_on_cpu)
        gradients = jax.grad(lambda layer, x: jnp.sum(jnp.sin(layer(x))), argnums=(0, 1))
        traced = jax.jit(lambda *args: (args[0](args[1]), gradients(*args))).trace(layer, x)
        text = str(traced.jaxpr)
        assert ("optimization_barrier" in text) == is_on_cpu
        return jax.tree.leaves(traced.lower().compile()(layer, x))

    for on_cpu, elsewhere in zip(run(True), run(False), strict=True):
        np.testing.assert_allclose(on_cpu, elsewhere, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("is_on_cpu", [True, False])
def test_bfloat16_rounds_the_operands_and_sums_in_float32(is_on_cpu, monkeypatch):
    monkeypatch.setattr(runtime, "is_on_cpu", lambda: is_on_cpu)
    # 1 + 2**-10 rounds to 1. A sum in bfloat16 would stop growing at 256.
    x, layer = np.full((2, 301), 1 + 2**-10, np.float32), Dense(RNG, 301, 3, 0.0)
    layer = jax.tree.map(lambda w: w + (w.ndim == 2), layer)
    forward = jax.jit(lambda layer, x: layer(x))
    with precision("bfloat16"):
        y, gradient = forward(layer, x), jax.grad(lambda layer: layer(x).sum())(layer)
    assert y.dtype == gradient.weight.dtype == np.float32
    assert (y == 301).all()
    assert (gradient.weight == 2).all()
    np.testing.assert_allclose(forward(layer, x), 301 * (1 + 2**-10))


def test_the_cpu_makes_every_wide_product_of_a_gradient_in_bfloat16():
    """XLA silently widens the operands of a product that its bfloat16 kernels do not take."""
    layers, x = [Dense(RNG, 256, 256, 1.0) for _ in range(2)], np.ones((512, 256), np.float32)
    gradient = runtime.jit(jax.grad(lambda layers, x: jnp.sum(layers[1](layers[0](x)) ** 2)))
    with precision("bfloat16"), jax.default_device("cpu"):
        text = gradient.lower(layers, x).compile().as_text()
    operands = [x for x in text.split("\n\n") if "ROOT" in x and " dot(" in x]
    assert len(operands) == 5
    assert all(x.count("= bf16[") == 2 for x in operands)


@pytest.mark.parametrize("algo", ["ppo", helpers.slow("dqn"), helpers.slow("sac")])
def test_a_run_in_bfloat16_repeats_and_keeps_its_precision(algo, out):
    def weights(**options):
        run = helpers.train("CartPole-v1", algo, preset=False, **options)
        assert {x.dtype.name for k, x in run.agent.arrays().items() if "weights" in k} == {
            "float32"
        }
        return run.summary["weights_sha256"]

    rounded = weights(precision="bfloat16", workers=0, out=out)
    assert weights(precision="bfloat16", workers=2) == rounded != weights(workers=0)
    assert pl.load(out).algorithm.precision == "bfloat16"
    with pytest.raises(pl.InputError, match="cannot change precision"):
        pl.train(out=out, resume=True, precision="float32")


@pytest.mark.slow
def test_plan_times_both_precisions():
    plan = pl.plan("Pendulum-v1", pl.SAC(hidden=[16], precision="bfloat16"))
    assert re.search(r"precision=bfloat16 h.*: here learning is \d\.\d\d times", str(plan))


@pytest.mark.parametrize(
    ("chosen", "gain", "verdict"),
    [("float32", 1.6, "would help"), ("float32", 0.7, "would hurt"), ("bfloat16", 0.7, "hurts")],
)
def test_plans_verdict_follows_the_timing(chosen, gain, verdict):
    assert precision_advice(chosen, gain, "").startswith(f"precision=bfloat16 {verdict}:")


@pytest.mark.parametrize("sides", [(6, 7), (5, 4), (1, 2)])
def test_max_pooling_equals_xlas(sides):
    def expected(x):
        return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")

    x = RNG.normal(size=(2, *sides, 3)).astype(np.float32)
    ours, theirs = (
        jax.jit(lambda x, pool=pool: (pool(x), jax.grad(lambda x: jnp.sum(pool(x) ** 2))(x)))(x)
        for pool in (max_pool, expected)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), ours, theirs)


@pytest.mark.slow
def test_the_other_forms_export_and_run_in_workers(monkeypatch, tmp_path):
    monkeypatch.setattr(runtime, "is_on_cpu", lambda: False)
    # No other test has these sizes, so nothing has been traced for them yet.
    ppo, actions = pl.PPO(hidden=[7]), spaces.Discrete(3)
    on_images = ppo.build(spaces.Box(0, 255, (23, 26, 3), np.uint8), actions)
    assert pl.export(on_images, tmp_path / "a.onnx").exists()  # It checks the model's outputs.

    policy = ppo.build(spaces.Box(0, 1, (11,)), actions).policy()
    obs, mask = {"obs": RNG.random((4, 11), np.float32)}, np.ones((4, 3), bool)
    inputs = obs, mask, np.zeros((4, 0), np.float32), np.ones((4, 2), np.uint32), False
    in_numpy = to_numpy_policy(policy, 4)(*inputs)
    np.testing.assert_allclose(in_numpy.log_prob, policy(*inputs).log_prob, atol=1e-5)

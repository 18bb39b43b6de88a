"""The layers' CPU forms, and those for other back ends. Both are run on the CPU here."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import paceline as pl
from paceline.nets import runtime
from paceline.nets.images import Convolution
from paceline.nets.layers import Dense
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
    ],
)
def test_both_forms_give_the_same_values_and_gradients(layer, shape, monkeypatch):
    x = np.random.default_rng(1).normal(size=shape).astype(np.float32)

    def run(is_on_cpu):
        monkeypatch.setattr(runtime, "is_on_cpu", lambda: is_on_cpu)
        gradients = jax.grad(lambda layer, x: jnp.sum(jnp.sin(layer(x))), argnums=(0, 1))
        traced = jax.jit(lambda *args: (args[0](args[1]), gradients(*args))).trace(layer, x)
        text = str(traced.jaxpr)
        assert ("optimization_barrier" in text) == is_on_cpu
        assert ("conv_general" in text) == (isinstance(layer, Convolution) and not is_on_cpu)
        return jax.tree.leaves(traced.lower().compile()(layer, x))

    for on_cpu, elsewhere in zip(run(True), run(False), strict=True):
        np.testing.assert_allclose(on_cpu, elsewhere, rtol=1e-4, atol=1e-5)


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

"""Exported models act as the agent does."""

import equinox as eqx
import helpers
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import parts
import pytest
import toys
from gymnasium import spaces
from onnx_models import run, signature

import paceline as pl
from paceline.tools.export import rules

IMAGE = spaces.Box(0, 255, (2, 20, 20), np.uint8)


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_a_run_is_exported_with_its_normaliser_and_bounds(algo, out, tmp_path):
    kwargs = {"actions": "box", "scale": 1000, "shift": 5e4}
    agent = helpers.train(toys.Match, algo, env_kwargs=kwargs, lr=0.01, out=out).agent
    assert helpers.run("export", out, "--out", tmp_path / "a.onnx").returncode == 0
    obs = np.float32([[49e3, 5e4], [51e3, 52e3], [0, 1e9]])
    actions = run(tmp_path / "a.onnx", obs=obs)["action"]
    np.testing.assert_allclose(actions, agent.act_batch(obs, deterministic=True), rtol=1e-5)
    assert np.ptp(actions) > 0.01


@pytest.mark.parametrize("algo", [pl.PPO, pl.A2C, pl.IMPALA, pl.POCA, pl.DQN, pl.SimpleQ, pl.SAC])
def test_every_algorithm_keeps_its_masks_and_memory(algo, tmp_path):
    agent = algo(hidden=[8], memory=4).build(toys.UNBOUNDED, spaces.Discrete(3, start=5))
    path, state, own = pl.export(agent, tmp_path / "a.onnx"), np.zeros((1, 4), np.float32), None
    for mask in ([1, 0, 0], [0, 1, 1], [0, 0, 1]):
        outputs = run(path, obs=np.float32([[1, 2]]), action_mask=np.float32([mask]), state=state)
        action, own = agent.step([1, 2], own, mask, deterministic=True)
        state = outputs["next_state"]
        assert outputs["action"].tolist() == [action]
        np.testing.assert_allclose(state[0], own, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["plain", "unity"])
@pytest.mark.parametrize(
    ("observations", "settings"),
    [
        (toys.Everything.observation_space, {"memory": 4}),
        (toys.Needles().observation_space, {}),
        (toys.Needles(is_padded=True).observation_space, {"entities": True}),
        (IMAGE, {"cnn": "simple", "activation": "elu"}),
        (IMAGE, {"cnn": "resnet", "normalize": False}),
    ],
    ids=["everything", "sequence", "entities", "simple", "resnet"],
)
def test_every_kind_of_network_passes_the_check_on_writing(observations, settings, form, tmp_path):
    agent = pl.PPO(hidden=[8], **settings).build(observations, toys.Everything.action_space)
    model = onnx.load(pl.export(agent, tmp_path / "a.onnx", form=form))
    assert [(x.domain, x.version) for x in model.opset_import] == [("", 15)]
    assert not {"If", "Loop", "Scan", "Einsum"} & {node.op_type for node in model.graph.node}


def test_the_unity_form_follows_the_contract_and_samples(tmp_path):
    actions = spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([3, 2])])
    algo = pl.PPO(hidden=[8], memory=4, initial_std=0.25)
    path = pl.export(algo.build(toys.UNBOUNDED, actions), tmp_path / "a.onnx", form="unity")
    kind, floats, integers = signature(path), onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
    assert kind["recurrent_in"] == kind["recurrent_out"] == (floats, [0, 1, 4])
    assert kind["discrete_actions"] == kind["deterministic_discrete_actions"] == (integers, [0, 2])

    inputs = {"obs_0": np.ones((4000, 2)), "recurrent_in": np.zeros((4000, 1, 4))}
    inputs["action_masks"] = np.tile([1, 0, 1, 0, 1], (4000, 1))
    outputs = run(path, **{name: np.float32(x) for name, x in inputs.items()})
    constants = "version_number", "memory_size", "continuous_action_output_shape"
    assert [outputs[name].tolist() for name in constants] == [[3], [4], [2]]
    assert outputs["discrete_action_output_shape"].tolist() == [[3, 2]]
    assert outputs["continuous_actions"].std(axis=0) == pytest.approx([0.25] * 2, abs=0.02)
    assert set(map(tuple, outputs["discrete_actions"].tolist())) == {(0, 1), (2, 1)}
    assert outputs["discrete_actions"][:, 0].mean() == pytest.approx(1, abs=0.1)


def test_the_unity_form_holds_and_computes_its_network_once(tmp_path):
    agent = pl.PPO(hidden=[64, 64]).build(toys.UNBOUNDED, toys.UNBOUNDED)
    graph = onnx.load(pl.export(agent, tmp_path / "a.onnx", form="unity")).graph
    assert [tuple(x.dims) for x in graph.initializer].count((64, 64)) == 1
    assert [node.op_type for node in graph.node].count("MatMul") == 3


def test_a_sampling_model_differs_from_row_to_row(tmp_path):
    agent = pl.PPO(hidden=[8]).build(toys.UNBOUNDED, spaces.Discrete(2))
    path = pl.export(agent, tmp_path / "a.onnx", sample=True)
    outputs = run(path, obs=np.zeros((200, 2), np.float32), action_mask=np.ones((200, 2), "f"))
    assert set(outputs["action"]) == {0, 1}


class Vision(eqx.Module):
    layers: list

    def __init__(self, observation_space, key):
        self.layers = [
            eqx.nn.Conv2d(2, 4, 3, stride=2, padding=1, key=key),
            jax.nn.gelu,
            eqx.nn.MaxPool2d(2, 2),
            eqx.nn.AvgPool2d(3, 2, padding=2),
            jnp.ravel,
            eqx.nn.LayerNorm(64),
            jax.nn.softplus,
            eqx.nn.Linear(64, 8, key=key),
        ]

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


@pytest.mark.slow
@pytest.mark.parametrize(("encoder", "space"), [(Vision, IMAGE), (parts.Encoder, toys.UNBOUNDED)])
def test_an_encoder_of_ones_own_is_exported(encoder, space, tmp_path):
    agent = pl.PPO(hidden=[], encoder=encoder).build(space, spaces.Box(-1, 1, (2,)))
    obs = space.sample()
    action = run(pl.export(agent, tmp_path / "a.onnx"), obs=obs[None])["action"][0]
    np.testing.assert_allclose(action, agent.act(obs, deterministic=True), atol=1e-5)


def test_what_cannot_be_exported_is_refused_by_name(tmp_path):
    agent = pl.PPO(encoder=eqx.nn.Lambda(jnp.sort)).build(toys.UNBOUNDED, toys.UNBOUNDED)
    with pytest.raises(pl.InputError, match="The operation sort cannot be exported"):
        pl.export(agent, tmp_path / "a.onnx")
    with pytest.raises(pl.InputError, match="Only built-in"):
        pl.export(parts.Tabular().build(toys.UNBOUNDED, spaces.Discrete(3)), tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())


def test_a_model_that_differs_from_the_agent_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setitem(rules.RULES, "tanh", rules.RULES["neg"])
    with pytest.raises(pl.RunError, match="differs from the agent"):
        pl.export(pl.PPO(memory=4).build(toys.UNBOUNDED, toys.UNBOUNDED), tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())

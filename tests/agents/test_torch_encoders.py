"""A PyTorch module as the encoder of a built-in algorithm."""

import functools
import pickle

import helpers
import jax
import numpy as np
import onnx_models
import pytest
import toys
from gymnasium import spaces
from learning import learn, score

import paceline as pl
from paceline.core import trees

torch = pytest.importorskip("torch")
nn, torch_parts = torch.nn, pytest.importorskip("torch_parts")

VECTOR, TABLE = spaces.Box(-1, 1, (2,)), spaces.Box(-1, 1, (5, 3))
IMAGE = spaces.Box(0, 255, (12, 10, 3), np.uint8)
KEYS = spaces.Dict(a=VECTOR, b=spaces.Discrete(3), ignored=VECTOR)
MODULES = {
    "frozen": (torch_parts.PartlyFrozen, VECTOR),
    "cnn": (torch_parts.Convolutional, IMAGE),
    "plain cnn": (torch_parts.Plain, IMAGE),
    "cnn with a view": (lambda x: torch_parts.Plain(x, lambda y: y.view(y.size(0), -1)), IMAGE),
    "norm after fixed features": (torch_parts.NormAfterFixedFeatures, IMAGE),
    "attention": (torch_parts.Transformer, TABLE),
    "frozen attention": (lambda x: torch_parts.Transformer(x).requires_grad_(False).eval(), TABLE),
    "lstm": (torch_parts.Recurrent, TABLE),
    "dict": (torch_parts.Keyed, KEYS),
    "float64": (lambda space: torch_parts.Dense(space).double(), VECTOR),
}


def agent_with(encoder, space=VECTOR, **settings):
    return pl.PPO(encoder=encoder, **settings).build(space, spaces.Box(-9, 9, (2,)))


def batch_of(space, rows=5):
    space.seed(0)
    return trees.batch([space.sample() for _ in range(rows)])


def encoder_and_inputs(agent, obs):
    arrays = dict(zip(agent.spec.inputs, agent.spec.observations.arrays(obs), strict=True))
    return agent.state.weights.trunk.encoder, agent.normalizer.features(arrays)


def same(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[k], second[k]) for k in first)


@pytest.mark.parametrize("name", [name for name in MODULES if name != "frozen attention"])
def test_outputs_and_gradients_are_pytorchs_own(name):
    agent, obs = agent_with(*MODULES[name]), batch_of(MODULES[name][1])
    module, (encoder, inputs) = agent.encoder_module(), encoder_and_inputs(agent, obs)
    (outputs := module(agent.encoder_input(obs))).float().sin().sum().backward()

    found = jax.jit(jax.grad(lambda encoder: jax.numpy.sin(encoder(inputs)).sum()))(encoder)
    np.testing.assert_allclose(encoder(inputs), outputs.detach(), atol=1e-6)
    trainable = {key: x for key, x in module.named_parameters() if x.requires_grad}
    assert found.weights.keys() == trainable.keys()
    for key, x in trainable.items():
        np.testing.assert_allclose(found.weights[key], 0 if x.grad is None else x.grad, atol=1e-5)


def test_a_cnn_runs_with_its_channels_last_and_comes_back_in_the_usual_layout():
    layouts = []

    def flatten(features):
        layouts.append(features.is_contiguous(memory_format=torch.channels_last))
        return features.flatten(1)

    agent = agent_with(lambda space: torch_parts.Plain(space, flatten), IMAGE)
    agent.act(IMAGE.sample())
    assert layouts[-1]
    assert agent.encoder_module().conv.weight.is_contiguous()


def test_a_backward_pass_is_right_after_many_other_forward_passes():
    encoder, inputs = encoder_and_inputs(agent_with(torch_parts.Dense), batch_of(VECTOR))

    def pull_back(scale):
        scaled = jax.tree.map(lambda x: x * scale, encoder)
        return jax.vjp(lambda encoder: encoder(inputs).sum(), scaled)[1]

    at_once = [pull_back(scale)(1.0)[0].weights for scale in range(8)]
    waiting = [pull_back(scale) for scale in range(8)]
    assert all(same(wanted, x(1.0)[0].weights) for wanted, x in zip(at_once, waiting, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "dqn", "sac"])
def test_it_learns_and_its_frozen_layers_stay_as_they_were(algo):
    torch.manual_seed(0)
    given = torch_parts.PartlyFrozen(VECTOR)
    before = {key: x.clone() for key, x in given.state_dict().items()}
    agent = learn(algo, toys.Match, {}, gamma=0.5, encoder=given, steps=1500)
    assert score(agent, toys.Match, {}) > 9
    assert same(given.state_dict(), before)
    after = agent.encoder_module().state_dict()
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert changed == {"head.weight", "head.bias", "norm.weight", "norm.bias"}


def test_a_saved_agent_has_its_frozen_layers_too(tmp_path):
    agent = pl.DQN(encoder=torch_parts.PartlyFrozen(VECTOR)).build(VECTOR, spaces.Discrete(2))
    agent.save(tmp_path / "agent")
    loaded = pl.load(tmp_path / "agent", algo=pl.DQN(encoder=torch_parts.PartlyFrozen(VECTOR)))
    assert same(loaded.encoder_module().state_dict(), agent.encoder_module().state_dict())
    assert loaded.value([1, 2]) == agent.value([1, 2])
    assert jax.tree.structure(loaded.state.weights) == jax.tree.structure(loaded.state.target)
    with pytest.raises(pl.InputError, match="does not fit"):
        pl.load(tmp_path / "agent", algo=pl.DQN(encoder=torch_parts.Dense))


def test_the_seed_decides_the_first_weights_and_the_users_generator_is_untouched():
    state, algo = torch.get_rng_state(), pl.PPO(encoder=torch_parts.Convolutional)
    built = (algo.build(IMAGE, VECTOR, seed=seed).encoder_module() for seed in (1, 1, 2))
    first, again, other = (module.state_dict() for module in built)
    assert same(first, again)
    assert not torch.equal(first["out.weight"], other["out.weight"])
    assert torch.equal(torch.get_rng_state(), state)


def test_a_policy_that_is_sent_to_another_node_compiles_only_once():
    policy = agent_with(torch_parts.PartlyFrozen).policy()
    arguments = {"obs": batch_of(VECTOR)}, *np.zeros((2, 5, 0)), np.zeros((5, 2), np.uint32), True
    wanted = policy(*arguments).continuous
    with helpers.no_compiling():
        assert np.array_equal(pickle.loads(pickle.dumps(policy))(*arguments).continuous, wanted)


@pytest.mark.slow
def test_workers_evaluation_and_pytorchs_own_threads_do_not_matter():
    used = set()

    class Watched(torch_parts.Dense):
        def forward(self, obs):
            used.add(torch.get_num_threads())
            return super().forward(obs)

    def arrays(threads, **options):
        torch.set_num_threads(threads)
        return helpers.train(toys.Match, "sac", encoder=Watched, envs=4, **options).agent.arrays()

    assert same(arrays(1, workers=0), arrays(3, workers=2, eval_every=64))
    assert used == {2}


@pytest.mark.slow
def test_large_weights_do_not_deadlock_a_pool_of_one_thread():
    code = """
import paceline as pl
from torch import nn
wide = nn.Sequential(nn.Linear(4, 512), nn.Linear(512, 512))
ppo = pl.PPO(encoder=wide, hidden=[], rollout_steps=64, epochs=1)
print(pl.train("CartPole-v1", ppo, steps=128, threads=1, progress=False).summary["status"])
"""
    assert helpers.run_python("-c", code).strip() == "finished"


@pytest.mark.slow
def test_it_resumes_and_exports_from_the_command_line(out):
    flags = "--out", out, *helpers.SMALL_FLAGS, "--set", "encoder=torch_parts:PartlyFrozen"
    assert helpers.run("train", "toys:Match", "--steps", 128, *flags).returncode == 0
    assert helpers.run("train", "--resume", "--steps", 256, "--out", out).returncode == 0
    assert helpers.summary(out)["updates"] == 16
    assert helpers.run("export", out, "--out", out / "policy.onnx").returncode == 0


@pytest.mark.parametrize("name", MODULES)
def test_the_export_acts_as_the_agent_does_for_any_batch(name, tmp_path):
    agent = agent_with(*MODULES[name], hidden=[])
    path = pl.export(agent, tmp_path / "policy.onnx")
    for rows in 1, 7:
        obs = batch_of(MODULES[name][1], rows)
        inputs = {f"obs.{k}": x for k, x in obs.items()} if name == "dict" else {"obs": obs}
        wanted = agent.act_batch(obs, deterministic=True)
        np.testing.assert_allclose(onnx_models.run(path, **inputs)["action"], wanted, atol=1e-6)
    assert [file.name for file in tmp_path.iterdir()] == ["policy.onnx"]


@pytest.mark.parametrize("height", [11, 12])  # With 11, the features divide into the traced rows.
def test_an_export_whose_batch_size_would_be_fixed_is_refused(height, tmp_path):
    image = spaces.Box(0, 255, (height, 10, 3), np.uint8)
    agent = agent_with(lambda x: torch_parts.Plain(x, lambda y: y.view(len(y), -1)), image)
    with pytest.raises(pl.InputError, match=r"len\(x\).*Write x.shape\[0\]"):
        pl.export(agent, tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())


def test_a_stable_baselines3_extractor_gets_what_that_library_gives_it():
    layers = pytest.importorskip("stable_baselines3.common.torch_layers")
    from stable_baselines3.common.preprocessing import preprocess_obs

    camera = spaces.Box(0, 255, (40, 36, 3), np.uint8)
    space = spaces.Dict(camera=camera, gear=spaces.Discrete(3), pads=spaces.MultiDiscrete([2, 3]))
    extractor = functools.partial(layers.CombinedExtractor, cnn_output_dim=8)
    agent, obs = agent_with(extractor, space, normalize=False), batch_of(space)
    module = agent.encoder_module()
    assert isinstance(module.extractors["camera"], layers.NatureCNN)

    given = obs | {"camera": obs["camera"].transpose(0, 3, 1, 2)}
    wanted = preprocess_obs(jax.tree.map(torch.tensor, given), module._observation_space)
    torch.testing.assert_close(agent.encoder_input(obs), wanted)
    stacking = agent_with(layers.NatureCNN, camera, frame_stack=4).encoder_module()
    assert stacking.cnn[0].in_channels == 12


class Noisy(nn.Module):
    def forward(self, obs):
        return nn.functional.dropout(obs.repeat(1, 50), training=True)


class Closing(nn.Module):
    def __init__(self, observation_space):
        super().__init__()
        self.layer, self.call = nn.Linear(3, 3), lambda obs: self.layer(obs)

    def forward(self, obs):
        return self.call(obs)


class Hooked(nn.Module):
    def __init__(self, observation_space):
        super().__init__()
        self.layer, self.seen = nn.Linear(3, 3), {}
        self.layer.register_forward_hook(lambda *call: self.seen.update(features=call[2]))

    def forward(self, obs):
        self.layer(obs)
        return self.seen["features"]


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        (Closing, "in place of lambdas"),
        (Hooked, "also as hooks"),
        (lambda _: nn.Sequential(nn.BatchNorm1d(5)), r"layer '0' \(BatchNorm1d\) .*batch norm"),
        (lambda _: nn.Sequential(nn.Flatten(), nn.Dropout(0.2)), r"'1' \(Dropout\) .*dropout"),
        (lambda x: torch_parts.Transformer(x, dropout=0.1), r"'block.self_attn' .*\.eval\(\)"),
        (lambda x: torch_parts.Transformer(x, batch_first=False), "batch_first=True"),
        (lambda _: nn.BatchNorm1d(5, track_running_stats=False).eval(), "batch statistics"),
        (lambda _: nn.Sequential(nn.Flatten(), Noisy()).eval(), "changes from call to call"),
        (lambda _: nn.LSTM(3, 3), "returned a tuple, not one tensor"),
        (lambda _: nn.Flatten(0), r"for a batch of 3 it returned the shape \(45,\)"),
        (lambda _: nn.Linear(7, 7), r"shapes cannot be multiplied.*called with a batch"),
        (nn.Linear, r"built as encoder\(observation_space\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_module_that_cannot_work_is_refused(encoder, message):
    with pytest.raises(pl.InputError, match=message):
        agent_with(encoder, TABLE)


def test_an_agent_with_the_built_in_encoder_has_no_module_to_give():
    with pytest.raises(pl.InputError, match="built-in encoder"):
        agent_with(None).encoder_module()


def test_without_an_output_layer_the_module_must_give_every_output():
    with pytest.raises(pl.InputError, match=r"should give 5 numbers.*It gives 8"):
        agent_with(torch_parts.Dense, output_layer=False)
    with pytest.raises(pl.InputError, match="hidden needs output layers"):
        agent_with(torch_parts.Dense, output_layer=False, hidden=[8])
    agent = pl.DQN(encoder=torch_parts.Dense, output_layer=False).build(VECTOR, spaces.Discrete(8))
    values = agent.encoder_module()(agent.encoder_input([[1, 2]]))
    assert agent.act([1, 2], deterministic=True) == values.argmax()

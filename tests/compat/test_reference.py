"""Against ML-Agents' and RLlib's files and code, if PACELINE_REFERENCE names their folder."""

import codecs
import json
import os
import re
import tempfile
from pathlib import Path

import fake_game
import gymnasium as gym
import helpers
import numpy as np
import onnx
import pytest
from helpers import free_port
from onnx_models import run, signature

import paceline as pl
from paceline.compat.mlagents import request
from paceline.config.resolving import resolve
from paceline.core.rows import Status
from paceline.envs.unity import sensors, side_channels
from paceline.settings.samplers import Sampler

if "PACELINE_REFERENCE" not in os.environ:
    pytest.skip("there is no reference folder", allow_module_level=True)

REFERENCE = Path(os.environ["PACELINE_REFERENCE"]).absolute()
THEIR_PYTHON = [Path(tempfile.gettempdir(), "stand-in-game", "bin", "python")]
THEIRS = """
import json, sys
from mlagents_envs.rpc_utils import process_pixels
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.side_channel_manager import SideChannelManager
engine, parameters = EngineConfigurationChannel(), EnvironmentParametersChannel()
engine.set_configuration_parameters(84, 84, 5, 20.0, -1, 60)
parameters.set_float_parameter("a", 1.5)
parameters.set_uniform_sampler_parameters("a", 1, 2, 7)
parameters.set_gaussian_sampler_parameters("a", 1, 2, 7)
parameters.set_multirangeuniform_sampler_parameters("a", [(1, 2), (3, 4)], 7)
frames = SideChannelManager([engine, parameters]).generate_side_channel_messages().hex()
data, cases = json.loads(sys.stdin.read())
print(json.dumps([frames, [process_pixels(bytes.fromhex(data), *x).tolist() for x in cases]]))
"""


def config_of(path):
    asked = request.read(str(path), {"env_settings": {"seed": 0}})
    return resolve(asked.game, None, asked.settings).to_config()


@pytest.mark.parametrize("path", sorted(REFERENCE.glob("mlagents/*/*.yaml")), ids=lambda x: x.stem)
def test_each_trainer_file_is_understood_however_it_was_saved(path, tmp_path):
    text, variant = path.read_text(), tmp_path / "a.yaml"
    respelt = re.sub(r"(\d)00000\b", r"\1.0e5", text.replace("0.0003\n", "3e-4\n"))
    for data in codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(), respelt.encode("utf-16"):
        variant.write_bytes(data)
        assert config_of(variant) == config_of(path)


@pytest.mark.slow
def test_images_and_side_channels_agree_with_mlagents_envs():
    planes = np.random.default_rng(0).integers(256, size=(6, 5, 7))
    data = fake_game.png(*planes[:3]) + fake_game.png(*planes[3:])
    cases = [(1, []), (3, []), (4, []), (2, [0, 0, 0, 1, 1, 1]), (3, [2, -1, 0, 1, 0, -1])]
    done = helpers.run("-c", THEIRS, program=THEIR_PYTHON, input=json.dumps([data.hex(), cases]))
    frames, pictures = json.loads(done.stdout)
    for case, theirs in zip(cases, pictures, strict=True):
        np.testing.assert_allclose(
            sensors.decode_png(data, *case), np.array(theirs) * 255, atol=0.501
        )
    samplers = 1.5, {"uniform": [1, 2]}, {"gaussian": [1, 2]}, {"ranges": [[1, 2], [3, 4]]}
    ours = [side_channels.parameter_frame("a", Sampler.read(x), 7) for x in samplers]
    assert (side_channels.engine_frames(pl.UnityEnv()) + b"".join(ours)).hex() == frames


@pytest.mark.slow
def test_the_hybrid_game_trains_and_its_model_has_the_tensors_of_ml_agents_own(tmp_path):
    game = ["--env", REFERENCE / "game" / "Game", "--base-port", free_port(), "--env-args"]
    game += ["--actions", "hybrid", "--period", 2, "--report", tmp_path / "report"]
    file = REFERENCE / "mlagents" / "configs" / "small_ppo.yaml"
    done = helpers.run("mlagents", file, "--set", "steps=2500", *game, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "report").read_text())["illegal_actions"] == 0

    paths = tmp_path / "results/ppo/CarAgent.onnx", REFERENCE / "mlagents/hybrid_reference.onnx"
    assert signature(paths[0]) == signature(paths[1])
    inputs = {"obs_0": np.zeros((2, 24), np.float32), "action_masks": np.ones((2, 3), np.float32)}
    ours, theirs = (run(path, **inputs) for path in paths)
    for name in (name for name in theirs if not name.endswith("actions")):
        assert np.array_equal(ours[name], theirs[name])
    assert onnx.load(paths[0]).opset_import[0].version <= 15


def transitions(episodes):
    """[steps, ...] of the rows acted from, the actions, and the rows reached."""
    steps = np.flatnonzero(episodes.rows["status"] != Status.FIRST)
    return episodes.rows[steps - 1], episodes.actions[steps], episodes.rows[steps]


def demo(name):
    (path,) = REFERENCE.glob(f"mlagents/**/{name}.demo")
    return pl.read_episodes(path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "steps", "episodes"),
    [
        ("Expert3DBall", 548, 1),
        ("Expert3DBallHard", 275, 1),
        ("ExpertBasic", 72, 11),
        ("ExpertBouncer", 95, 5),
        ("ExpertTennis", 1205, 3),
        ("test", 2122, 22),
        ("testdcvis", 37, 1),
        ("expert", 1220, 100),
    ],
)
def test_each_demo_file_is_read_whole(name, steps, episodes):
    found = demo(name)
    assert (found.steps, len(found.returns)) == (steps, episodes)


@pytest.mark.parametrize(
    ("name", "column"), [("Expert3DBall", 0), ("Expert3DBallHard", -5), ("test", 0), ("expert", 0)]
)
def test_a_demos_action_is_the_one_that_moved_the_observation(name, column):
    before, actions, after = transitions(demo(name))
    goes_on = after["status"] == Status.MIDDLE
    change = (after["obs"] - before["obs"])[goes_on, column]
    assert np.corrcoef(change, actions["continuous"][goes_on, 0])[0, 1] > 0.98


def test_a_converted_demo_has_the_episodes_of_its_game():
    episodes = demo("ExpertBasic")  # Seven moves to the right, from cell 10.
    before, actions, after = transitions(episodes)
    assert before["obs"].argmax(axis=1)[:70].tolist() == [*range(10, 17)] * 10
    assert (actions["discrete"] == 2).all()
    assert np.flatnonzero(after["status"] == Status.TERMINATED).tolist() == [*range(6, 70, 7)]
    assert episodes.returns[:10] == pytest.approx([0.93] * 10)


def test_demos_with_a_sensor_of_size_0():
    assert demo("testdcvis").observation_space.shape == (3, 84, 84)
    with pytest.raises(pl.InputError, match="every sensor in it has size 0"):
        demo("ExpertGrid")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("path", sorted(REFERENCE.glob("rllib/cartpole*")), ids=lambda x: x.stem)
def test_rllibs_cartpole_steps_follow_from_their_actions(path):
    env = gym.make("CartPole-v1")
    episodes = pl.read_episodes(path, env.observation_space, env.action_space)
    assert np.array_equal(pl.read_episodes(path).rows, episodes.rows)
    before, actions, after = transitions(episodes)
    speeds_up = after["obs"][:, 1] > before["obs"][:, 1]
    assert np.array_equal(speeds_up, actions["discrete"][:, 0] == 1)
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert episodes.steps == sum(np.size(line["rewards"]) for line in lines)
    assert len(episodes.returns) == len({x for line in lines for x in np.ravel(line["eps_id"])})


def test_rllibs_pendulum_steps_follow_from_their_normalised_actions():
    env, path = gym.make("Pendulum-v1"), REFERENCE / "rllib" / "pendulum_small.json"
    known = env.observation_space, env.action_space
    with pytest.warns(UserWarning, match="Set actions_in_input_normalized"):
        pl.read_episodes(path, *known)
    episodes = pl.read_episodes(path, *known, actions_in_input_normalized=True)
    before, actions, after = transitions(episodes)
    torques = ((after["obs"] - before["obs"])[:, 2] / 0.05 - 15 * before["obs"][:, 1]) / 3
    np.testing.assert_allclose(2 * actions["continuous"][:, 0], torques, atol=1e-3)

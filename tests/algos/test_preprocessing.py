"""`frame_stack`, `clip_rewards` and `obs_keys`: in replay, in acting, and in a saved agent."""

import warnings

import gymnasium as gym
import helpers
import jax_toys
import numpy as np
import onnx_models
import pytest
import toys
from helpers import slow
from keyed_envs import Clock, WithGraph
from learning import learn, score

import paceline as pl
from paceline.actors.buffers import buffer_bytes
from paceline.algos.actor_critic import estimate
from paceline.algos.shared.network_agent import StepBatch
from paceline.config.resolving import resolve


def step_ids(buffer):
    ids = np.array(buffer.ids)
    return ids[buffer.statuses(ids) != 0]


def test_replay_stacks_frames_within_an_episode_and_holds_each_once():
    buffer, _ = helpers.buffer_after(Clock, frame_stack=3, envs=2, steps=32, workers=0)
    ids = step_ids(buffer)
    steps = buffer.transitions(ids[buffer.records(ids).rows["env"] == 1][:7], frames=3)
    stacks = [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 4], [10, 10, 10], [10, 10, 11]]
    assert steps.obs["obs.number"][..., 0].tolist() == stacks
    assert steps.obs["obs.image"][..., 0, 0].tolist() == stacks
    assert steps.next_obs["obs.parity"][3:6].tolist() == [[0, 1, 0], [1, 0, 1], [0, 0, 1]]
    rows, decisions = buffer.layout
    assert (rows["obs.image"].shape, decisions["memory"].shape) == ((8, 8), (0,))


def test_a_million_atari_steps_take_about_seven_gigabytes():
    config = resolve("ALE/Pong-v5", "dqn", {})
    frame, actions = gym.spaces.Box(0, 255, (84, 84), np.uint8), gym.spaces.Discrete(6)
    agent = config.algorithm.create(pl.Spec.from_spaces(frame, actions), 0)
    assert (agent.algorithm.frame_stack, agent.cadence.replay_size) == (4, 10**6)
    assert buffer_bytes(agent, config) / 2**30 == pytest.approx(7, abs=0.1)


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (Clock, {}),
        ("CartPole-v1", {}),  # The worker acts by itself.
        slow("vector:CartPole-v1", {"memory": 4}),
        slow(jax_toys.Countdown, {}),
    ],
)
def test_learning_sees_the_stacks_that_the_policy_acted_on(env, options):
    """With no learning, PPO's recomputed log-probabilities must be those that acting stored."""
    settings = {"frame_stack": 3, "envs": 2, "lr": 0, "normalize": False, **options}
    with helpers.trainer(env, **settings) as trainer:
        buffer = trainer._run.training.parts.learners["agent"].buffer
        list(trainer)
    agent, steps = trainer.agent, buffer.transitions(step_ids(buffer)[-64:], frames=3)
    batch = StepBatch.of(steps, np.ones(64, bool))
    log_prob, _ = estimate(agent.state.weights, agent.normalizer.features, batch)
    np.testing.assert_allclose(log_prob, steps.log_prob, atol=2e-6)
    assert np.ptp(steps.log_prob) > 1e-3


@pytest.mark.parametrize("algo", [slow("ppo"), slow("dqn"), slow("sac")])
def test_a_stack_carries_a_cue_across_steps(algo):
    kwargs = {"continuous": algo == "sac"}
    assert score(learn(algo, toys.Recall, kwargs, frame_stack=6), toys.Recall, kwargs) == 1


@pytest.mark.slow
def test_stacked_weights_do_not_depend_on_the_workers():
    runs = [helpers.train("CartPole-v1", frame_stack=4, envs=4, workers=n) for n in (0, 1, 3)]
    assert len({run.summary["weights_sha256"] for run in runs}) == 1


def test_a_loop_of_your_own_stacks_as_training_does():
    env, buffer = gym.make("CartPole-v1"), pl.Buffer(100)
    ppo = pl.PPO(frame_stack=3, lr=0, normalize=False, **helpers.SMALL["ppo"])
    agent, (obs, _) = ppo.build(env.observation_space, env.action_space), env.reset(seed=0)
    for _ in range(64):
        next_obs, reward, terminated, truncated, _ = env.step(action := agent.act(obs))
        buffer.add(obs, action, reward, obs := next_obs, terminated, truncated)
        if terminated:
            obs, _ = env.reset()
            agent.reset()
    agent.learn(buffer)
    steps = buffer.transitions(step_ids(buffer), frames=3)
    flat = gym.spaces.Box(-9, 9, (3, 4))
    twin = pl.PPO(normalize=False, **helpers.SMALL["ppo"]).build(flat, env.action_space)
    again = twin.retrace(*steps[:5])  # It has the same first weights, and is given whole stacks.
    np.testing.assert_allclose(again.log_prob, steps.log_prob, atol=1e-6)


@pytest.mark.slow
def test_the_loaded_agent_and_the_export_take_the_envs_own_observations(out, tmp_path):
    flags = "--frame-stack", 3, "--obs-keys", "image,parity", "--clip-rewards", "--steps", 256
    done = helpers.run("train", "keyed_envs:Clock", *flags, *helpers.SMALL_FLAGS, "--out", out)
    assert done.returncode == 0, done.stderr
    agent, model = pl.load(out), pl.export(out, tmp_path / "a.onnx")
    inputs = {"obs.image", "obs.parity", "action_mask", "state"}
    assert onnx_models.signature(model).keys() == inputs | {"action", "next_state"}
    env, state = Clock(), np.zeros((1, 2 * 65 + 1), np.float32)
    (obs, _), own = env.reset(), None
    for _ in range(4):
        action, own = agent.step(obs, own, deterministic=True)
        given = {"obs.image": obs["image"][None], "obs.parity": np.array([obs["parity"]])}
        outputs = onnx_models.run(model, **given, action_mask=np.ones((1, 2), "f"), state=state)
        state = outputs["next_state"]
        assert (outputs["action"][0], state[0].tolist()) == (action, own.tolist())
        obs = env.step(action)[0]
    assert pl.evaluate(out, episodes=2).returns == [15, 15]
    assert pl.train(out=out, resume=True, steps=320, progress=False).summary["steps"] == 320


@pytest.mark.parametrize("algo", [slow("ppo"), "dqn"])
@pytest.mark.parametrize(("clip", "value"), [(True, 1), slow(2, 2), slow(False, 3)])
def test_learning_sees_clipped_rewards_and_reports_do_not(algo, clip, value):
    settings = {"gamma": 0, "clip_rewards": clip, "obs_keys": "parity", "lr": 0.02, "workers": 0}
    run = helpers.train(Clock, algo, steps=1024, **settings)
    assert run.agent.value({"parity": 0}) == pytest.approx(value, abs=0.1)
    assert run.summary["return_mean"] == 15


def test_replay_holds_only_the_chosen_keys():
    buffer, _ = helpers.buffer_after(WithGraph, obs_keys=["number"], steps=32, workers=0)
    assert [name for name in buffer.layout[0].names if "obs" in name] == ["obs.number"]


def test_recordings_of_all_keys_serve_an_agent_that_reads_some(tmp_path):
    run, path = helpers.train(Clock, obs_keys="number", workers=0), tmp_path / "a.episodes"
    assert len(pl.record(run, path, episodes=2, workers=0).spec.inputs) == 3
    options = {"obs_keys": "parity", "frame_stack": 2, "steps": 100, "progress": False}
    clone = pl.train(None, "bc", demos=path, out=tmp_path / "bc", **options).agent
    assert clone.act({"parity": 1}) in (0, 1)
    assert pl.train(out=tmp_path / "bc", resume=True, steps=200, progress=False).agent.steps == 200


def test_text_is_left_out_with_one_warning():
    with pytest.warns(UserWarning, match="'words' is text"):
        agent = pl.DQN().build(Clock.observation_space, Clock.action_space)
    assert sorted(agent.spec.inputs) == ["obs.image", "obs.number", "obs.parity"]
    with warnings.catch_warnings(action="error"):
        pl.DQN(obs_keys=["number"]).build(Clock.observation_space, Clock.action_space)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Clock, {"obs_keys": ["numbr"]}, "does not have. Did you mean 'number'"),
        (Clock, {"obs_keys": ["words"]}, "no network can read"),
        (Clock, {"obs_keys": []}, "list of the observation's keys"),
        ("CartPole-v1", {"obs_keys": ["a"]}, "has no keys"),
        (WithGraph, {}, "'graph' is a Graph.*obs_keys"),
        (Clock, {"clip_rewards": -1}, "greater than 0"),
        (Clock, {"frame_stack": 0}, "frame_stack should be"),
        (toys.Needles, {"frame_stack": 2}, "Use memory"),
    ],
)
def test_bad_input_is_refused_with_the_fix(env, options, message):
    with pytest.raises(pl.InputError, match=message):
        helpers.train(env, workers=0, **options)

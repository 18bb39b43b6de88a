"""Learning from recordings, offline or beside the env, and from learned rewards."""

import json
import math

import games
import gymnasium as gym
import helpers
import jax.numpy as jnp
import numpy as np
import pytest
import recordings
import toys
from learning import QUICK, learn, score
from numpy.testing import assert_allclose

import paceline as pl
from paceline.algos.rewards import gail
from paceline.config import resuming
from paceline.config.resolving import resolve

MIXED = {"actions": "mixed"}


def expert(env):
    return {"turn": np.array([env.sign + 1, 0]), "push": np.float32([env.sign])}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("demos"), np.random.default_rng(0)
    recordings.write_own(folder / "expert", toys.Match(**MIXED), expert, 300)
    recordings.write_own(folder / "random", toys.Match(), lambda env: rng.integers(-1, 2), 300)
    pushes = toys.Match("box"), lambda env: np.float32(rng.uniform(100, 200, 1))
    recordings.write_own(folder / "pushes", *pushes, 1000)
    return folder


@pytest.mark.slow
def test_cloning_recording_and_cloning_again_from_the_command_line(files, tmp_path):
    options = {"env_kwargs": MIXED, "steps": 600, "lr": 0.01, "progress": False}
    first = pl.train("toys:Match", "bc", demos=files / "expert", out=tmp_path / "a", **options)
    assert first.summary["best"]["score"] > 9.5
    assert (first.summary["updates"], first.summary["episodes"]) == (600, 0)
    done = helpers.run(
        "record", tmp_path / "a", "--episodes=20", "--out", tmp_path / "own" / "play"
    )
    assert "200 steps in 20 episodes" in done.stdout, done.stderr
    second = pl.train(None, "bc", demos=tmp_path / "own", steps=600, lr=0.01, progress=False)
    assert score(second.agent, toys.Match, MIXED) > 9.5
    with pl.Trainer(
        toys.Match, env_kwargs=MIXED, initialize_from=tmp_path / "a", progress=False
    ) as ppo:
        assert score(ppo.agent, toys.Match, MIXED) > 9.5


class Untouchable(toys.Match):
    def step(self, action):
        raise AssertionError


def test_dqn_learns_from_random_play_without_a_step_of_the_env_and_resumes(files, out):
    options = QUICK["dqn"] | {
        "warmup_steps": 0,
        "demos": files / "random",
        "gamma": 0.5,
        "out": out,
    }
    pl.train(None, "dqn", progress=False, **options | {"steps": 640, "lr": 3e-3})
    resumed = pl.train(out=out, resume=True, steps=1600, progress=False)
    assert (resumed.summary["updates"], resumed.agent.normalizer.arrays()["obs/rows"]) == (800, 300)
    assert score(resumed.agent, toys.Match, {}) == 10
    with helpers.trainer(
        Untouchable, "dqn", demos=files / "random", eval_every=10**6, report_every=32
    ) as trainer:
        assert next(iter(trainer)).updates == 16


def pendulum_demos(folder):
    """Torques of 1, normalised to 0.5."""
    steps = recordings.played(gym.make("Pendulum-v1"), lambda env: np.float32([1]), 32)
    batch = recordings.batch_of(steps, actions=[[0.5]] * 32)
    (folder / "a.json").write_text(recordings.json_lines(batch))
    return folder / "a.json"


def demos_warnings(out):
    events = map(json.loads, (out / "events.jsonl").read_text().splitlines())
    return [x["message"] for x in events if "actions_in_input_normalized" in x["message"]]


@pytest.mark.parametrize(("option", "torque"), [(True, 1), (None, 0.5)])
def test_a_run_clones_rllib_actions_in_the_units_it_was_told(option, torque, tmp_path, out):
    options = {"demos": pendulum_demos(tmp_path), "actions_in_input_normalized": option}
    options |= {"steps": 300, "lr": 0.01, "hidden": [], "eval_every": 10**6, "eval_episodes": 1}
    agent = pl.train("Pendulum-v1", "bc", out=out, progress=False, **options).agent
    obs = gym.make("Pendulum-v1").reset(seed=0)[0]
    assert agent.act(obs, deterministic=True) == pytest.approx([torque], abs=0.15)
    assert len(demos_warnings(out)) == (option is None)


def test_a_config_without_the_units_of_its_demos_resumes_and_repeats_with_no_warning(tmp_path):
    config = resolve(None, "dqn", {"demos": tmp_path}).to_config()
    del config["actions_in_input_normalized"]
    assert resuming.resumed({}, config).settings.actions_in_input_normalized is None
    assert resolve(None, None, config).warnings == ()
    with pytest.raises(pl.InputError, match="describes demos, and there are none"):
        resolve("Pendulum-v1", "sac", {"actions_in_input_normalized": True})


@pytest.mark.slow
def test_sac_learns_offline_in_a_hand_written_loop(files):
    episodes, buffer = pl.read_episodes(files / "pushes"), pl.Buffer(1000)
    settings = {key: QUICK["sac"][key] for key in ("hidden", "batch_size", "tau")}
    agent = pl.SAC(**settings, lr=5e-3, gamma=0.5).build(
        episodes.observation_space, episodes.action_space
    )
    buffer.add_episodes(episodes)
    with pytest.raises(pl.InputError, match="as updates=N"):
        agent.learn(buffer)
    agent.learn(buffer, updates=1500)
    assert score(agent, toys.Match, {"actions": "box"}) > 9


def test_prefilled_steps_are_replayed_but_not_counted(files):
    result = helpers.train(toys.Match, "dqn", demos=files / "random", prefill=True)
    assert (result.summary["steps"], result.agent.steps, result.summary["updates"]) == (
        256,
        256,
        96,
    )
    assert result.agent.normalizer.arrays()["obs/rows"] == 300 + 256


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "imitation"),
    [
        ("ppo", {"cloning": 1}),
        ("ppo", {"gail": 1, "gail_bottleneck": True}),
        ("sac", {"cloning": 10}),
        ("sac", {"gail": 1, "n_step": 2, "signal_updates": 0.5}),
    ],
    ids=["ppo cloning", "ppo gail", "sac cloning", "sac gail"],
)
def test_an_agent_imitates_against_the_envs_reward_once_that_has_no_strength(
    algo, imitation, files
):
    tuned = {"gail_gamma": 0.5, "gail_lr": 3e-3, "gail_hidden": [32]} if "gail" in imitation else {}
    settings = {"demos": files / "expert", "extrinsic": 0, **imitation, **tuned}
    assert score(learn(algo, toys.Match, MIXED | {"pay": -1}, **settings), toys.Match, MIXED) > 8


def test_gail_gives_a_termination_the_absorbing_states_return():
    step, ending = jnp.array([0, math.log(3), 0]), jnp.array([9, 9, math.log(7)])
    rewards = gail.imitation_reward(step, ending, np.array([0, 0, 1]), 0.75)
    assert_allclose(rewards, np.log([1, 2, 4**3]), atol=1e-6)
    assert_allclose(gail.discriminator_loss(step[1:2], step[1:2]), math.log(4 * 4 / 3), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["curiosity", "rnd"])
def test_a_familiar_step_earns_less_than_a_new_one(name):
    env, buffer, tuned = toys.Corridor(), pl.Buffer(), {f"{name}_lr": 3e-3, f"{name}_hidden": [16]}
    ppo = pl.PPO(**helpers.SMALL["ppo"] | {"epochs": 100}, **{name: 0.1}, **tuned)
    agent, rewards = ppo.build(env.observation_space, env.action_space), []
    for after in 1, 1, 2:
        for _ in range(64):
            buffer.add(0, 0, 0, after, True)
        rewards.append(agent.learn(buffer)[f"{name}_reward"])
    assert 20 * rewards[1] < min(rewards[0], rewards[2])


def test_each_stream_has_its_own_strength_gamma_and_ends():
    env = toys.Corridor()
    ppo = pl.PPO(
        extrinsic=2, gail=0.5, gail_gamma=0.9, rnd=3, rnd_gamma=0.5, normalize_rewards=False
    )
    agent = ppo.build(env.observation_space, env.action_space)
    agent.set(rnd=4)
    assert agent._weighted(np.ones((1, 3))).tolist() == [[2, 0.5, 4]]
    assert agent._gammas().tolist() == [0.99, 0.9, 0.5]
    assert agent._stream_ends(np.array([True])).tolist() == [[True, True, False]]
    with pytest.raises(pl.InputError, match="curiosity cannot be added"):
        agent.set(curiosity=1)
    with pytest.raises(pl.InputError, match="gail needs demonstrations"):
        agent.learn(pl.Buffer())


@pytest.mark.slow
def test_poca_with_every_reward_model_and_cloning_repeats_and_resumes(tmp_path):
    options = {**helpers.SMALL["ppo"], "steps": 256, "progress": False, "envs": 2}
    game = games.Sacrifice()
    agent = pl.BC().build(game.observation_space("any"), game.action_space("any"))
    pl.record(agent, tmp_path / "play", games.Sacrifice, episodes=2, sample=True, workers=0)
    options |= dict.fromkeys(("gail", "curiosity", "rnd"), 0.1) | {"demos": tmp_path / "play"}
    options |= {"gail_gamma": 0.9}
    options |= {"cloning": {"start": 1, "end": 0, "steps": 128}}
    first = pl.train(games.Sacrifice, "poca", workers=0, **options)
    second = pl.train(games.Sacrifice, "poca", workers=2, out=tmp_path / "run", **options)
    assert first.summary["weights_sha256"] == second.summary["weights_sha256"]
    saved, own = pl.load(tmp_path / "run").arrays(), first.agent.arrays()
    assert all(np.array_equal(saved[key], own[key]) for key in own if key.startswith("signals/"))
    pl.train(
        games.Sacrifice,
        out=tmp_path / "run",
        resume=True,
        steps=384,
        gail_gamma=0.9,
        progress=False,
    )
    last = helpers.records(tmp_path / "run" / "metrics.jsonl")[-1]
    assert last["cloning"] == 0
    assert {"cloning_loss", "gail_reward", "curiosity_forward_loss", "rnd_loss"} <= last.keys()


@pytest.mark.parametrize(
    ("algo", "settings", "message"),
    [
        ("bc", {}, "BC needs demonstrations"),
        ("ppo", {"gail": 1}, "gail needs demonstrations"),
        ("ppo", {"gail_gamma": 0.5}, "gail_gamma has no effect unless gail has a strength"),
        ("dqn", {"demos": "x", "offline": False}, "Nothing would use demos"),
        ("sac", {"demos": "x", "offline": True, "rnd": 1}, "offline there is none"),
        ("dqn", {"demos": "x", "pace": "realtime"}, "pace has no effect offline"),
        ("dqn", {"demos": "missing"}, r"Cannot read .*missing"),
        ("dqn", {"demos": "pushes"}, r"pushes has actions of Box.*Discrete"),
        ("ppo", {"demos": "random"}, "PPO has no replay"),
    ],
)
def test_what_cannot_work_is_refused(algo, settings, message, files, monkeypatch, out):
    monkeypatch.chdir(files)
    with pytest.raises(pl.InputError, match=message):
        pl.train(toys.Match, algo, workers=0, out=out, **settings)
    assert not out.exists()

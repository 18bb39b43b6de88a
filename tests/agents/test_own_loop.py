"""The loop that a user writes: build, act, add, learn, set, save."""

import threading

import gymnasium as gym
import helpers
import numpy as np
import psutil
import pytest
import toys
from gymnasium import spaces
from helpers import no_compiling
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import paceline as pl

SMALL = {
    "ppo": pl.PPO(**helpers.SMALL["ppo"]),
    "a2c": pl.A2C(hidden=[16], rollout_steps=32),
    "impala": pl.IMPALA(hidden=[16], rollout_steps=32),
    "dqn": pl.DQN(**helpers.SMALL["dqn"]),
    "simpleq": pl.SimpleQ(**helpers.SMALL["dqn"]),
    "sac": pl.SAC(**helpers.SMALL["sac"]),
}


def build(algo, env, **settings):
    algo = type(SMALL[algo])(**SMALL[algo].chosen() | settings)
    return algo.build(env.observation_space, env.action_space)


def play(agent, env, buffer, steps, seed=None):
    obs, info = env.reset(seed=seed)
    agent.reset()
    for _ in range(steps):
        mask = info.get("action_mask")
        action = agent.act(obs, mask)
        next_obs, reward, terminated, truncated, info = env.step(action)
        masks = {"mask": mask, "next_mask": info.get("action_mask")}
        buffer.add(obs, action, reward, next_obs, terminated, truncated, **masks)
        obs = next_obs
        if terminated or truncated:
            obs, info = env.reset()
            agent.reset()
    return buffer


def stored(buffer, agent):
    buffer.attach(agent)
    ids, continues = buffer.by_episode(buffer.take_new())
    return buffer.transitions(ids), continues


@pytest.mark.parametrize("algo", SMALL)
def test_no_length_or_edit_compiles_and_nothing_is_started_or_written(algo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = threading.active_count(), psutil.Process().children()
    env, buffer = toys.Match(), pl.Buffer(1000)
    agent = build(algo, env)
    agent.learn(play(agent, env, buffer, 100))
    with no_compiling():
        for steps in (7, 33, 300):
            agent.set(lr=1 / steps, gamma=0.5)
            metrics = agent.learn(play(agent, env, buffer, steps))
            assert metrics["lr"] == pytest.approx(1 / steps)
            assert np.isfinite([metrics["loss"], metrics["entropy"]]).all()
        assert agent.learn(play(agent, env, buffer, 2), updates=37)["updates"] == 37
    assert agent.steps == len(buffer) == 442
    assert (threading.active_count(), psutil.Process().children()) == before
    assert not list(tmp_path.iterdir())


def test_replay_makes_the_updates_that_are_due_for_new_steps():
    env, buffer = toys.Match(), pl.Buffer(1000)
    agent = build("dqn", env, updates_per_step=0.25)
    earned = [agent.learn(play(agent, env, buffer, n))["updates"] for n in (64, 3, 1, 0, 40)]
    assert earned == [0, 0, 1, 0, 10]
    agent.set(updates_per_step=2)
    assert agent.learn(play(agent, env, buffer, 5))["updates"] == 10
    assert agent.updates == 21


@pytest.mark.parametrize("settings", [{}, {"memory": 4}], ids=str)
def test_a_hand_filled_buffer_learns_what_the_trainer_does(settings):
    options = {"envs": 1, "pace": "serial", "steps": 192, "lr": 1e-3, **settings}
    log = []

    class Logged(toys.Everything):
        def step(self, action):
            obs, self.obs = self.obs, (result := super().step(action))[0]
            log.append((obs, action, result[1], self.obs, *result[2:4]))
            return result

        def reset(self, **options):
            self.obs, info = super().reset(**options)
            return self.obs, info

    trained = helpers.train(Logged, workers=0, **options).agent
    agent, buffer = build("ppo", Logged, lr=1e-3, **settings), pl.Buffer(64)
    for number, step in enumerate(log, 1):
        buffer.add(*step, mask=Logged.INFO["action_mask"])
        if number % 64 == 0:
            agent.learn(buffer)
    assert agent.updates == trained.updates == 12
    for name, array in agent.arrays().items():
        np.testing.assert_allclose(array, trained.arrays()[name], atol=1e-4, err_msg=name)


def test_memory_and_likelihoods_are_rebuilt_across_calls_to_learn():
    agent, buffer = build("ppo", toys.Recall(), memory=4), pl.Buffer(100)
    states, state = [], None
    for time in range(6):
        action, state = agent.step([time, 1], state)
        states.append(state)
        buffer.add([time, 1], action, 0, [time + 1, 1], False, False)
        if time == 2:
            stored(buffer, agent)
    steps, _ = stored(buffer, agent)
    np.testing.assert_allclose(steps.memory, states[2:5], atol=1e-6)
    np.testing.assert_allclose(np.exp(steps.log_prob), 0.5, atol=0.02)


def test_steps_join_where_observations_meet_and_are_copied():
    agent, buffer, obs = build("ppo", toys.Match()), pl.Buffer(100), np.zeros(2)
    for env, start, end, truncated in [
        ("a", 0, 1, False),
        ("b", 5, 6, False),
        ("a", 1, 2, False),
        ("a", 7, 8, True),  # After a reset that the buffer was not told of.
        ("a", 8, 9, False),
    ]:
        obs[:] = start
        buffer.add(obs, 0, 1, np.full(2, end), False, truncated, env=env)
    steps, continues = stored(buffer, agent)
    assert steps.obs["obs"][:, 0].tolist() == [0, 1, 7, 8, 5]
    assert continues.tolist() == [True, False, False, False, False]
    assert not steps.terminated.any()


@pytest.mark.parametrize("stores_early", [False, True])
def test_capacity_counts_steps_however_short_the_episodes(stores_early):
    agent, buffer = build("dqn", toys.Match()), pl.Buffer(10)
    for time in range(25):
        buffer.add([time, 0], 0, 0, [time + 1, 0], time % 4 == 0, False)
        if stores_early:
            buffer.attach(agent)
    assert len(buffer) == 10
    assert stored(buffer, agent)[0].obs["obs"][:, 0].tolist() == list(range(15, 25))
    assert buffer.steps == 25


def test_images_are_held_once_as_bytes():
    env = toys.Everything()
    agent, buffer = build("sac", env), pl.Buffer(1000)
    buffer.attach(agent)
    stored(play(agent, env, buffer, 100), agent)
    (block,) = buffer.snapshot().blocks
    images = block.read().rows["obs.camera"]
    assert (images.dtype, len(images)) == (np.uint8, 150)  # 50 episodes of 3 frames.


def test_a_mask_given_with_one_step_reaches_the_step_before():
    agent, buffer = build("dqn", toys.Match()), pl.Buffer(10)
    buffer.add([0, 0], 0, 0, [1, 1], False, False)
    buffer.attach(agent)
    buffer.add([1, 1], 1, 0, [2, 2], False, False, mask=[0, 0, 1])
    assert stored(buffer, agent)[0].next_mask.tolist() == [[0, 0, 1], [1, 1, 1]]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"obs": [0, 0, 0]}, r"Step 2 .*obs has shape \(3,\)"),
        ({"next_obs": [0, np.nan]}, "Step 2 .*NaN"),
        ({"action": 2}, "Step 2 .*action holds 2"),
        ({"mask": [1, 0, 1]}, "Step 2 .*mask forbids"),
    ],
)
def test_a_bad_step_is_named_and_costs_only_itself(mistake, message):
    agent, buffer = build("dqn", toys.Match()), pl.Buffer(10)
    good = {"obs": [0, 0], "action": 0, "reward": 1, "next_obs": [0, 0], "terminated": False}
    for step in (good, good | mistake, good):
        buffer.add(**step)
    with pytest.raises(pl.InputError, match=message):
        agent.learn(buffer)
    assert agent.learn(buffer, updates=1)["updates"] == 1
    assert len(buffer) == 2


def test_other_mistakes_get_their_fix():
    env, buffer = toys.Match(), pl.Buffer(10)
    agent = build("ppo", env)
    for attempt, message in [
        (lambda: pl.Buffer(0), "capacity"),
        (lambda: buffer.add([0, 0], 0, np.nan, [0, 0], False, False), "finite"),
        (lambda: buffer.add([0, 0], 0, 0, [0, 0], np.zeros(2), np.zeros(2)), "add_batch"),
        (lambda: buffer.add([0, 0], 0, 0, [0, 0], False, {"info": 1}), "true or false"),
        (lambda: agent.act([0, 0], mask=[0, 0, -np.inf]), "Give 1 for allowed"),
        (lambda: agent.act([[0, 0]] * 3), "act_batch several"),
        (lambda: agent.set(lr={"start": 1, "end": 0}), "its length"),
        (lambda: agent.learn(buffer, updates=3), "only from new steps"),
        (lambda: agent.learn(buffer, updates=0), "updates"),
        (lambda: agent.learn([]), "takes a paceline.Buffer"),
        (lambda: agent.act([0, np.inf]), "NaN or infinity"),
        (lambda: agent.act(env.reset()), "Cannot read obs|shape"),
        (lambda: agent.set(hidden=[8]), "cannot change during a run. These can: lr"),
        (lambda: agent.set(ent_coef=0), "Did you mean 'entropy_coef'"),
        (lambda: play(agent, toys.Match(reuse=True), buffer, 5), "reuses it"),
    ]:
        with pytest.raises(pl.InputError, match=message):
            attempt()
    with pytest.warns(UserWarning, match="Raise its capacity"):
        build("ppo", env).learn(play(agent, env, buffer, 20))
    with pytest.raises(pl.InputError, match="other spaces"):
        build("ppo", toys.Masked()).learn(buffer)


@pytest.mark.slow
def test_mistakes_that_would_harm_learning_get_a_warning():
    def add_episodes(buffer):
        for _ in range(70):
            buffer.add([0, 0], 0, 0, [1, 1], True, False)
        return buffer

    agent = build("ppo", toys.Match(), memory=4)
    agent.act([0, 0], mask=[1, 1, 0])
    with pytest.warns(UserWarning) as warned:  # noqa: PT030
        agent.learn(add_episodes(pl.Buffer(100)))
    assert [str(w.message).split(". ")[1] for w in warned if w.category is UserWarning] == [
        "Pass it mask and next_mask.",
        "Call agent.reset() when an episode begins.",
    ]
    agent = build("dqn", toys.Match(), warmup_steps=100)
    agent.learn(add_episodes(add_episodes(pl.Buffer(1000))))
    with pytest.warns(UserWarning, match="Keep one buffer"):
        agent.learn(add_episodes(pl.Buffer(1000)))


def test_an_array_reused_inside_a_new_dict_is_noticed():
    buffer, state = pl.Buffer(10), np.zeros(2)
    buffer.add({"x": state}, 0, 0, {"x": state}, False, False)
    state += 1
    with pytest.raises(pl.InputError, match="reuses it"):
        buffer.add({"x": state}, 0, 0, {"x": state}, False, False)


def test_steps_do_not_join_across_dropped_ones():
    agent = pl.DQN(**helpers.SMALL["dqn"]).build(spaces.Discrete(2), spaces.Discrete(2))
    buffer = pl.Buffer(8)
    for count in (4, 12):
        for time in range(count):
            buffer.add(0, 0, 1, 0, False, time == count - 1)
        _, continues = stored(buffer, agent)
    assert continues.tolist() == [True] * 7 + [False]


def test_loading_with_the_first_settings_keeps_later_edits(tmp_path):
    algo = pl.PPO(hidden=[4], clip=0.3)
    agent = algo.build(toys.UNBOUNDED, spaces.Discrete(2))
    agent.set(clip=0.1)
    agent.save(tmp_path / "agent")
    with pytest.warns(UserWarning, match="keeps its own clip"):
        assert pl.load(tmp_path / "agent", algo=algo).algorithm.clip == 0.1


def test_two_agents_can_share_a_buffer_and_a_reloaded_one_takes_over(tmp_path):
    env, buffer = toys.Match(), pl.Buffer(1000)
    first, second = build("dqn", env), build("dqn", env)
    play(first, env, buffer, 100)
    assert first.learn(buffer) == second.learn(buffer)
    assert first.weights_sha256() == second.weights_sha256()
    second.save(tmp_path / "agent")
    assert pl.load(tmp_path / "agent").learn(play(first, env, buffer, 10))["updates"] == 5


@pytest.mark.parametrize("mode", ["NEXT_STEP", "DISABLED"])
def test_the_batched_forms_store_exactly_the_real_steps(mode):
    envs = gym.vector.SyncVectorEnv(
        [toys.Everything] * 3, autoreset_mode=gym.vector.AutoresetMode[mode]
    )
    agent, buffer = build("ppo", toys.Everything, memory=4), pl.Buffer(100)
    obs, _ = envs.reset(seed=0)
    for _ in range(6):
        actions = agent.act_batch(obs, mask=[toys.Everything.INFO["action_mask"]] * 3)
        assert actions in envs.action_space
        next_obs, rewards, terminated, truncated, _ = envs.step(actions)
        step = obs, actions, rewards - 0.01, next_obs, terminated, truncated
        buffer.add_batch(*step, resets_on_next_step=mode == "NEXT_STEP")
        obs = envs.reset()[0] if mode == "DISABLED" and terminated.all() else next_obs
    steps, _ = stored(buffer, agent)
    assert steps.terminated.tolist() == [False, True] * (6 if mode == "NEXT_STEP" else 9)


def test_each_env_of_a_batch_has_its_own_memory():
    agent = build("ppo", toys.Recall(True), memory=4)
    obs = np.float32([[1, 0], [-1, 0], [3, 3]])
    first = agent.act_batch(obs, deterministic=True)
    agent.reset([False, True, False])
    second = agent.act_batch(obs, deterministic=True)
    assert (first == second).ravel().tolist() == [False, True, False]
    _, state = agent.step(obs[2])
    assert agent.step(obs[2], state, deterministic=True)[0] == pytest.approx(second[2], abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("algo", SMALL)
def test_a_masked_action_is_never_taken(algo):
    env, buffer = toys.Masked(), pl.Buffer(1000)
    agent, rng = build(algo, env), np.random.default_rng(0)
    for _ in range(3):  # Through warm-up and beyond.
        masks = np.eye(4, dtype=bool)[rng.integers(4, size=256)] | (rng.random((256, 4)) < 0.3)
        obs = [{"action_mask": mask, "parts": (1, [0.0, 0.0])} for mask in masks]
        for deterministic in (False, True):
            assert masks[np.arange(256), agent.act_batch(obs, deterministic=deterministic)].all()
        agent.learn(play(agent, env, buffer, 64))


def test_an_edit_replaces_a_schedule_and_is_saved(tmp_path):
    env, buffer = toys.Match(), pl.Buffer(100)
    algo = pl.PPO(**helpers.SMALL["ppo"], entropy_coef={"start": 1, "end": 0})
    agent = algo.build(env.observation_space, env.action_space, steps=200)

    def next_value(agent):
        return agent.learn(play(agent, env, buffer, 50))["entropy_coef"]

    assert [next_value(agent), next_value(agent)] == [1, 0.75]
    agent.set(entropy_coef=pl.Schedule(start=4, end=2))  # Over the rest of the run.
    agent.save(tmp_path / "agent")
    agent = pl.load(tmp_path / "agent")
    assert [next_value(agent), next_value(agent)] == [4, 3]
    agent.set(entropy_coef=0.1)
    assert next_value(agent) == 0.1


def test_a_loop_logs_to_a_folder_that_the_tools_read(out):
    env, buffer, threads = toys.Match(), pl.Buffer(100), threading.active_count()
    agent = build("ppo", env)
    with pl.RunLog(out, agent, env="toys:Match") as log:
        for _ in range(2):
            metrics = agent.learn(play(agent, env, buffer, 64))
            agent.set(lr=0.5 / agent.steps)
            log.write(agent.steps, metrics, return_mean=np.float32(3))
        assert (pl.status(out)["status"], threading.active_count()) == ("running", threads)
        with pytest.raises(pl.InputError, match="single numbers"):
            log.write(1, name="text")
    assert [(r["steps"], r["updates"]) for r in helpers.records(out / "metrics.jsonl")] == [
        (64, 4),
        (128, 8),
    ]
    assert [e.step for e in EventAccumulator(str(out)).Reload().Scalars("loss")] == [64, 128]
    assert [e["settings"]["lr"] for e in helpers.events(out, "set")] == [0.5 / 64, 0.5 / 128]
    assert helpers.summary(out)["weights_sha256"] == pl.load(out).weights_sha256()
    assert (pl.status(out)["status"], pl.status(out)["return_mean"]) == ("finished", 3)
    assert len(pl.evaluate(out, episodes=2, workers=0).returns) == 2

    with pytest.raises(pl.InputError, match="already in use"):
        pl.RunLog(out)
    with pytest.raises(pl.InputError, match="loop of your own"):
        pl.train(out=out, resume=True)
    with pytest.raises(pl.InputError, match="not the one in"):
        pl.RunLog(out, build("ppo", env), resume=True)
    pl.set(out, clip=0.1)
    agent = pl.load(out)
    with pytest.raises(KeyError), pl.RunLog(out, agent, resume=True) as again:  # noqa: PT012
        again.write(130, loss=1)
        raise KeyError
    assert (again.run_id, agent.algorithm.clip) == (log.run_id, 0.1)
    assert (len(helpers.records(out / "metrics.jsonl")), pl.status(out)["status"]) == (3, "failed")


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 255, (84, 84, 3), np.uint8),
        spaces.Box(0, 255, (4, 36, 48), np.uint8),
        spaces.Box(0, 255, (2, 20, 20, 3), np.uint8),
        spaces.Box(0, 255, (4, 3, 20, 20), np.uint8),
        spaces.Box(0, 1, (10, 10, 4), bool),
        spaces.Box(0, 1, (3, 7, 7), np.float32),
        spaces.Box(0, 255, (12, 12), np.uint8),
    ],
    ids=lambda space: str(space.shape),
)
def test_images_of_any_layout_get_a_cnn(space):
    agent = pl.DQN(hidden=[]).build(space, spaces.Discrete(2))
    first = agent.state.weights.trunk.encoder.cnns["obs"].layers[0]
    channels = np.prod(space.shape) // np.prod(sorted(space.shape)[-2:])
    assert len(first.dense.weight) == first.size**2 * channels
    assert agent.act(space.sample()) in (0, 1)

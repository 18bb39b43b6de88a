"""Hindsight replay: which goals are drawn, what a relabelled step holds, and that it pays."""

import collections
import warnings

import goal_envs
import helpers
import numpy as np
import pytest
from helpers import slow
from hypothesis import given
from hypothesis import strategies as st
from learning import learn, score

import paceline as pl
from paceline.core.rows import Segment, Status, blank_segment
from paceline.replay import hindsight
from paceline.replay.links import NO_ROW

BITS = pl.Spec.from_spaces(goal_envs.Bits(2).observation_space, goal_envs.Bits(2).action_space)


def filled(statuses, envs=0, capacity=100):
    segment = blank_segment(BITS, 0, len(statuses) - 1)
    segment.rows["status"], segment.rows["env"] = statuses, envs
    buffer = pl.Buffer(capacity)
    buffer.extend(segment)
    return buffer


def futures(buffer, step, draws=3000):
    ids = np.full(draws, step)
    return collections.Counter(buffer.episodes.future_steps(buffer, np.random.default_rng(0), ids))


def test_a_goal_is_drawn_evenly_from_the_rest_of_a_finished_episode():
    buffer = filled([0, 0, 1, 1, 1, 1, 3, 1], envs=[0, 1, 0, 1, 0, 1, 0, 1])
    assert futures(buffer, 2) == pytest.approx({2: 1000, 4: 1000, 6: 1000}, rel=0.1)
    assert futures(buffer, 6).keys() == {6}
    assert futures(buffer, 3).keys() == {NO_ROW}  # Env 1 is still playing.


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 5)), min_size=1, max_size=1500))
def test_goals_stay_in_their_episode_as_the_buffer_wraps(moves):
    buffer, row = pl.Buffer(5), blank_segment(BITS, 0)
    episodes, running, finished = [], {}, set()
    for env, ending in moves * 40:
        row.rows["env"], row.rows["status"] = env, max(1, ending - 1) if env in running else 0
        episodes.append(running.setdefault(env, len(episodes)))
        if row.rows["status"] > Status.MIDDLE:
            finished |= {running[env]} if row.rows["status"] != Status.LOST else set()
            del running[env]
        buffer.extend(Segment(*row))
        if len(episodes) % 97 == 0 and len(buffer):
            rng = np.random.default_rng(0)
            ids = buffer.sample(rng, 8)
            for step, later in zip(
                ids, buffer.episodes.future_steps(buffer, rng, ids), strict=True
            ):
                assert (later != NO_ROW) == (episodes[step] in finished)
                assert later == NO_ROW or (later >= step and episodes[later] == episodes[step])
        if len(episodes) > 1200:
            break


def test_a_relabelled_step_has_the_new_goals_reward_and_ending():
    buffer = filled([0, 2] * 4)
    steps = buffer.transitions(np.array([1, 3, 5, 7]))
    steps.next_obs[hindsight.ACHIEVED][:] = [0, 1]
    # The first two reached their goal. The others terminated for another reason.
    steps.next_obs[hindsight.DESIRED][:] = [[0, 1], [0, 1], [1, 1], [1, 1]]
    steps.reward[:] = 7
    goals, chosen = np.array([[0, 1], [1, 0], [1, 0]]), np.array([True, True, True, False])
    hindsight.relabel(steps, BITS, chosen, goals, hindsight.goal_function(goal_envs.Bits(2)))
    assert steps.reward[:, 0].tolist() == [0, -1, -1, 7]
    assert steps.terminated.tolist() == [True, False, True, True]
    assert steps.obs[hindsight.DESIRED].tolist() == [*goals.tolist(), [0, 0]]
    assert steps.next_obs[hindsight.DESIRED].tolist() == [*goals.tolist(), [1, 1]]
    assert not buffer.records(np.arange(8)).rows[hindsight.DESIRED].any()


@pytest.mark.parametrize(("her", "share"), [(True, 0.8), (1, 0.5), (9, 0.9)])
def test_her_sets_the_share_of_steps_that_are_relabelled(her, share):
    env, buffer = goal_envs.Bits(2), pl.Buffer(9)
    agent = pl.DQN(her=her, hidden=[]).build(env.observation_space, env.action_space)
    agent.set_goal_env(env)
    zeros = {key: np.zeros(2, np.int8) for key in env.observation_space}
    obs = zeros | {"desired_goal": np.ones(2, np.int8)}
    buffer.add(obs, 0, -1, obs, False, True)
    buffer.attach(agent)
    _, batch = agent._sample(buffer, np.random.default_rng(0), 50)
    assert 1 - batch.steps.obs[hindsight.DESIRED].mean() == pytest.approx(share, abs=0.03)


def test_the_envs_state_is_refused_since_its_goal_cannot_be_relabelled():
    with pytest.raises(pl.InputError, match="give its key as critic_state"):
        pl.SAC(her=True, critic_state=True)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_compute_reward_may_take_batches_or_single_goals(count):
    achieved, desired = np.zeros((count, 2)), np.array([[0, 0], [0, 1], [0, 0]])[:count]
    for env, shift in (goal_envs.Point(), 0), (goal_envs.Bits(2), -1):
        rewards = hindsight.goal_function(env)(achieved, desired).reward
        assert rewards.tolist() == [1 + shift, shift, 1 + shift][:count]


@pytest.mark.slow
def test_dqn_flips_twelve_bits_only_with_hindsight():
    settings = {"steps": 16_000, "hidden": [128], "gamma": 0.9, "batch_size": 64, "n_step": 1}
    env = goal_envs.Bits, {"bits": 12}
    scores = [score(learn("dqn", *env, her=her, **settings), *env) for her in (True, False)]
    assert scores[0] > -7  # The best is about -5.
    assert scores[1] < -11


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "more"), [("sac", {}), ("td3", {"frame_stack": 2})])
def test_a_point_reaches_its_goal(algo, more):
    settings = {"steps": 8000, "hidden": [64, 64], "gamma": 0.9, "tau": 0.05, "her": True, **more}
    run = pl.train(goal_envs.Point, algo, workers=0, progress=False, **settings)
    assert score(run.agent, goal_envs.Point, {}) > 13  # Of about 16.5.


@pytest.mark.slow
def test_it_repeats_on_any_workers_and_resumes(out):
    def weights(**options):
        run = helpers.train(goal_envs.Bits, "dqn", her=True, envs=2, **options)
        return run.summary["weights_sha256"]

    assert weights(workers=0) == weights(workers=2, out=out) != weights(workers=0, seed=1)
    assert pl.train(out=out, resume=True, steps=512, progress=False).summary["updates"] == 224


@pytest.mark.parametrize(("how", "fault"), [slow("hang", "hang"), slow("exit", "crash")])
def test_a_fault_in_compute_reward_is_named_and_changes_nothing(how, fault, out, tmp_path):
    kwargs = {"how": how, "marker": str(tmp_path / "marker")}
    run = helpers.train(goal_envs.Bits, "dqn", her=True, env_kwargs=kwargs, step_timeout=1, out=out)
    (event,) = helpers.events(out, "fault")
    assert (event["fault"], "her calls" in event["message"]) == (fault, True)
    clean = helpers.train(goal_envs.Bits, "dqn", her=True)
    assert run.summary["weights_sha256"] == clean.summary["weights_sha256"]


@pytest.mark.slow
def test_a_reward_that_compute_reward_does_not_give_gets_a_warning():
    options = {"her": True, "workers": 0, "steps": 64}
    with pytest.warns(UserWarning, match="mixes two tasks"):
        helpers.train(goal_envs.Bits, "dqn", wrappers="ClipReward(-0.5, 0)", **options)
    with warnings.catch_warnings(action="error"):
        helpers.train(goal_envs.Point, "sac", env_params={"radius": 1}, **options)


def test_rewards_that_differ_are_counted_across_updates():
    check = hindsight.RewardCheck()
    with warnings.catch_warnings(action="error"):
        for step in range(31):  # Three of the first sixteen, and then three of fifteen.
            check.add(np.zeros((1, 1)), np.full((1, 1), step % 16 < 3))
    with pytest.warns(UserWarning, match="mixes two tasks"):
        check.add(np.zeros((1, 1)), np.ones((1, 1)))


def test_episodes_that_never_end_get_a_warning():
    with pytest.warns(UserWarning, match="her has had no effect"):
        futures(filled([0] + [1] * 10_001), 10_000)
    with warnings.catch_warnings(action="error"):
        futures(filled([0] + [1] * 10_000 + [3]), 10_000)


@pytest.mark.slow
def test_compute_reward_is_asked_only_about_goals_that_the_env_gave():
    assert helpers.train(goal_envs.NonzeroGoals, "sac", her=True, workers=0).summary["updates"]


@pytest.mark.slow
def test_a_compute_reward_that_keeps_raising_ends_the_run_with_its_error():
    with pytest.raises(pl.RunError, match="no reward today"):
        helpers.train(goal_envs.Broken, "dqn", her=True, retry_time=0.5, stall_timeout=30)


def test_a_loop_of_your_own_gives_the_env():
    env, buffer = goal_envs.Bits(), pl.Buffer(100)
    agent = pl.DQN(her=True, **helpers.SMALL["dqn"]).build(env.observation_space, env.action_space)
    obs, _ = env.reset(seed=0)
    for _ in range(8):
        next_obs, reward, terminated, truncated, _ = env.step(action := agent.act(obs))
        buffer.add(obs, action, reward, obs := next_obs, terminated, truncated)
    with pytest.raises(pl.InputError, match="set_goal_env"):
        agent.learn(buffer, updates=2)
    agent.set_goal_env(env)
    assert agent.learn(buffer, updates=2)["updates"] == 2


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPole-v1", {}, "achieved_goal and desired_goal"),
        (goal_envs.Unrewarded, {}, "a method compute_reward"),
        (goal_envs.TwoArguments, {}, r"compute_reward\(achieved_goal, desired_goal, info\)"),
        (goal_envs.ReadsInfo, {}, r"reads info\['effort'\]"),
        (goal_envs.Bits, {"n_step": 3}, "n_step must be 1 with her"),
        (goal_envs.Bits, {"memory": 4}, "cannot go with memory"),
        (goal_envs.Bits, {"obs_keys": "observation"}, "see the key desired_goal"),
        (goal_envs.Bits, {"max_instances": 1}, "an env of its own"),
        (goal_envs.Bits, {"her": "final"}, "her is true or false, or else should be a number"),
    ],
)
def test_bad_input_is_refused_with_the_fix(env, options, message):
    with pytest.raises(pl.InputError, match=message):
        helpers.train(env, "dqn", **{"her": True, "workers": 0, **options})

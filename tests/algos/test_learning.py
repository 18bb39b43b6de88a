"""Tiny tasks that each algorithm must learn, and probes whose right value is known."""

import helpers
import pytest
import toys
from learning import QUICK, learn, score

ALGOS = list(QUICK)
QUICK["simpleq"] = QUICK["dqn"]
QUICK["td3"] = QUICK["sac"]
QUICK["a2c"] = QUICK["impala"] = {
    "hidden": [32],
    "steps": 12_000,
    "rollout_steps": 32,
    "lr": {"start": 1e-2, "end": 5e-4},
}


def probe(algo, env, obs, **env_kwargs):
    """SAC's values include entropy, which a tiny temperature that cannot grow keeps out of them."""
    extra = {"initial_temperature": 1e-6, "target_entropy": -50} if algo == "sac" else {}
    agent = learn(algo, env, env_kwargs | {"continuous": algo == "sac"}, gamma=0.9, **extra)
    return [agent.value(one) for one in obs]


@pytest.mark.parametrize(
    ("algo", "actions"),
    [
        ("ppo", "discrete"),
        helpers.slow("ppo", "box"),
        helpers.slow("ppo", "unbounded"),
        ("ppo", "mixed"),
        ("dqn", "discrete"),
        ("sac", "box"),
        helpers.slow("sac", "discrete"),
        ("sac", "mixed"),
        ("td3", "box"),
        ("a2c", "mixed"),
        ("impala", "mixed"),
        ("simpleq", "discrete"),
    ],
)
def test_learns_inside_the_action_space(algo, actions):
    kwargs = {"actions": actions}
    assert score(learn(algo, toys.Match, kwargs, gamma=0.5), toys.Match, kwargs) > 9


@pytest.mark.slow
@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize(("scale", "shift", "pay"), [(1000, 5e4, 0.01), (1e-5, 1e-3, 1e4)])
def test_learns_at_any_scale(algo, scale, shift, pay):
    actions = "box" if algo == "sac" else "discrete"
    kwargs = {"actions": actions, "scale": scale, "shift": shift, "pay": pay}
    assert score(learn(algo, toys.Match, kwargs, gamma=0.5), toys.Match, kwargs) > 9 * pay


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"prioritized": True}, {"double": False, "dueling": False, "n_step": 1}], ids=str
)
def test_dqn_variants_learn(settings):
    assert score(learn("dqn", toys.Match, {}, gamma=0.5, **settings), toys.Match, {}) > 9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "actions"), [("dqn", "discrete"), ("sac", "mixed"), ("td3", "box")]
)
def test_quantile_critics_learn(algo, actions):
    kwargs = {"actions": actions}
    assert score(learn(algo, toys.Match, kwargs, gamma=0.5, quantiles=8), toys.Match, kwargs) > 9


@pytest.mark.slow
@pytest.mark.parametrize("pace", ["serial", "realtime"])
def test_learns_at_the_other_paces(pace):
    kwargs = {"jitter": 1e-4}
    assert (
        score(learn("ppo", toys.Match, kwargs, gamma=0.5, pace=pace, steps=10_000), toys.Match, {})
        > 9
    )


@pytest.mark.slow
@pytest.mark.parametrize("algo", ALGOS)
def test_learns_among_allowed_actions_from_a_tree_of_observations(algo):
    assert score(learn(algo, toys.Masked, {}), toys.Masked, {}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("algo", ALGOS)
def test_memory_carries_a_cue_across_steps(algo):
    kwargs, settings = {"continuous": algo == "sac"}, {"memory": 8, "sequence_length": 8}
    assert score(learn(algo, toys.Recall, kwargs, **settings), toys.Recall, kwargs) == 1


@pytest.mark.slow
def test_the_cue_is_lost_without_memory():
    assert score(learn("ppo", toys.Recall, {}), toys.Recall, {}) < 0.8


@pytest.mark.parametrize("algo", ["ppo", "sac"])
@pytest.mark.slow
def test_images_trees_mixed_actions_masks_and_memory_work_together(algo):
    # Without the bonus, PPO now and then settles on one side before it has learned to remember.
    bonus = {"entropy_coef": 0.02} if algo == "ppo" else {}
    agent = learn(algo, toys.Everything, {}, memory=8, sequence_length=4, lr=3e-3, **bonus)
    assert score(agent, toys.Everything, {}) == 1


@pytest.mark.slow
def test_impala_learns_from_weights_that_are_far_behind():
    assert score(learn("impala", toys.Match, {}, gamma=0.5, policy_lag=8), toys.Match, {}) > 9


@pytest.mark.slow
@pytest.mark.parametrize("algo", [*ALGOS, "a2c", "impala"])
def test_a_time_limit_bootstraps(algo):
    assert probe(algo, toys.Constant, [[1.0]]) == pytest.approx([10], rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("algo", ALGOS)
def test_the_bootstrap_uses_the_final_observation_not_the_next_episodes_first(algo):
    assert probe(algo, toys.Corridor, [0, 1, 2], cut=True) == pytest.approx([8.1, 9, 10], rel=0.04)


@pytest.mark.parametrize("algo", [*ALGOS, *map(helpers.slow, ["simpleq", "a2c", "impala"])])
def test_values_are_discounted_and_end_at_termination(algo):
    assert probe(algo, toys.Corridor, [0, 1, 2]) == pytest.approx([0.81, 0.9, 1], abs=0.02)


@pytest.mark.parametrize("algo", ALGOS)
def test_a_constant_feature_and_no_reward_stay_finite(algo):
    values = probe(algo, toys.Constant, [[1.0], [0.0]], reward=0.0)
    assert values[0] == pytest.approx(0, abs=0.01)
    assert abs(values[1]) < 100

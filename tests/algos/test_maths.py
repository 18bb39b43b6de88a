"""The pure functions, against numbers worked by hand."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from paceline.algos import a2c, dqn, impala, iql, ppo, sac, td3
from paceline.algos.actor_critic import Targets
from paceline.algos.rollout import Rollout
from paceline.algos.shared import cloning
from paceline.algos.shared.critics import TwinCritics, quantile_loss
from paceline.algos.shared.returns import (
    discounted_sums,
    gae,
    importance_weights,
    n_step_returns,
)
from paceline.core.noise import uniform_noise
from paceline.core.specs import Spec
from paceline.nets import gradient_steps, optimizers
from paceline.nets.distributions import Branches, ClippedNormal, squashed_normal, to_normal
from paceline.nets.encoders.convolution import Convolution
from paceline.nets.layers import Dense
from paceline.nets.normalizers import Moments, without_outliers
from paceline.nets.trunk import Trunk


def column(*values):
    return np.array(values, np.float32)[:, None]


def flags(*values):
    return np.array(values, bool)


def test_advantages_stop_at_termination_and_bootstrap_at_a_cut():
    # Two episodes. The first terminates; the second is cut where the value is 10.
    # Errors: 1 + 0.5 * 2 - 1 = 1;  2 - 2 = 0;  3 + 0.5 * 4 - 3 = 2;  4 + 0.5 * 10 - 4 = 5.
    advantages = gae(
        rewards=column(1, 2, 3, 4),
        values=column(1, 2, 3, 4),
        next_values=column(2, 99, 4, 10),
        terminated=flags(0, 1, 0, 0),
        continues=flags(1, 0, 1, 0),
        gamma=0.5,
        gae_lambda=0.8,
    )
    assert_allclose(advantages, column(1, 0, 2 + 0.4 * 5, 5))


def test_each_reward_stream_has_its_own_gamma():
    ones, zeros = np.ones((3, 2), np.float32), np.zeros((3, 2), np.float32)
    gamma = np.array([0.5, 1.0])
    advantages = gae(ones, zeros, zeros, flags(0, 0, 1), flags(1, 1, 0), gamma, 1)
    assert_allclose(advantages, [[1.75, 3], [1.5, 2], [1, 1]])


@given(st.lists(st.tuples(st.floats(-9, 9), st.sampled_from([0, 0.5, 0.99, 1])), min_size=1))
def test_discounted_sums_equal_the_plain_recursion(pairs):
    expected, total = [], 0.0
    for term, decay in reversed(pairs):
        total = term + decay * total
        expected.insert(0, total)
    terms, decays = (column(*values) for values in zip(*pairs, strict=True))
    assert_allclose(discounted_sums(terms, decays), column(*expected), atol=1e-4)


def test_n_step_returns_shorten_at_an_episodes_end():
    rewards = np.array([[1, 2, 4], [1, 2, 99], [1, 99, 99]], np.float32)[..., None]
    happened = np.array([[1, 1, 1], [1, 1, 0], [1, 0, 0]], bool)
    total, discount = n_step_returns(rewards, happened, flags(0, 1, 0), 0.5)
    assert_allclose(total, column(3, 2, 1))
    assert_allclose(discount, column(0.125, 0, 0.5))


def test_the_surrogate_caps_gains_but_not_losses():
    ratio, advantage = jnp.array([1.5, 0.5, 1.5, 0.5, 1.1]), jnp.array([2, 2, -2, -2, 1])
    assert_allclose(ppo.clipped_surrogate(ratio, advantage, 0.2), [2.4, 1, -3, -1.6, 1.1], 1e-6)


def test_importance_weights_are_truncated():
    now, then = np.log([0.2, 0.5, 0.9]), np.log([0.4, 0.5, 0.1])
    assert_allclose(importance_weights(now, then, 2), [0.5, 1, 2], 1e-6)


@pytest.mark.parametrize(
    ("given", "expected"),
    [([1, 3], [-1, 1]), ([7], [0]), ([2, 2], [0, 0]), ([0, 0.1], [-0.1, 0.1])],
)
def test_standardized(given, expected):
    assert_allclose(ppo.standardized(np.array(given, float), np.full(2, 5.0)), expected, 1e-6)


def rollout_of_three():
    """Two steps that end in termination, then one that is cut where the value is 10."""
    ends = flags(0, 1, 0)[:, None], flags(1, 0, 0)
    return Rollout(column(1, 2, 3), *ends, None, None, column(4, 1, 2), column(1, 99, 10), 0.5)


def test_vtrace_scales_each_error_and_what_flows_back():
    # Errors: 1 + 0.5 * 1 - 4 = -2.5;  2 - 1 = 1;  3 + 0.5 * 10 - 2 = 6.
    rho, trace = np.array([0.8, 0.5, 1]), np.array([0.4, 1, 1])
    values, advantages = impala.vtrace(rollout_of_three(), rho, trace)
    assert_allclose(values, column(4 + 0.8 * -2.5 + 0.5 * 0.4 * 0.5, 1.5, 8), 1e-6)
    assert_allclose(advantages, column(1 + 0.5 * 1.5 - 4, 1, 6), 1e-6)


def test_vtrace_on_policy_gives_plain_returns():
    values, _ = impala.vtrace(rollout_of_three(), np.ones(3), np.ones(3))
    assert_allclose(values, column(2, 2, 8))


def test_the_policy_gradient_is_the_weighted_advantage():
    targets = Targets(None, np.array([1.0, 0.5]), np.array([2.0, -8.0]), None)
    gradient = jax.grad(lambda x: a2c.policy_loss(x, targets, {})["policy_loss"])(jnp.zeros(2))
    assert_allclose(gradient, [-1, 2])


def test_the_entropy_of_epsilon_greedy():
    assert_allclose(dqn.greedy_entropy(0.5, jnp.array([2, 1])), [0.562335, 0], atol=1e-6)


def test_a_critic_averages_its_discrete_terms_over_the_probabilities():
    terms = jnp.array([[10.0, 1, 3, 100, 200]])  # A base, and two branches of two choices.
    critics, probs = (
        TwinCritics((lambda x: terms, lambda x: -terms)),
        jnp.array([[0.5, 0.5, 0, 1]]),
    )
    assert_allclose(critics(jnp.zeros((1, 1)), jnp.zeros((1, 0)), probs), [[[[212]]], [[[-212]]]])


def test_double_q_evaluates_the_online_networks_allowed_choice():
    values, scores = jnp.array([[10.0, 20, 30]] * 2), jnp.array([[3.0, 2, 1]] * 2)
    mask = np.array([[1, 1, 1], [0, 1, 1]], bool)
    assert_allclose(
        dqn.q_targets(np.ones(2), np.full(2, 0.5), values[:, None], scores, mask), [[6], [11]]
    )


def test_dueling_values_average_to_the_state_value():
    assert_allclose(dqn.dueling_values(jnp.array([[5.0]]), jnp.array([[1.0, 2, 6]])), [[3, 4, 8]])


def test_replay_weights_favour_the_rarely_drawn():
    assert_allclose(dqn.replay_weights(np.array([1.0, 4, 16]), 0.5), [1, 0.5, 0.25])


def test_soft_targets_take_the_lower_critic_and_add_entropy():
    atoms = TwinCritics(()).target_atoms(jnp.array([[4.0, 9], [6, 7]]).reshape(2, 2, 1, 1))
    targets = sac.soft_targets(column(1, 1), column(0.5, 0), atoms, jnp.array([0.2, 0.2]))
    assert_allclose(targets[..., 0], column(1 + 0.5 * (4 + 0.2), 1), 1e-6)


def test_actor_loss_trades_value_against_entropy():
    assert_allclose(sac.actor_loss(column(4, 7), jnp.array([-0.5, -1.5])), (0.5 - 4 + 1.5 - 7) / 2)


@pytest.mark.parametrize(("quantiles", "value"), [(None, 1), (2, (1 + 5 + 2 + 8) / 4)])
def test_the_actor_sees_the_lower_q_value_or_the_mean_quantile(quantiles, value):
    twins = lambda x: jnp.array([[1.0, 5]]), lambda x: jnp.array([[2.0, 8]])
    nothing = jnp.zeros((1, 0))
    assert TwinCritics(twins, quantiles).value(nothing, nothing, nothing)[0, 0] == value


def test_a_target_drops_the_highest_quantiles_of_both_critics_together():
    atoms = jnp.array([[1.0, 2, 3, 4], [0, 7, 9, 8]]).reshape(2, 1, 1, 4)
    kept = TwinCritics((), quantiles=4, dropped=0.25).target_atoms(atoms)
    assert sorted(kept[0, 0].tolist()) == [0, 1, 2, 3, 4, 7]


def test_the_quantile_loss_weighs_each_side_by_its_level():
    # The levels are 1/4 and 3/4. The errors are 0.5 and 3 for the first, and -1.5 and 1 after.
    expected = (0.25 * 0.125 + 0.25 * 2.5 + 0.25 * 1.0 + 0.75 * 0.5) / 4
    assert_allclose(quantile_loss(jnp.array([0.0, 2]), jnp.array([0.5, 3])), expected)


def test_the_quantile_loss_is_least_at_the_quantiles():
    samples = jnp.arange(0.5, 1000)
    gradient = jax.grad(quantile_loss)(jnp.array([125.0, 375, 625, 875]), samples)
    assert_allclose(gradient, 0, atol=2e-4)


def test_target_smoothing_clips_the_noise_and_then_the_action():
    action = td3.smoothed(jnp.array([0.0, 0, 0.8]), jnp.array([1.0, -9, 2]), std=0.2, clip=0.5)
    assert_allclose(action, [0.2, -0.5, 1])


def test_the_expectile_loss_weighs_a_low_estimate_more():
    assert_allclose(iql.expectile_loss(jnp.array([2.0, -1]), 0.7), (0.7 * 4 + 0.3 * 1) / 2)
    # For targets of 0 and 1 in equal shares, the expectile is its own level.
    gradient = jax.grad(lambda v: iql.expectile_loss(jnp.array([0.0, 1]) - v, 0.7))(0.7)
    assert_allclose(gradient, 0, atol=1e-7)


def test_advantage_weights_are_exponential_up_to_a_cap():
    weights = iql.advantage_weights(jnp.array([0.0, -1, 0.5, 99]), 2.0)
    assert_allclose(weights, [1, math.exp(-2), math.e, 100], 1e-6)


def test_a_clones_noise_is_fitted_to_the_steps_that_it_weighs_most():
    errors, weights = jnp.array([[1.0], [5]]), jnp.array([7.0, 1])  # Their weighted RMS is 2.
    assert_allclose(cloning.std_loss(jnp.zeros(1), errors, weights), math.log(2.01) ** 2, 1e-6)
    worst = iql.advantage_weights(jnp.full(2, -1e4), 3.0)
    assert_allclose(cloning.std_loss(jnp.log(jnp.array([1.01])), errors**0, worst), 0, atol=1e-9)


def test_cloning_weighs_each_step():
    errors, log_prob = jnp.array([[1.0, 2], [0, 1]]), jnp.array([-1.0, -2])
    assert_allclose(cloning.loss(errors, log_prob, jnp.array([0.5, 2])), (0.5 * 6 + 2 * 3) / 2)


def test_target_kl_stops_at_one_and_a_half_times_its_value():
    log_prob = jnp.log(jnp.array([2.0]))  # approx_kl is 2 - 1 - ln 2, or 0.3069.
    targets = Targets(np.zeros(1), np.ones(1), np.ones(1), None)
    stops = [ppo.policy_loss(log_prob, targets, {"clip": 0.2, "target_kl": x}) for x in (0.2, 0.21)]
    assert [bool(outputs["stop"]) for outputs in stops] == [True, False]


def test_the_loop_drops_the_step_that_says_stop_and_all_after_it():
    def step(total, batch, context):
        return total + batch, {"seen": batch, "stop": batch == 3}

    total, outputs = gradient_steps.run(step, np.float32(0), np.arange(1.0, 6), None, most=5)
    assert (total, list(outputs), outputs["seen"].tolist()) == (3, ["seen"], [1, 2])


def test_the_temperature_rises_while_entropy_is_short():
    assert jax.grad(sac.temperature_loss)(0.0, -3.0, -1.0) == -2


def test_adams_first_step_moves_each_weight_by_the_learning_rate():
    weights, gradients = {"w": jnp.array([1.0, 1.0])}, {"w": jnp.array([30.0, -40.0])}
    adam = optimizers.adam({"lr": 0.1, "max_grad_norm": 5.0})
    updates, state = adam.update(gradients, adam.init(weights))
    assert_allclose(weights["w"] + updates["w"], [0.9, 1.1], 1e-5)
    assert_allclose(state.mu, [0.3, -0.4], 1e-5)  # A tenth of the gradient clipped to length 5.


def test_the_loop_takes_only_the_steps_asked_for():
    def step(total, batch, factor):
        return total + factor * batch, {"seen": batch}

    total, outputs = gradient_steps.run(step, np.float32(0), np.arange(1.0, 4), 10.0, most=5)
    assert (total, outputs["seen"].tolist()) == (60, [1, 2, 3])


def test_clipped_normal_gives_a_bound_the_whole_tail():
    normal = ClippedNormal(jnp.zeros((3, 1)), jnp.zeros(1), -jnp.ones(1), jnp.ones(1))
    assert_allclose(np.exp(normal.log_prob(column(0, 1, -1))), [0.398942, 0.158655, 0.158655], 1e-5)
    assert_allclose(normal.entropy(), [1.418939] * 3, 1e-6)


def test_squashed_normal_corrects_for_the_tanh():
    action, log_prob = squashed_normal(column(0.5), column(math.log(0.5)), column(1))
    assert_allclose(action, column(0.761594), 1e-5)
    assert_allclose(np.exp(log_prob), [0.241971 / 0.5 / (1 - 0.761594**2)], 1e-5)


def test_branches_ignore_masked_choices():
    mask = np.array([[1, 1, 0, 1, 1]], bool)
    branches = Branches.of(jnp.log(jnp.array([[1.0, 3, 99, 1, 1]])), mask, (3, 2))
    assert_allclose(np.exp(branches.log_prob(jnp.array([[1, 0]]))), [0.75 * 0.5], 1e-6)
    assert_allclose(branches.entropy(), [0.562335 + 0.693147], 1e-5)
    assert branches.mode()[0, 0] == 1


def test_noise_from_consecutive_keys_is_uniform_and_independent():
    count = 40_000
    keys = np.stack([np.arange(count), np.full(count, 7)], axis=1).astype(np.uint32)
    noise = np.asarray(uniform_noise(keys, 3))
    neighbour = np.asarray(uniform_noise(keys + np.uint32([0, 1]), 1))
    series = np.column_stack([noise, np.roll(noise[:, 0], 1), neighbour])
    assert_allclose(np.corrcoef(series.T), np.eye(5), atol=0.02)
    assert_allclose(np.histogram(noise, 10, (0, 1))[0] / noise.size, 0.1, atol=0.004)
    assert_allclose(np.std(to_normal(noise)), 1, atol=0.01)

    logits = jnp.log(jnp.tile(jnp.array([0.2, 0.3, 0.5]), (count, 1)))
    choices = Branches.of(logits, np.ones((count, 3), bool), (3,)).sample(noise)
    assert_allclose(np.bincount(choices[:, 0]) / count, [0.2, 0.3, 0.5], atol=0.01)


@given(st.lists(st.lists(st.floats(-1e6, 1e6), min_size=1), min_size=1))
def test_moments_do_not_depend_on_the_batching(batches):
    moments = Moments.empty((1,))
    for batch in batches:
        moments = moments.updated(np.array(batch)[:, None])
    everything = np.concatenate(batches)
    assert_allclose(moments.mean, [everything.mean()], atol=1e-6)
    assert_allclose(moments.variance, [everything.var()], rtol=1e-6, atol=1e-6)


def test_moments_keep_counting_past_32_bits():
    moments = Moments(np.array(2**33), np.zeros(1), np.ones(1)).updated(np.full((4, 1), 2.0**31))
    assert moments.rows == 2**33 + 4
    assert_allclose(moments.mean, [1.0], 1e-8)


@pytest.mark.parametrize("value", [0, 0.1, -5000])
def test_a_constant_has_a_usable_scale(value):
    moments = Moments.empty((1,)).updated(np.full((30, 1), value, np.float32))
    assert moments.deviation() == max(1, abs(value))
    assert moments.root_mean_square() == pytest.approx(abs(value) or 1)


def test_an_outlier_is_kept_out_of_the_statistics_but_a_rare_signal_is_not():
    batch = np.zeros((100, 2), np.float32)
    batch[:, 0], batch[-3:] = np.arange(100) % 3, [[1e4, 5], [1e12, 0], [1e30, 0]]
    tamed = without_outliers(batch, Moments.empty((2,)), 100)
    assert tamed.max(axis=0).tolist() == [2, 5]


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (4, 2)])
def test_convolution_equals_xlas(size, stride):
    rng, span = np.random.default_rng(0), size // stride
    dense, x = Dense(rng, size * size * 3, 5, 1.0), rng.normal(size=(2, 9, 12, 3)).astype("f")
    kernel = dense.weight.reshape(span, span, stride, stride, 3, 5).swapaxes(1, 2)
    expected = jax.lax.conv_general_dilated(
        x,
        kernel.reshape(size, size, 3, 5),
        (stride, stride),
        "VALID",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    assert_allclose(
        Convolution(dense, size, stride)(jnp.array(x)), expected + dense.bias, atol=1e-5
    )


def test_unrolling_equals_stepping_and_restarts_from_stored_memory():
    rng, spec = (
        np.random.default_rng(0),
        Spec.from_spaces(spaces.Box(0, 1, (2,)), spaces.Discrete(2)),
    )
    trunk = Trunk(rng, spec, lambda inputs: inputs["obs"], memory=3, sequence_length=3)
    obs, stored = rng.normal(size=(6, 2)).astype("f"), rng.normal(size=(6, 3)).astype("f")
    _, unrolled = trunk.unroll({"obs": obs}, stored, flags(0, 0, 1, 0, 0, 0))
    state = None
    for row in range(6):
        state = stored[[row]] if row in (0, 2, 3) else state
        _, state = trunk({"obs": obs[[row]]}, state)
        assert_allclose(unrolled[row], state[0], atol=1e-6)

"""RLlib's multi-agent configs, callbacks, and interfaces for acting."""

import importlib
import json
import pickle

import numpy as np
import pytest
import rllib_envs
import toys
import yaml
from gymnasium import spaces
from paceline.rllib.algorithms import Algorithm, DQNConfig, PPOConfig, SACConfig
from paceline.rllib.core.rl_module import MultiRLModuleSpec, RLModule, RLModuleSpec
from paceline.rllib.env import ParallelPettingZooEnv, PettingZooEnv
from paceline.rllib.policy import Policy, PolicySpec

import paceline as pl
from paceline.algos.shared.exploration import Choice
from paceline.compat.rllib import checkpoints, encoding, sampling
from paceline.compat.rllib import spaces as rllib_spaces
from paceline.compat.rllib.config import ResultConfig
from paceline.compat.rllib.envs.layout import Layout
from paceline.compat.rllib.metrics import MetricsLogger
from paceline.compat.rllib.names import table
from paceline.compat.rllib.translating import plan
from paceline.errors import is_installed

SMALL = {"train_batch_size": 100, "minibatch_size": 50, "num_epochs": 10, "lr": 5e-3, "gamma": 0.3}
SMALL |= {"model": {"fcnet_hiddens": [16]}, "num_env_runners": 0}


def by_size(agent, episode, **more):
    return agent.partition("_")[0]


def signs(kind=PPOConfig, **options):
    config = kind().environment(rllib_envs.Signs).training(**SMALL if kind is PPOConfig else {})
    return config.multi_agent(
        **{"policies": {"big", "small"}, "policy_mapping_fn": by_size, **options}
    )


def match(**options):
    return PPOConfig().environment(lambda config: toys.Match(**config)).training(**SMALL | options)


def translated(config):
    options = plan.checked(config.env_runners(num_env_runners=0).to_dict())
    layout = sampling.find_layout(config.name, options)
    return plan.translate(config.name, options, layout=layout).settings


# Names


def test_every_listed_name_can_be_imported():
    for path, names in table.MODULES.items():
        module = importlib.import_module(f"paceline.rllib.{path}".rstrip("."))
        for name in names if is_installed("torch") else ():
            assert getattr(module, name) is not None


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("import paceline.rllib.algorithms.marwil.marwil", "The algorithms are"),
        ("from paceline.rllib.tune.schedulers import HyperBandScheduler", "Use ASHAScheduler"),
        ("from paceline.rllib.tune.search.optuna import OptunaSearch", "Use grid_search"),
        ("from paceline.rllib.utils import ModelCatalog", "from paceline.rllib.models"),
        ("import paceline.rllib.agents.callbacks", "write paceline.rllib.algorithms"),
        ("from paceline.rllib.examples.rl_modules.classes import Mine", "Copy that class"),
        ("from paceline.rllib import serve", "has no serve"),
    ],
)
def test_any_other_import_says_what_to_use(line, message):
    with pytest.raises(ImportError, match=message):
        exec(line)


def test_a_name_for_annotations_can_be_imported_but_not_used():
    from paceline.rllib.evaluation import RolloutWorker

    assert pickle.loads(pickle.dumps(RolloutWorker)) is RolloutWorker
    with pytest.raises(pl.InputError, match="RolloutWorker is here only for annotations"):
        RolloutWorker()


def test_a_results_config_can_be_dumped():
    assert json.loads(json.dumps(ResultConfig(PPOConfig().to_dict())))["lr"] == 5e-5
    dumped = yaml.safe_load(yaml.safe_dump({"config": ResultConfig(signs().to_dict())}))["config"]
    assert (dumped["env"], dumped["policies"]) == ("rllib_envs:Signs", ["big", "small"])


# Many agents


def test_batches_and_schedules_count_the_envs_steps():
    entries = (settings := translated(signs().training(lr=[[0, 1], [50, 0]])))["policies"]
    assert (entries["big"]["rollout_steps"], entries["small"]["rollout_steps"]) == (100, 200)
    assert (settings["report_every"], entries["big"]["lr"]["steps"]) == (300, 150)
    assert translated(signs(count_steps_by="agent_steps"))["report_every"] == 100
    big, small = translated(signs(DQNConfig, policies_to_train=["small"]))["policies"].values()
    assert (big["frozen"], small["updates_per_step"], small["warmup_steps"]) == (True, 0.5, 2000)


def test_a_policy_may_have_options_of_its_own():
    policies = {"big": PolicySpec(config={"gamma": 0.9}), "small": (None, None, None, {})}
    own = MultiRLModuleSpec({"small": RLModuleSpec(model_config={"fcnet_hiddens": [4]})})
    big, small = translated(signs(policies=policies).rl_module(rl_module_spec=own))[
        "policies"
    ].values()
    assert (big["gamma"], big["hidden"], small["gamma"], small["hidden"]) == (0.9, [16], 0.3, [4])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy_mapping_fn": lambda agent: "smal"}, "no policy 'smal'. Did you mean 'small'"),
        ({"policy_mapping_fn": None}, "Give a policy_mapping_fn"),
        (
            {"policies": {"big": PolicySpec(config={"explore": False}), "small": None}},
            "own explore",
        ),
        ({"policies_to_train": []}, "No policy would learn"),
        ({"policies": {"big": (dict,), "small": None}}, "a Policy of your own is not supported"),
        ({"env": lambda config: toys.Match()}, "the env is no MultiAgentEnv"),
    ],
    ids=range(6),
)
def test_policies_that_cannot_work_are_refused(options, message):
    with pytest.raises(pl.InputError, match=message):
        translated(signs(**options))


@pytest.mark.slow
def test_policies_learn_and_results_sum_over_the_agents(tmp_path):
    algo = signs(policy_mapping_fn=lambda agent, *more: by_size(agent, None)).build()
    last = [algo.train() for _ in range(8)][-1]
    assert last["agent_timesteps_total"] == pytest.approx(2.4 * last["timesteps_total"], abs=3)
    by_agent, by_policy = (
        last["env_runners"]["agent_episode_returns_mean"],
        last["policy_reward_mean"],
    )
    assert last["episode_reward_mean"] == pytest.approx(sum(by_agent.values()))
    assert by_policy["small"] == pytest.approx((by_agent["small_0"] + by_agent["small_1"]) / 2)
    assert (last["episode_len_mean"], {*last["info"]["learner"]}) == (5, {"big", "small"})
    assert algo.compute_single_action([1], policy_id="big", explore=False) == 1

    path = algo.save(tmp_path)
    encoding._remembered.clear()  # As in another process.
    again = Algorithm.from_checkpoint(path, evaluation_config={"explore": False})
    assert again.evaluate()["episode_return_mean"] == 57
    assert (
        Policy.from_checkpoint(f"{path}/policies/small").compute_single_action([-1], explore=False)[
            0
        ]
        == 0
    )


@pytest.mark.slow
def test_only_the_policies_to_train_change_and_a_scripted_one_plays(tmp_path):
    modules = MultiRLModuleSpec({"big": RLModuleSpec(rllib_envs.Perfect)})
    mapping = {"big": "big", "small_0": "learner", "small_1": "fixed"}
    config = signs(policies=[*mapping.values()], policy_mapping_fn=lambda agent: mapping[agent])
    algo = config.rl_module(rl_module_spec=modules, policies_to_train=["learner"]).build()
    before, result = algo.get_weights(), algo.train()
    changed = {k for k, own in algo.get_weights().items() if not same(own, before[k])}
    assert (changed, result["policy_reward_min"]["big"]) == ({"learner"}, 50)

    algo.set_weights({"fixed": (learned := algo.get_weights()["learner"])})
    assert algo.train()["timesteps_total"] == 200
    assert same(algo.get_policy("fixed").get_weights(), learned)
    assert isinstance(RLModule.from_checkpoint(algo.save(tmp_path))["big"], rllib_envs.Perfect)


def same(first, second):
    return all(np.array_equal(first[name], second[name]) for name in first)


@pytest.mark.slow
def test_the_mapping_may_change_with_the_episode_and_repeats_on_any_number_of_workers():
    def weights(workers, each):
        config = signs(
            policy_mapping_fn=lambda agent, episode: ["big", "small"][episode.episode_id % 2]
        )
        algo = config.env_runners(num_env_runners=workers, num_envs_per_env_runner=each).build()
        result = algo.train()
        assert result["policy_reward_max"]["small"] >= 20  # It has played "big".
        return result["hist_stats"], [agent.weights_sha256() for agent in algo.agents.values()]

    assert weights(0, 2) == weights(2, 1)


@pytest.mark.parametrize("is_parallel", [True, False])
def test_a_pettingzoo_wrapper_gives_every_reward_and_ends_once(is_parallel):
    spread = importlib.import_module("mpe2.simple_spread.simple_spread")
    own = spread.parallel_env(max_cycles=3)
    own.reset(seed=0)
    wanted = sum(sum(own.step(dict.fromkeys(own.agents, 1))[1].values()) for _ in range(3))
    make = ParallelPettingZooEnv if is_parallel else PettingZooEnv
    env = make((spread.parallel_env if is_parallel else spread.env)(max_cycles=3))
    obs, total, ends = env.reset(seed=0)[0], 0, []
    for _ in range(3 if is_parallel else 9):
        obs, rewards, terminated, truncated, _ = env.step(dict.fromkeys(obs, 1))
        total, ends = (
            total + sum(rewards.values()),
            [*ends, (terminated["__all__"], truncated["__all__"])],
        )
    assert (total, ends[-1], any(map(any, ends[:-1]))) == (
        pytest.approx(wanted),
        (False, True),
        False,
    )


# Callbacks


@pytest.mark.slow
def test_old_and_new_callbacks_add_their_metrics():
    def log(*, episode, metrics_logger, env, **more):
        assert episode.get_rewards(-1) == episode.get_rewards()[9]
        assert episode.get_infos([-1, 1])[0]["time"] == env.envs[0].unwrapped.time == len(episode)
        metrics_logger.log_value(("own", "return"), episode.get_return(), window=100)
        metrics_logger.log_value("episodes", 1, reduce="sum")

    config = match(num_env_runners=2).callbacks(rllib_envs.OldCallbacks, on_episode_end=log)
    result = [(algo := config.build()).train(), algo.train()][-1]
    own, mean = result["env_runners"], result["episode_reward_mean"]
    assert result["custom_metrics"]["twice_mean"] == pytest.approx(2 * mean)
    assert result["custom_metrics"]["twice_max"] == 2 * result["episode_reward_max"]
    assert (own["own"]["return"], own["episodes"], result["seen"]) == (pytest.approx(mean), 20, 2)
    assert result["hist_stats"]["times"] == [*range(1, 11)] * 20
    assert "twice_mean" in algo.evaluate()["custom_metrics"]


@pytest.mark.slow
def test_a_callback_that_fails_stops_the_run_with_its_cause():
    algo = match().callbacks(on_episode_end=lambda policies: policies["default_policy"]).build()
    with pytest.raises(pl.InputError, match=r"(?s)on_episode_end failed.*not in the worker"):
        algo.train()


def test_logged_values_are_reduced_as_asked():
    logger, result = MetricsLogger(), {}
    for value in 1, 5, 3:
        logger.log_value("ema", value, ema_coeff=0.5)
        logger.log_value("latest", value, window=2)
        logger.log_dict({"a": {"top": value}}, reduce="max")
        logger.log_value("new", value, reduce="sum", clear_on_reduce=True)
    logger.reduce_into(result)
    assert result == {"ema": 3, "latest": 4, "a": {"top": 5}, "new": 9}
    assert logger.peek("new") == 0


# Acting


@pytest.mark.slow
def test_a_policy_and_a_module_act_as_the_algorithm_does(tmp_path):
    algo = match(env_config={"actions": "box"}).build()
    policy, obs = algo.get_policy(), np.float32([1, 0])
    algo.train()
    action = algo.compute_single_action(obs, explore=False)
    scaled, _, extra = policy.compute_single_action(obs, explore=False)
    np.testing.assert_allclose(150 + 50 * scaled, action, rtol=1e-6)
    module = RLModule.from_checkpoint(f"{algo.save(tmp_path)}/learner_group/learner/rl_module")
    ((mean, log_std),) = module["default_policy"].forward_inference({"obs": obs[None]})[
        "action_dist_inputs"
    ]
    assert [mean, log_std] == pytest.approx(extra["action_dist_inputs"])
    assert (mean, log_std) == (
        pytest.approx(scaled[0], abs=1e-5),
        policy.get_weights()["weights/actor/log_std"],
    )


@pytest.mark.slow
def test_one_damaged_checkpoint_does_not_stop_a_restore(tmp_path):
    algo, saved = match().build(), []
    for _ in range(3):
        algo.train()
        saved.append(tmp_path / checkpoints.name_at(algo.iteration))
        algo.save(tmp_path)
    (saved[0] / checkpoints.STATE).write_text("{")
    (saved[2] / checkpoints.AGENTS).write_bytes(b"cut")
    algo.restore(tmp_path)
    assert algo.iteration == 2
    (saved[1] / checkpoints.AGENTS).unlink()
    with pytest.raises(pl.InputError, match="is damaged"):
        algo.restore(tmp_path)


def test_the_outputs_of_a_mixed_action_are_in_rllibs_order():
    actions = spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (2,)), spaces.Box(0, 1, (1,))])
    described = pl.Spec.from_spaces(spaces.Discrete(1), actions).actions
    assert rllib_spaces.distribution_columns(described) == [2, 3, 6, 4, 5, 7, 0, 1]
    assert rllib_spaces.to_gymnasium(described) == actions


# Exploration and distributional DQN


def rule_for(kind, actions, **given):
    options = plan.checked(kind().exploration(exploration_config=given).to_dict())
    layout = Layout({"default_policy": pl.Spec.from_spaces(spaces.Discrete(1), actions)})
    return plan.translate(kind.name, options, layout=layout).settings["exploration"]


def choices(action, scores=(), memory=0, steps=10**6):
    mask = np.isfinite(scores)
    for seed in range(2000):
        rng = np.random.default_rng(seed)
        yield Choice(0, action, np.array(scores), mask, rng, np.zeros(memory), steps, {})


def test_exploration_kinds_draw_as_they_are_defined():
    three, scores = spaces.Discrete(3, start=1), [0, 2 * np.log(3), -np.inf]
    soft = [*map(rule_for(DQNConfig, three, type="SoftQ", temperature=2), choices(2, scores))]
    assert (soft.count(2) / 2000, soft.count(3)) == (pytest.approx(0.75, abs=0.03), 0)
    assert {*map(rule_for(DQNConfig, three, type="Random"), choices(2, scores))} == {1, 2}
    noise = rule_for(SACConfig, spaces.Box(-2, 2, (1,)), type="GaussianNoise", final_scale=0.5)
    assert np.std([*map(noise, choices(0.0))]) == pytest.approx(0.5 * 0.1 * 2, rel=0.1)
    assert np.std([*map(noise, choices(0.0, steps=0))]) == pytest.approx(4 / 12**0.5, rel=0.1)


def test_curiosity_and_atoms_become_settings():
    curious = PPOConfig().exploration(exploration_config={"type": "Curiosity", "eta": 0.5})
    assert translated(curious.environment("CartPole-v1"))["curiosity"] == 0.5
    atoms = DQNConfig().environment("CartPole-v1").training(num_atoms=51, v_min=-5, v_max=5)
    assert translated(atoms)["quantiles"] == 51
    with pytest.raises(pl.InputError, match=r"'ParameterNoise' is not supported.*SoftQ"):
        translated(atoms.exploration(exploration_config={"type": "ParameterNoise"}))

"""RLlib's names: what each option becomes, and scripts as their users wrote them."""

import gc
import importlib
import math
import sys
from datetime import timedelta

import helpers
import numpy as np
import psutil
import pytest
import toys
from gymnasium import spaces
from paceline.rllib.algorithms.ppo import PPOConfig
from paceline.rllib.connectors.env_to_module import FlattenObservations
from paceline.rllib.tune.registry import register_env

import paceline as pl
from paceline import rllib
from paceline.compat.rllib import checkpoints, options, results, sampling
from paceline.compat.rllib.envs.layout import Layout
from paceline.compat.rllib.names import table
from paceline.compat.rllib.translating import plan
from paceline.compat.rllib.tuning import tuned_examples
from paceline.config.resolving import resolve
from paceline.display import console
from paceline.rllib import air, tune

EXAMPLES = helpers.TESTS.parent / "examples" / "rllib"


def resolved_config(config, offset=0):
    settings = plan.translate(config.name, plan.checked(config.to_dict()), offset).settings
    return resolve("CartPole-v1", None, settings)


@pytest.mark.parametrize("name", options.DEFAULTS)
def test_every_algorithms_defaults_translate(name):
    expected = {"A3C": "impala"}.get(name, name.lower())
    assert resolved_config(rllib.AlgorithmConfig.named(name)()).algorithm.name == expected


@pytest.mark.parametrize("option", [True, False])
def test_actions_in_input_normalized_describes_the_input(option):
    config = rllib.SACConfig().offline_data(actions_in_input_normalized=option)
    assert resolved_config(config).settings.actions_in_input_normalized is None
    config.offline_data(input_="logged")
    assert resolved_config(config).settings.actions_in_input_normalized is option


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [None, 500])
def test_offline_sac_mentions_the_capacity_only_if_it_was_set(capacity, capsys):
    options._printed_notes.clear()
    config = rllib.SACConfig().offline_data(input_="logged")
    if capacity:
        config.training(replay_buffer_config={"capacity": capacity})
    assert not resolved_config(config).warnings
    console.flush()
    assert ("capacity has no effect" in capsys.readouterr().err) == bool(capacity)


def test_old_and_current_names_give_the_same_run():
    old = PPOConfig().rollouts(num_rollout_workers=3, num_envs_per_worker=2)
    old.training(num_sgd_iter=6, sgd_minibatch_size=50, model={"fcnet_hiddens": [8]})
    old.lr_schedule = [[0, 1e-3], [100, 1e-3], [300, 0]]
    new = PPOConfig().env_runners(num_env_runners=3, num_envs_per_env_runner=2)
    new.training(num_epochs=6, minibatch_size=50, lr=[[100, 1e-3], [300, 0]])
    new.rl_module(model_config={"fcnet_hiddens": [8]})
    assert resolved_config(old).to_config() == resolved_config(new).to_config()
    ppo = (resolved := resolved_config(new)).algorithm
    assert (resolved.envs, ppo.epochs, ppo.clip, ppo.hidden, new.num_sgd_iter) == (
        6,
        6,
        0.3,
        (8,),
        6,
    )
    assert [ppo.lr.at(x) for x in (50, 200)] == [
        1e-3,
        resolved_config(new, offset=200).algorithm.lr.at(0),
    ]


@pytest.mark.parametrize("workers", [0, 1, 7])
def test_updates_per_step_are_those_of_one_worker(workers):
    def ratio(config, **settings):
        config.rollouts(num_rollout_workers=workers, batch_mode="complete_episodes", **settings)
        return resolved_config(config).algorithm.updates_per_step

    assert [ratio(x()) for x in (rllib.SimpleQConfig, rllib.DQNConfig, rllib.SACConfig)] == [
        0.25,
        1,
        1,
    ]
    assert ratio(rllib.DQNConfig(), n_step=2, num_envs_per_worker=4) == 1 / 8
    assert ratio(rllib.DQNConfig(), training_intensity=8) == 8 / 32


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c.training(noisy=True), "noisy=True is not supported"),
        (lambda c: c.training(gama=1), "does not support 'gama'. Did you mean 'gamma'"),
        (lambda c: c.training(model={"custom_model": "x"}), "no custom_model 'x'"),
        (lambda c: c.training(train_batch_size=0), "train_batch_size should be"),
        (lambda c: c.training(model={"fcnet_hidens": []}), "Did you mean 'fcnet_hiddens'"),
        (lambda c: c.training(replay_buffer_config={"learning_starts": 0}), "num_steps_sampled"),
        (lambda c: c.training(grad_clip=-1), "grad_clip should be"),
        (lambda c: c.multi_agent(policies_to_train=["a"]), "'a', which is no policy"),
        (lambda c: c.callbacks(on_sample_end=print), "on_sample_end would never be called"),
        (lambda c: c.training(lr=[[0, 1], [5, 2], [9, 3]]), "lr should be a number, or"),
        (lambda c: c.training(lr=tune.grid_search([1, 2])), r"lr is a search.*tune.Tuner\(.DQN"),
        (lambda c: c.training(model={"fcnet_hiddens": [tune.randint(1, 9)]}), "fcnet_hiddens/0 is"),
        (
            lambda c: tune.Tuner(
                "DQN", param_space=c, run_config=air.RunConfig(stop={"episode_reward": 1})
            ),
            "No result will have",
        ),
        (lambda c: tune.TuneConfig(scheduler="asha"), "scheduler is not supported"),
        (lambda c: air.CheckpointConfig(num_to_keep=-1), "num_to_keep should be"),
        (lambda c: tune.quniform(0, 1, 0), "should be above 0"),
        (lambda c: c.training(model={"use_lstm": True, "max_seq_len": 0}), "max_seq_len should"),
        (lambda c: c.evaluation(evaluation_config={"horizon": 0}), "horizon should"),
        (lambda c: rllib.Algorithm.from_checkpoint("nowhere"), "no checkpoint at nowhere"),
    ],
    ids=range(19),
)
def test_what_is_not_supported_is_refused_by_name(change, message):
    with pytest.raises(pl.InputError, match=message):
        change(rllib.DQNConfig().environment("CartPole-v1")).build()


def test_the_oldest_spellings_of_the_sac_examples():
    old = {"horizon": 200, "no_done_at_end": True, "prioritized_replay": True, "buffer_size": 900}
    old |= {"tau": 1.0, "target_network_update_freq": 32, "metrics_smoothing_episodes": 5}
    sac = resolved_config(rllib.SACConfig.from_dict(old)).algorithm
    assert (sac.tau, sac.replay_size, sac.activation) == (1 / 32, 900, "relu")
    assert not resolved_config(
        rllib.DQNConfig().training(prioritized_replay=False)
    ).algorithm.prioritized


def test_idioms_of_real_scripts():
    config = rllib.DQNConfig().environment("CartPole-v1", env_config=None)
    config.training(replay_buffer_config=config.replay_buffer_config.update({"capacity": 5000}))
    assert (resolved_config(config).algorithm.replay_size, config.env_config) == (5000, {})
    assert (config.algo_class, config.evaluation_config) == (rllib.DQN, {"explore": False})
    assert type(config.to_dict()) is dict  # Or yaml.safe_dump would refuse it.
    assert tune.TuneConfig(time_budget_s=timedelta(minutes=2)).time_budget_s == 120
    assert importlib.import_module("paceline.rllib.train").RunConfig is air.RunConfig
    metrics = importlib.import_module("paceline.rllib.utils.metrics")
    key = f"{metrics.EVALUATION_RESULTS}/{metrics.ENV_RUNNER_RESULTS}/{metrics.EPISODE_RETURN_MEAN}"
    known = results.metric_names([], evaluates=True)
    assert key in known
    assert {*table.METRICS.values()} <= {part for name in known for part in name.split("/")}


def test_no_lr_gives_adams_own_and_a_replay_batch_size_is_left_out():
    assert resolved_config(PPOConfig().training(lr=None)).algorithm.lr == 1e-3
    config = rllib.SACConfig().training(replay_buffer_config={"replay_batch_size": 5})
    assert resolved_config(config).algorithm.batch_size == 256


@pytest.mark.parametrize(
    ("actions", "nats", "key", "wanted"),
    [
        (spaces.Box(-1, 1, (4,)), -6, "target_entropy", -1.5),
        (spaces.Discrete(4), math.log(2), "target_entropy_share", 0.5),
    ],
)
def test_a_target_entropy_is_that_of_the_whole_action(actions, nats, key, wanted):
    opts = plan.checked(rllib.SACConfig().training(target_entropy=nats).to_dict())
    layout = Layout({"default_policy": pl.SAC().build(spaces.Discrete(2), actions).spec})
    assert plan.needs_layout(opts)
    assert plan.translate("SAC", opts, layout=layout).settings[key] == pytest.approx(wanted)


def test_flattening_for_some_agents_says_that_it_is_for_all(capsys):
    options._printed_notes.clear()
    flatten = FlattenObservations(multi_agent=True, agent_ids={"a"})
    resolved_config(PPOConfig().env_runners(env_to_module_connector=lambda env: flatten))
    console.flush()
    assert "agent_ids has no effect" in capsys.readouterr().err


def test_tunes_file_loggers_are_taken_and_its_trackers_say_what_to_use():
    from paceline.rllib.air.integrations.wandb import WandbLoggerCallback
    from paceline.rllib.tune.logger import CSVLoggerCallback, TBXLoggerCallback

    air.RunConfig(callbacks=[CSVLoggerCallback(), TBXLoggerCallback()])
    with pytest.raises(pl.InputError, match="callbacks is not supported"):
        air.RunConfig(callbacks=[object()])
    with pytest.raises(pl.InputError, match="Weights & Biases, with track"):
        WandbLoggerCallback(project="mine")


def test_sac_says_when_an_option_reaches_further_or_is_overruled(capsys):
    options._printed_notes.clear()
    own = {"policy_model_config": {"fcnet_hiddens": [4]}, "lr": 0.1, "critic_lr": 0.2}
    resolved_config(rllib.SACConfig.from_dict(own))
    console.flush()
    layers, rate = capsys.readouterr().err.splitlines()
    assert ("apply to both" in layers, "critic_lr has no effect" in rate) == (True, True)


def test_ignored_options_are_reported_once_and_ignored_keys_get_their_spelling(capsys):
    options._printed_notes.clear()
    for _ in range(2):
        resolved = resolved_config(
            rllib.DreamerV3Config().framework("tf2").training(model={"batch_size_B": 1})
        )
    console.flush()
    first, second = capsys.readouterr().err.splitlines()
    assert (first.split()[1], resolved.algorithm.batch_size) == ("framework", 16)
    assert "model['batch_size_B'] is ignored" in second
    assert ".training(batch_size_B=...)" in second


def test_the_samplers_keep_to_their_ranges():
    def drawn(sampler):
        return {sampler.draw(np.random.default_rng(seed)) for seed in range(200)}

    assert drawn(tune.quniform(0.5, 1.6, 0.5)) == {0.5, 1, 1.5}
    assert drawn(tune.qrandint(2, 6, 2)) == {2, 4, 6}
    assert (
        drawn(tune.lograndint(1, 4)) == drawn(tune.randint(1, 4)) == drawn(tune.choice([1, 2, 3]))
    )


class Indexed(toys.Match):
    def __init__(self, config):
        super().__init__(pay=config["pay"])
        self.index = config.worker_index * 10 + config.vector_index

    def step(self, action):
        return *super().step(action)[:4], {"index": self.index}


def small(**settings):
    register_env("indexed", Indexed)
    config = (
        PPOConfig()
        .environment("indexed", env_config={"pay": 2})
        .rollouts(num_workers=1, num_envs_per_worker=2)
    )
    config.training(
        train_batch_size=256, sgd_minibatch_size=64, num_sgd_iter=10, lr=5e-3, gamma=0.5
    )
    return config.training(model={"fcnet_hiddens": [16]}, **settings)


def test_the_workers_of_a_registered_env_need_no_jax():
    def make(config):
        from paceline.rllib.env import MultiAgentEnv  # noqa: F401

        assert {"jax", "pydantic"}.isdisjoint(sys.modules)
        return toys.Match()

    given = plan.checked(PPOConfig().environment(make).callbacks(on_episode_end=print).to_dict())
    env, _ = sampling.env_for("PPO", given, sampling.find_layout("PPO", given))
    with helpers.pool_of(env, retry_time=0.01) as pool:
        pool.wait()
    assert pool.events == []


@pytest.mark.slow
def test_an_algorithm_trains_acts_saves_and_restores(tmp_path):
    algo = small(
        evaluation_interval=6, evaluation_duration=35, evaluation_duration_unit="timesteps"
    ).build()
    iterations = [algo.train() for _ in range(6)]
    last = iterations[-1]
    assert (last["timesteps_total"], last["num_env_steps_trained"]) == (1536, 1536)
    assert last["learners"]["__all_modules__"]["num_env_steps_trained_lifetime"] == 15_360
    assert last["config"]["num_epochs"] == last["config"].get("num_sgd_iter") == 10
    assert last["episodes_total"] == sum(x["episodes_this_iter"] for x in iterations) == 152
    assert last["episode_reward_mean"] == last["env_runners"]["episode_return_mean"] > 8
    assert (last["paceline"]["info/index"], last["evaluation"]["episodes_this_iter"]) == (10.5, 4)
    assert math.isfinite(last["info"]["learner"]["default_policy"]["learner_stats"]["vf_loss"])
    assert [algo.compute_single_action([x, 0], explore=False) for x in (-1, 1)] == [-1, 1]

    again = rllib.Algorithm.from_checkpoint(algo.save(tmp_path).checkpoint.path)
    assert isinstance(again, rllib.PPO)
    assert again.agent.weights_sha256() == algo.agent.weights_sha256()
    assert (again.train()["timesteps_total"], again.iteration) == (1792, 7)
    with pytest.raises(pl.InputError, match="has been built"):
        algo.config.lr = 0.5
    other = rllib.PPO(small().training(observation_filter="MeanStdFilter", horizon=4))
    with pytest.raises(pl.InputError, match="The saved weights do not fit"):
        other.restore(tmp_path)
    assert other.train()["episode_len_mean"] == 4
    rllib.shutdown()
    with pytest.raises(pl.InputError, match="has been stopped"):
        algo.train()


@pytest.mark.slow
def test_saving_into_one_folder_loses_nothing_and_keeps_the_envs_arguments(tmp_path):
    own = {"pay": 2, "goal": (1, 2), "walls": {(0, 1): True, 3: [tmp_path]}, "odd": {"!path": 1}}
    config = small().environment(env_config=own).evaluation(evaluation_config={"horizon": 3})
    algo, saved = config.build(), {}
    for _ in range(2):
        algo.train()
        saved[algo.agent.weights_sha256()] = algo.save(tmp_path)
    for weights, path in saved.items():
        assert pl.load(checkpoints.read(path).weights).weights_sha256() == weights
    assert (len(saved), checkpoints.read(tmp_path).config().env_config) == (2, own)
    assert algo.evaluate()["episode_len_mean"] == 3
    algo.stop()

    earlier = results.Totals(iterations=1)  # As when the script is run again, for less long.
    config.environment(env_config={"f": lambda: 0})
    checkpoints.write(tmp_path / checkpoints.name_at(1), algo.agents, config, earlier)
    assert checkpoints.read(tmp_path).totals == earlier
    with pytest.raises(pl.InputError, match="could not store its env_config"):
        rllib.Algorithm.from_checkpoint(tmp_path)


@pytest.mark.slow
def test_a_trial_that_fails_keeps_its_last_iteration(tmp_path):
    def stop(trial, result):
        if result["training_iteration"] == 3:
            raise ZeroDivisionError

    saving = air.CheckpointConfig(num_to_keep=2, checkpoint_frequency=1)
    run = air.RunConfig(stop=stop, storage_path=tmp_path, checkpoint_config=saving, verbose=0)
    (result,) = grid = tune.Tuner("PPO", param_space=small(), run_config=run).fit()
    assert "ZeroDivisionError" in str(result.error)
    copy = result.checkpoint.to_directory(tmp_path / "copy")
    assert checkpoints.read(copy).totals.iterations == 3
    (_, second), _ = result.best_checkpoints
    assert (second["training_iteration"], result.metrics["config"]["num_epochs"]) == (2, 10)
    assert [*grid.get_dataframe("timesteps_total", "min")["training_iteration"]] == [1]


@pytest.mark.slow
def test_algorithms_that_are_never_stopped_leave_nothing_running():
    before = len(psutil.Process().children())
    gc.disable()
    try:
        for _ in range(3):
            algo = small().build()
            algo.train()
        del algo
    finally:
        gc.enable()
    assert len(psutil.Process().children()) == before


@pytest.mark.slow
def test_a_tuned_example_runs_its_grid_and_names_the_line_of_a_mistake(tmp_path, monkeypatch):
    text = """
match-ppo:
    env: toys:Match
    run: PPO
    stop: {sampler_results/episode_reward_mean: 99, timesteps_total: 5e2}
    config:
        framework: torch
        num_workers: 1
        lambda: {grid_search: [0.1, 0.9]}
        train_batch_size: 256
        model: {fcnet_hiddens: [16]}
"""
    (file := tmp_path / "a.yaml").write_text(text)
    done = helpers.run("rllib", file, "--out", tmp_path)
    assert (done.returncode, done.stdout.count("after 512 steps")) == (0, 2), done.stderr
    assert (tmp_path / "match-ppo/trial-2/checkpoint_000002/agent.safetensors").exists()
    for right, wrong, message in [
        ("framework", "use_gae", "7: use_gae='torch' is not supported"),
        ("fcnet_hiddens", "fcnet_hidens", "11: model does not support 'fcnet_hidens'"),
        ("timesteps_total", "timesteps", "5: No result will have"),
    ]:
        file.write_text(text.replace(right, wrong))
        with pytest.raises(pl.InputError, match=f"a.yaml:{message}"):
            tuned_examples.run_file(file, tmp_path)


def output_of(script, *arguments, folder):
    options = {"cwd": folder, "timeout": 600, "env": helpers.AS_USERS_COMPILE}
    return helpers.run_python(EXAMPLES / script, *arguments, **options).splitlines()


@pytest.mark.slow
def test_the_tuner_script(tmp_path):
    assert output_of("tuner.py", folder=tmp_path)[-1] == "Iterations: 3"


@pytest.mark.slow
def test_the_script_that_builds_trains_and_then_searches(tmp_path):
    """On Match, since after two iterations on MountainCar any policy scores -200."""
    for name in "tuner.py", "build_and_train.py":
        text = (EXAMPLES / name).read_text()
        (tmp_path / name).write_text(text.replace("MountainCar-v0", "toys:Match"))
    lines = output_of(tmp_path / "build_and_train.py", 2, folder=tmp_path)
    assert lines[1].startswith("2 2002 ")
    assert (lines[2], lines[-1]) == ("Evaluation: 10.0", "Trials: 3")
    assert 'tune.Tuner("DQN", param_space=config' in lines[3]


@pytest.mark.slow
def test_the_script_with_dreamer_runs_in_a_loop(tmp_path):
    """benchmarks/rllib_scripts.py makes all ten runs."""
    lines = output_of("dreamer_in_a_loop.py", 1, 2, folder=tmp_path)
    assert lines == [f"Run {run} 1024 1024 51" for run in range(2)]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 7])
def test_more_workers_make_the_same_updates_for_each_step(workers):
    """benchmarks/rllib_scripts.py goes on until both have learned."""
    config = (
        rllib.SimpleQConfig().environment("CartPole-v1").training(model={"fcnet_hiddens": [16]})
    )
    algo = config.rollouts(num_rollout_workers=workers, batch_mode="complete_episodes").build()
    result = [algo.train() for _ in range(3)][-1]
    algo.stop()
    steps = result["timesteps_total"] - config.num_steps_sampled_before_learning_starts
    updates = result["num_env_steps_trained"] / config.train_batch_size
    assert updates / steps == pytest.approx(0.25, abs=0.001)

"""Translates an RLlib config's options to the settings of a `Trainer`."""

import contextlib
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from paceline.compat.rllib import blocks, options
from paceline.compat.rllib.options import Options, note, note_no_effect
from paceline.compat.rllib.results import Batching
from paceline.errors import InputError, nearest
from paceline.settings.base import SettingError, Settings
from paceline.settings.values import Count, Positive, Seconds, Share, Whole

_NO_CLIPPING = 1e9
_MAX_UPDATE_EVERY = 32
_SAC_DEFAULT_LR = options.DEFAULTS["SAC"]["critic_lr"]
_RLLIB_NAMES = {
    "rollout_steps": "train_batch_size",
    "epochs": "num_sgd_iter",
    "clip": "clip_param",
    "hidden": "fcnet_hiddens",
    "activation": "fcnet_activation",
    "entropy_coef": "entropy_coeff",
    "value_coef": "vf_loss_coeff",
    "max_grad_norm": "grad_clip",
    "replay_size": "capacity",
    "warmup_steps": "num_steps_sampled_before_learning_starts",
}


class TrainerPlan(NamedTuple):
    settings: dict[str, Any]
    workers: int
    """As RLlib counts them, so it may be 0 although Paceline uses one worker."""
    envs_per_worker: int
    batching: Batching
    min_first_steps: int
    """The first iteration takes at least this many steps."""


class _NumericOptions(Settings):
    """Validates the options used in arithmetic here, so that an error names RLlib's key."""

    num_rollout_workers: Whole | None
    num_envs_per_worker: Count
    min_sample_timesteps_per_iteration: Whole | None
    min_time_s_per_iteration: Seconds | None
    metrics_num_episodes_for_smoothing: Count
    evaluation_interval: Whole | None
    evaluation_duration: Count
    rollout_fragment_length: Count | None = None
    train_batch_size: Count = 1
    training_intensity: Positive | None = None
    training_ratio: Positive = 1.0
    batch_size_B: Count = 1  # noqa: N815
    batch_length_T: Count = 1  # noqa: N815
    n_step: Count = 1
    horizon: Count | None
    tau: Share = 1.0
    target_network_update_freq: Whole = 0


def checked(given: Options) -> dict[str, Any]:
    """`given`, validated, with its numbers parsed and their "auto" replaced by None."""
    numbers: dict[str, Any] = {
        key: None if given[key] == "auto" else given[key]
        for key in given.keys() & _NumericOptions.model_fields
    }
    if given["evaluation_duration"] == "auto":
        key = "evaluation_duration"
        raise SettingError(f"{key}='auto' is not supported. Give a number.", key)
    numbers["min_time_s_per_iteration"] = numbers["min_time_s_per_iteration"] or None
    if given["evaluation_duration_unit"] not in ("episodes", "timesteps"):
        raise InputError("evaluation_duration_unit should be 'episodes' or 'timesteps'.")
    evaluation, keys = given["evaluation_config"], ("explore", "env", "env_config", "horizon")
    blocks.check_keys(evaluation, "evaluation_config", *keys, ignored=("input", "input_"))
    blocks.NestedNumbers(horizon=evaluation.get("horizon"))
    return dict(given) | _NumericOptions(**numbers).chosen()


def translate(name: str, opts: Options, offset: int = 0) -> TrainerPlan:
    """`opts` comes from `checked`. Schedules continue from step `offset`, as after a restore."""
    asked, envs_per_worker = opts["num_rollout_workers"], opts["num_envs_per_worker"]
    workers = options.DEFAULT_WORKERS.get(name, 0) if asked is None else asked
    envs = max(1, workers) * envs_per_worker
    settings = {"envs": envs, "seed": opts["seed"] or 0, "preset": False}
    # Unless 0 workers are asked for, use at least one: an env that hangs in it can be replaced.
    settings |= {"workers": max(1, workers) if asked is None else asked, "gamma": opts["gamma"]}
    if opts["sample_timeout_s"]:
        settings["step_timeout"] = opts["sample_timeout_s"]
    if not opts["explore"]:
        note("explore=False applies to evaluation and compute_single_action, not training.")
    settings |= _TRANSLATORS[name](opts, offset)
    rows = settings["batch_size"] * settings.get("batch_length", 1)  # In one update.
    steps, min_first_steps = opts["min_sample_timesteps_per_iteration"] or 1, 0  # In one iteration.
    if name == "DreamerV3":  # Its first iteration collects a whole batch, and learns from it.
        steps, min_first_steps = max(steps, math.ceil(rows / opts["training_ratio"])), rows
        settings["warmup_steps"] = max(0, rows - steps)
    if is_on_policy := "rollout_steps" in settings:
        steps = settings["rollout_steps"] * math.ceil(steps / settings["rollout_steps"])
    else:
        settings["update_every"] = blocks.largest_divisor(steps, _MAX_UPDATE_EVERY)
    if opts.get("input_", "sampler") != "sampler":
        settings |= {"demos": opts["input_"], "offline": True, "warmup_steps": 0, "envs": None}
        settings["eval_every"] = 2**62  # Never: `Algorithm` evaluates by `evaluation_interval`.
        settings["actions_in_input_normalized"] = opts["actions_in_input_normalized"]
        default_capacity = options.DEFAULTS[name]["replay_buffer_config"]["capacity"]
        if settings.pop("replay_size") != default_capacity:
            note_no_effect("The replay buffer's capacity", "offline, it holds the whole input")
    settings["report_every"] = steps
    batching = Batching(rows, is_on_policy)
    return TrainerPlan(settings, workers, envs_per_worker, batching, min_first_steps)


@contextlib.contextmanager
def errors_with_rllib_names(name: str) -> Iterator[None]:
    """Reword an error about Paceline's settings, so that it names the options they came from."""
    try:
        yield
    except SettingError as error:
        batch_sizes = {"PPO": "sgd_minibatch_size", "DreamerV3": "batch_size_B"}
        names = _RLLIB_NAMES | {"batch_size": batch_sizes.get(name, "train_batch_size")}
        message = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(error))
        raise SettingError(message, names.get(error.key, error.key)) from None


def _on_policy(opts: Options, offset: int, rollout: int) -> dict[str, Any]:
    entropy = opts["entropy_coeff_schedule"] or opts["entropy_coeff"]
    return blocks.network(opts, opts["model"]) | {
        "rollout_steps": rollout,
        "batch_size": rollout,
        "lr": blocks.scheduled("lr", opts["lr_schedule"] or opts["lr"], offset),
        "entropy_coef": blocks.scheduled("entropy_coeff", entropy, offset),
        "value_coef": opts["vf_loss_coeff"],
        "max_grad_norm": opts["grad_clip"] or _NO_CLIPPING,
        "initial_std": 1.0,
    }


def _synchronous(opts: Options, offset: int) -> dict[str, Any]:
    if opts["rollout_fragment_length"]:
        note_no_effect("rollout_fragment_length", "train_batch_size is split evenly among the envs")
    return _on_policy(opts, offset, opts["train_batch_size"]) | {"gae_lambda": opts["lambda_"]}


def _ppo(opts: Options, offset: int) -> dict[str, Any]:
    return _synchronous(opts, offset) | {
        "algo": "ppo",
        "batch_size": opts["sgd_minibatch_size"],
        "epochs": opts["num_sgd_iter"],
        "clip": opts["clip_param"],
    }


def _a2c(opts: Options, offset: int) -> dict[str, Any]:
    return _synchronous(opts, offset) | {"algo": "a2c"}


def _a3c(opts: Options, offset: int) -> dict[str, Any]:
    note("A3C runs as IMPALA: one learner, with V-trace for the workers' older weights.")
    if opts["lambda_"] != 1:
        note_no_effect("lambda_", "V-trace has none")
    rollout = (opts["rollout_fragment_length"] or 10) * opts["num_envs_per_worker"]
    return _on_policy(opts, offset, rollout) | {"algo": "impala"}


def _replay(opts: Options) -> dict[str, Any]:
    """By default, one update for each fragment from one worker, however many workers there are."""
    fragment = opts["rollout_fragment_length"] or opts.get("n_step", 1)
    default, intensity = 1 / (fragment * opts["num_envs_per_worker"]), opts["training_intensity"]
    return {
        "updates_per_step": intensity / opts["train_batch_size"] if intensity else default,
        "batch_size": opts["train_batch_size"],
        "warmup_steps": opts["num_steps_sampled_before_learning_starts"],
        "tau": opts["tau"],
        "n_step": opts.get("n_step", 1),
    }


def _simple_q(opts: Options, offset: int) -> dict[str, Any]:
    given = opts["exploration_config"]
    keys = "type", "initial_epsilon", "final_epsilon", "epsilon_timesteps", "warmup_timesteps"
    blocks.check_keys(given, "exploration_config", *keys)
    if (kind := given.get("type", "EpsilonGreedy")) != "EpsilonGreedy":
        raise InputError(f"exploration_config's type {kind!r} is not supported. Use EpsilonGreedy.")
    if (epsilon := opts["epsilon"]) is None:
        start = given.get("warmup_timesteps", 0)
        end = start + given.get("epsilon_timesteps", 10_000)
        first, last = given.get("initial_epsilon", 1.0), given.get("final_epsilon", 0.02)
        epsilon = [(start, first), (end, last)]
    settings = blocks.network(opts, opts["model"]) | _replay(opts)
    settings |= blocks.replay_buffer(opts, may_prioritize="dueling" in opts)  # Only DQN has that.
    return settings | {
        "algo": "simpleq",
        "lr": blocks.scheduled("lr", opts["lr_schedule"] or opts["lr"], offset),
        "epsilon": blocks.scheduled("epsilon", epsilon, offset),
        "target_update_steps": opts["target_network_update_freq"] or 1,
        "max_grad_norm": opts["grad_clip"] or _NO_CLIPPING,
    }


def _dqn(opts: Options, offset: int) -> dict[str, Any]:
    settings = _simple_q(opts, offset)
    settings |= {"algo": "dqn", "double": opts["double_q"], "dueling": opts["dueling"]}
    return settings | {"hidden": [*settings["hidden"], *(opts["hiddens"] or ())]}


def _sac(opts: Options, offset: int) -> dict[str, Any]:
    rates = opts["optimization_config"]
    others = "actor_learning_rate", "entropy_learning_rate"
    blocks.check_keys(rates, "optimization_config", "critic_learning_rate", ignored=others)
    if opts["q_model_config"] and opts["policy_model_config"] not in ({}, opts["q_model_config"]):
        note_no_effect("policy_model_config", "the actor has the critics' layers")
    elif bool(opts["q_model_config"]) != bool(opts["policy_model_config"]):
        note("SAC's actor and critics have the same layers here, so yours apply to both.")
    if (opts["lr_schedule"] or opts["lr"]) and (rates or opts["critic_lr"] != _SAC_DEFAULT_LR):
        note_no_effect("critic_lr", "lr applies to all the networks")
    if (period := opts["target_network_update_freq"] * _replay(opts)["updates_per_step"]) > 1:
        note(f"SAC's target moves at every update here, by tau / {period:g}.")
    if opts["target_entropy"] not in ("auto", None):
        raise InputError("target_entropy is supported only as 'auto'. paceline.SAC takes a number.")
    model = opts["model"] | (opts["q_model_config"] or opts["policy_model_config"])
    lr = opts["lr_schedule"] or opts["lr"] or rates.get("critic_learning_rate", opts["critic_lr"])
    sac = {"algo": "sac", "lr": blocks.scheduled("lr", lr, offset), "normalize_rewards": False}
    sac |= {"initial_temperature": opts["initial_alpha"], "tau": opts["tau"] / max(1, period)}
    return blocks.network(opts, model) | _replay(opts) | blocks.replay_buffer(opts, False) | sac


def _dreamer(opts: Options, offset: int) -> dict[str, Any]:
    for key in opts["model"]:
        meant = nearest(key, options.DEFAULTS["DreamerV3"])
        fix = f" Write .training({meant}=...) for it to apply." if meant else ""
        note(f"model[{key!r}] is ignored, as it is by RLlib's DreamerV3.{fix}")
    return blocks.replay_buffer(opts, False) | {
        "algo": "dreamerv3",
        "size": opts["model_size"],
        "training_ratio": opts["training_ratio"],
        "batch_size": opts["batch_size_B"],
        "batch_length": opts["batch_length_T"],
        "horizon": opts["horizon_H"],
        "gae_lambda": opts["gae_lambda"],
        "entropy_coef": opts["entropy_scale"],
        "reward_loss_coef": 1,
        "lr": blocks.scheduled("world_model_lr", opts["world_model_lr"], offset),
    }


_TRANSLATORS: dict[str, Callable[[Options, int], dict[str, Any]]] = {
    "PPO": _ppo,
    "A2C": _a2c,
    "A3C": _a3c,
    "SimpleQ": _simple_q,
    "DQN": _dqn,
    "SAC": _sac,
    "DreamerV3": _dreamer,
}

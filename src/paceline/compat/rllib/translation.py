"""A config's options, as a `Trainer`'s settings."""

import contextlib
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from paceline.compat.rllib import blocks, options
from paceline.compat.rllib.results import Training
from paceline.compat.rllib.session import session
from paceline.errors import InputError, nearest
from paceline.settings.base import SettingError, Settings
from paceline.settings.values import Count, Positive, Seconds, Share, Whole

_NO_CLIPPING = 1e9
_LONGEST_SEGMENT = 32
_SAC_RATE = options.DEFAULTS["SAC"]["critic_lr"]
_THEIR_NAMES = {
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

Options = Mapping[str, Any]


class Translated(NamedTuple):
    settings: dict[str, Any]
    workers: int
    envs_each: int
    """As RLlib counts them."""
    training: Training
    first_steps: int
    """The first iteration lasts at least this long."""


class _Numbers(Settings):
    """Those that are reckoned with here, so that a mistake is named as the user wrote it."""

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
    numbers: dict[str, Any] = {
        key: None if given[key] == "auto" else given[key]
        for key in given.keys() & _Numbers.model_fields
    }
    if given["evaluation_duration"] == "auto":
        raise InputError("evaluation_duration='auto' is not supported. Give a number.")
    numbers["min_time_s_per_iteration"] = numbers["min_time_s_per_iteration"] or None
    if given["evaluation_duration_unit"] not in ("episodes", "timesteps"):
        raise InputError("evaluation_duration_unit should be 'episodes' or 'timesteps'.")
    blocks.only(
        given["evaluation_config"],
        "evaluation_config",
        "explore",
        "env",
        "env_config",
        "horizon",
        idle=("input", "input_"),
    )
    blocks.Lengths(horizon=given["evaluation_config"].get("horizon"))
    return dict(given) | _Numbers(**numbers).chosen()


def translate(name: str, c: Options, offset: int = 0) -> Translated:
    """`c` has been `checked`. Schedules go on from `offset` steps, as after a restore."""
    asked = c["num_rollout_workers"]
    workers, each = (
        options.USUAL_WORKERS.get(name, 0) if asked is None else asked,
        c["num_envs_per_worker"],
    )
    settings = {"envs": max(1, workers) * each, "seed": c["seed"] or 0, "preset": False}
    # Unless told to keep the envs in this process, there is a worker, which can be replaced.
    settings |= {"workers": max(1, workers) if asked is None else asked, "gamma": c["gamma"]}
    if c["sample_timeout_s"]:
        settings["step_timeout"] = c["sample_timeout_s"]
    if not c["explore"]:
        session.note("explore=False applies to evaluation and compute_single_action, not training.")
    settings |= _TRANSLATORS[name](c, offset)
    rows = settings["batch_size"] * settings.get("batch_length", 1)
    least = c["min_sample_timesteps_per_iteration"] or 1
    if "rollout_steps" in settings:
        rollout = settings["rollout_steps"]
        steps = rollout * math.ceil(least / rollout)
    else:
        steps = max(least, math.ceil(rows / c["training_ratio"]) if name == "DreamerV3" else 1)
        settings["update_every"] = blocks.largest_divisor(steps, _LONGEST_SEGMENT)
    if name == "DreamerV3":  # Its first iteration fills a batch, and learns from it.
        settings["warmup_steps"] = max(0, rows - steps)
    if c.get("input_", "sampler") != "sampler":
        settings |= {"demos": c["input_"], "offline": True, "warmup_steps": 0, "envs": None}
        settings["eval_every"] = 2**62  # RLlib's own evaluation takes its place.
        settings["actions_in_input_normalized"] = c["actions_in_input_normalized"]
    first_steps = rows if name == "DreamerV3" else 0
    training = Training(rows, "rollout_steps" in settings)
    return Translated(settings | {"report_every": steps}, workers, each, training, first_steps)


@contextlib.contextmanager
def in_their_words(name: str) -> Iterator[None]:
    """A refusal of one of Paceline's settings names the option that it came from."""
    try:
        yield
    except SettingError as error:
        own = {"PPO": "sgd_minibatch_size", "DreamerV3": "batch_size_B"}
        theirs = _THEIR_NAMES | {"batch_size": own.get(name, "train_batch_size")}
        message = re.sub(r"\w+", lambda word: theirs.get(word[0], word[0]), str(error))
        raise InputError(message) from None


def _on_policy(c: Options, offset: int, rollout: int) -> dict[str, Any]:
    return blocks.network(c, c["model"]) | {
        "rollout_steps": rollout,
        "batch_size": rollout,
        "lr": blocks.scheduled("lr", c["lr_schedule"] or c["lr"], offset),
        "entropy_coef": blocks.scheduled(
            "entropy_coeff", c["entropy_coeff_schedule"] or c["entropy_coeff"], offset
        ),
        "value_coef": c["vf_loss_coeff"],
        "max_grad_norm": c["grad_clip"] or _NO_CLIPPING,
        "initial_std": 1.0,
    }


def _synchronous(c: Options, offset: int) -> dict[str, Any]:
    if c["rollout_fragment_length"]:
        session.idle("rollout_fragment_length", "each env gives an even share of train_batch_size")
    return _on_policy(c, offset, c["train_batch_size"]) | {"gae_lambda": c["lambda_"]}


def _ppo(c: Options, offset: int) -> dict[str, Any]:
    own = {
        "batch_size": c["sgd_minibatch_size"],
        "epochs": c["num_sgd_iter"],
        "clip": c["clip_param"],
    }
    return _synchronous(c, offset) | own | {"algo": "ppo"}


def _a2c(c: Options, offset: int) -> dict[str, Any]:
    return _synchronous(c, offset) | {"algo": "a2c"}


def _a3c(c: Options, offset: int) -> dict[str, Any]:
    session.note("A3C runs as IMPALA: one learner, with V-trace for the workers' older weights.")
    if c["lambda_"] != 1:
        session.idle("lambda_", "V-trace has none")
    rollout = (c["rollout_fragment_length"] or 10) * c["num_envs_per_worker"]
    return _on_policy(c, offset, rollout) | {"algo": "impala"}


def _replay(c: Options) -> dict[str, Any]:
    """One worker's share of steps earns an update, however many workers there are."""
    fragment = c["rollout_fragment_length"] or c.get("n_step", 1)
    usual, intensity = 1 / (fragment * c["num_envs_per_worker"]), c["training_intensity"]
    return {
        "updates_per_step": intensity / c["train_batch_size"] if intensity else usual,
        "batch_size": c["train_batch_size"],
        "warmup_steps": c["num_steps_sampled_before_learning_starts"],
        "tau": c["tau"],
        "n_step": c.get("n_step", 1),
    }


def _simple_q(c: Options, offset: int) -> dict[str, Any]:
    given = c["exploration_config"]
    keys = "type", "initial_epsilon", "final_epsilon", "epsilon_timesteps", "warmup_timesteps"
    blocks.only(given, "exploration_config", *keys)
    if given.get("type", "EpsilonGreedy") != "EpsilonGreedy":
        raise InputError(
            f"exploration_config's type {given['type']!r} is not supported. Use EpsilonGreedy."
        )
    start = given.get("warmup_timesteps", 0)
    line = [
        (start, given.get("initial_epsilon", 1.0)),
        (start + given.get("epsilon_timesteps", 10_000), given.get("final_epsilon", 0.02)),
    ]
    settings = blocks.network(c, c["model"]) | _replay(c) | blocks.buffer(c, "dueling" in c)
    return settings | {
        "algo": "simpleq",
        "lr": blocks.scheduled("lr", c["lr_schedule"] or c["lr"], offset),
        "epsilon": blocks.scheduled(
            "epsilon", line if c["epsilon"] is None else c["epsilon"], offset
        ),
        "target_update_steps": c["target_network_update_freq"] or 1,
        "max_grad_norm": c["grad_clip"] or _NO_CLIPPING,
    }


def _dqn(c: Options, offset: int) -> dict[str, Any]:
    settings = _simple_q(c, offset) | {
        "algo": "dqn",
        "double": c["double_q"],
        "dueling": c["dueling"],
    }
    return settings | {"hidden": [*settings["hidden"], *(c["hiddens"] or ())]}


def _sac(c: Options, offset: int) -> dict[str, Any]:
    rates = c["optimization_config"]
    others = "actor_learning_rate", "entropy_learning_rate"
    blocks.only(rates, "optimization_config", "critic_learning_rate", idle=others)
    if c["q_model_config"] and c["policy_model_config"] not in ({}, c["q_model_config"]):
        session.idle("policy_model_config", "the actor has the critics' layers")
    elif bool(c["q_model_config"]) != bool(c["policy_model_config"]):
        session.note("SAC's actor and critics have the same layers here, so yours apply to both.")
    if (c["lr_schedule"] or c["lr"]) and (rates or c["critic_lr"] != _SAC_RATE):
        session.idle("critic_lr", "lr serves all the networks")
    if (period := c["target_network_update_freq"] * _replay(c)["updates_per_step"]) > 1:
        session.note(f"SAC's target moves at every update here, by tau / {period:g}.")
    if c["target_entropy"] not in ("auto", None):
        raise InputError("target_entropy is supported only as 'auto'. paceline.SAC takes a number.")
    model = c["model"] | (c["q_model_config"] or c["policy_model_config"])
    lr = c["lr_schedule"] or c["lr"] or rates.get("critic_learning_rate", c["critic_lr"])
    own = {"algo": "sac", "lr": blocks.scheduled("lr", lr, offset), "normalize_rewards": False}
    own |= {"initial_temperature": c["initial_alpha"], "tau": c["tau"] / max(1, period)}
    return blocks.network(c, model) | _replay(c) | blocks.buffer(c, False) | own


def _dreamer(c: Options, offset: int) -> dict[str, Any]:
    for key in c["model"]:
        meant = nearest(key, options.DEFAULTS["DreamerV3"])
        fix = f" Write .training({meant}=...) for it to apply." if meant else ""
        session.note(f"model[{key!r}] is ignored, as it is by RLlib's DreamerV3.{fix}")
    return blocks.buffer(c, False) | {
        "algo": "dreamerv3",
        "size": c["model_size"],
        "training_ratio": c["training_ratio"],
        "batch_size": c["batch_size_B"],
        "batch_length": c["batch_length_T"],
        "horizon": c["horizon_H"],
        "gae_lambda": c["gae_lambda"],
        "entropy_coef": c["entropy_scale"],
        "lr": blocks.scheduled("world_model_lr", c["world_model_lr"], offset),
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

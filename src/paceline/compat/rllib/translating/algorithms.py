"""For each of RLlib's algorithms: its options, as the settings of one of Paceline's."""

from collections.abc import Callable
from typing import Any

from paceline.compat.rllib import options
from paceline.compat.rllib.options import Options, note, note_no_effect
from paceline.compat.rllib.translating import blocks
from paceline.errors import nearest

_NO_CLIPPING = 1e9
_ADAM_DEFAULT_LR = 1e-3  # PyTorch's.
_SAC_DEFAULT_LR = options.DEFAULTS["SAC"]["critic_lr"]


def _lr(opts: Options, offset: int) -> Any:
    if (lr := opts["lr_schedule"] or opts["lr"]) is None:
        note(f"lr=None gives {_ADAM_DEFAULT_LR}, as it does in RLlib.")
        return _ADAM_DEFAULT_LR
    return blocks.scheduled("lr", lr, offset)


def _on_policy(opts: Options, offset: int, rollout: int) -> dict[str, Any]:
    entropy = opts["entropy_coeff_schedule"] or opts["entropy_coeff"]
    return blocks.network(opts, opts["model"]) | {
        "rollout_steps": rollout,
        "batch_size": rollout,
        "lr": _lr(opts, offset),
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
    settings = blocks.network(opts, opts["model"]) | _replay(opts)
    settings |= blocks.replay_buffer(opts, may_prioritize="dueling" in opts)  # Only DQN has that.
    return settings | {
        "algo": "simpleq",
        "lr": _lr(opts, offset),
        "target_update_steps": opts["target_network_update_freq"] or 1,
        "max_grad_norm": opts["grad_clip"] or _NO_CLIPPING,
    }


def _dqn(opts: Options, offset: int) -> dict[str, Any]:
    settings = _simple_q(opts, offset)
    settings |= {"algo": "dqn", "double": opts["double_q"], "dueling": opts["dueling"]}
    if opts["num_atoms"] > 1:
        note(
            "num_atoms is a number of quantiles here, as in QR-DQN, so it needs no v_min or v_max."
        )
        settings["quantiles"] = opts["num_atoms"]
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


TRANSLATORS: dict[str, Callable[[Options, int], dict[str, Any]]] = {
    "PPO": _ppo,
    "A2C": _a2c,
    "A3C": _a3c,
    "SimpleQ": _simple_q,
    "DQN": _dqn,
    "SAC": _sac,
    "DreamerV3": _dreamer,
}

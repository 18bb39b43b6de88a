"""Translates an RLlib config's options to the settings of a `Trainer`."""

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from paceline.compat.rllib import options
from paceline.compat.rllib.callbacks import Callbacks
from paceline.compat.rllib.config import AlgorithmConfig
from paceline.compat.rllib.envs.layout import DEFAULT_POLICY, Layout
from paceline.compat.rllib.options import Options, note, note_no_effect
from paceline.compat.rllib.results import Batching
from paceline.compat.rllib.translating import blocks, custom_models, exploration
from paceline.compat.rllib.translating.algorithms import TRANSLATORS
from paceline.compat.rllib.translating.policies import PolicyChoices, read_policies
from paceline.core.specs import Spec
from paceline.errors import InputError
from paceline.settings.base import SettingError, Settings
from paceline.settings.values import Count, Positive, Real, Seconds, Share, Whole

_MAX_UPDATE_EVERY = 32
_COUNTS_OF_STEPS = "rollout_steps", "warmup_steps", "update_every", "target_update_steps"
_FOR_ALL_POLICIES = sorted(options.COMMON.keys() - {"gamma", "model"})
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
    batching: Batching
    iteration_steps: int
    """In RLlib's count, which is of the env's steps, and not each agent's."""
    min_first_steps: int
    """The first iteration takes at least this many steps."""

    def stop_for(self, key: str, value: float) -> dict[str, int]:
        """The `stop` setting that ends a run where a result's `key` reaches `value`, if any can."""
        if key == "training_iteration":
            iterations = value
        elif "steps" in key and "trained" not in key and "agent" not in key:
            iterations = value / self.iteration_steps
        else:
            return {}
        steps = math.ceil(iterations) * self.settings["report_every"]
        return {"steps": max(steps, self.min_first_steps)}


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
    num_atoms: Count = 1
    horizon: Count | None
    tau: Share = 1.0
    target_entropy: Real | None = None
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
    if given["count_steps_by"] not in ("env_steps", "agent_steps"):
        raise InputError("count_steps_by should be 'env_steps' or 'agent_steps'.")
    Callbacks.of(given)
    custom_models.flattens(given)
    evaluation, keys = given["evaluation_config"], ("explore", "env", "env_config", "horizon")
    blocks.check_keys(evaluation, "evaluation_config", *keys, ignored=("input", "input_"))
    blocks.NestedNumbers(horizon=evaluation.get("horizon"))
    return dict(given) | _NumericOptions(**numbers).chosen()


def needs_layout(opts: Options) -> bool:
    """Whether the translation depends on the env, even if that is known to have one agent."""
    is_custom = any(custom_models.is_custom(opts, x.module) for x in read_policies(opts).values())
    return is_custom or exploration.needs_spec(opts)


def worker_count(name: str, opts: Options) -> int:
    """As RLlib counts them, so it may be 0 although Paceline uses one worker."""
    asked: int | None = opts["num_rollout_workers"]
    return options.DEFAULT_WORKERS.get(name, 0) if asked is None else asked


def worker_settings(name: str, opts: Options) -> dict[str, Any]:
    # Unless 0 workers are asked for, use at least one: an env that hangs in it can be replaced.
    workers = 0 if opts["num_rollout_workers"] == 0 else max(1, worker_count(name, opts))
    timeout = {"step_timeout": opts["sample_timeout_s"]} if opts["sample_timeout_s"] else {}
    return {"workers": workers, **timeout}


def translate(name: str, opts: Options, offset: int = 0, layout: Layout = Layout()) -> TrainerPlan:  # noqa: B008
    """`opts` comes from `checked`. Schedules continue from step `offset`, as after a restore."""
    envs = max(1, worker_count(name, opts)) * opts["num_envs_per_worker"]
    seed = (opts["seed"] or 0) + offset  # Or each restore would play the same episodes again.
    run = {"envs": envs, "seed": seed, "preset": False, **worker_settings(name, opts)}
    if not opts["explore"]:
        note("explore=False applies to evaluation and compute_single_action, not training.")
    policies = {key: x for key, x in read_policies(opts).items() if not x.is_scripted}
    if layout.shares:
        for unused in policies.keys() - layout.shares.keys():
            note_no_effect(f"The policy {unused}", "policy_mapping_fn gives it no agent")
        policies = {key: policies[key] for key in layout.shares}
    elif layout.specs and len(policies) > 1:
        raise InputError("The config has several policies, and the env is no MultiAgentEnv.")
    plans = {
        key: _policy_plan(
            name, opts, x, offset, layout.specs.get(key, layout.specs.get(DEFAULT_POLICY))
        )
        for key, x in policies.items()
    }
    learning = [key for key, policy in policies.items() if policy.learns]
    if not learning:
        raise InputError("No policy would learn. List one with weights in policies_to_train.")
    first = plans[learning[0]]
    if not layout.shares:
        settings = run | first.settings | {"report_every": first.iteration_steps}
        return first._replace(settings=_with_input(name, opts, settings))
    unit = sum(layout.shares.values()) if opts["count_steps_by"] == "agent_steps" else 1
    total = sum(layout.shares[key] for key in learning) / unit
    entries = {
        key: _scaled(plan.settings, layout.shares[key] / unit, total)
        | {"frozen": key not in learning}
        for key, plan in plans.items()
    }
    run |= {
        "algo": first.settings["algo"],
        "report_every": math.ceil(first.iteration_steps * total),
    }
    return first._replace(settings=_with_input(name, opts, run | {"policies": entries}))


def _policy_plan(
    name: str, shared: Options, policy: PolicyChoices, offset: int, spec: Spec | None
) -> TrainerPlan:
    """With the settings of one policy's algorithm, as if it made one step in each of the env's."""
    config = AlgorithmConfig.named(name).from_dict(shared).update_from_dict(policy.overrides)
    own_keys = {options.ALIASES.get(key, key) for key in policy.overrides}
    for key in (x for x in _FOR_ALL_POLICIES if x in own_keys and config[x] != shared[x]):
        raise InputError(f"A policy cannot have its own {key}. Set it for the whole config.")
    opts = checked(config.training(model=policy.module.model).to_dict())
    own = exploration.settings(opts, offset, spec) | {"gamma": opts["gamma"]}
    if custom_models.is_custom(opts, policy.module):
        own |= custom_models.settings(name, opts, policy.module, spec)
        opts["model"] = options.DEFAULTS[name]["model"]
    settings = TRANSLATORS[name](opts, offset) | own
    if not settings.get("output_layer", True):
        settings.pop("initial_std", None)
    rows = settings["batch_size"] * settings.get("batch_length", 1)  # In one update.
    steps, min_first_steps = opts["min_sample_timesteps_per_iteration"] or 1, 0  # In one iteration.
    if name == "DreamerV3":  # Its first iteration collects a whole batch, and learns from it.
        steps, min_first_steps = max(steps, math.ceil(rows / opts["training_ratio"])), rows
        settings["warmup_steps"] = max(0, rows - steps)
    if is_on_policy := "rollout_steps" in settings:
        steps = settings["rollout_steps"] * math.ceil(steps / settings["rollout_steps"])
    else:
        settings["update_every"] = blocks.largest_divisor(steps, _MAX_UPDATE_EVERY)
    return TrainerPlan(settings, Batching(rows, is_on_policy), steps, min_first_steps)


def _scaled(settings: dict[str, Any], share: float, total: float) -> dict[str, Any]:
    """RLlib counts the env's steps. Paceline counts a policy's own, and in schedules the run's.

    In one step of the env, the policy makes `share` steps, and all that learn make `total`.
    """
    scaled = dict(settings)
    for key, value in settings.items():
        if key in _COUNTS_OF_STEPS:
            scaled[key] = math.ceil(value * share - 1e-9)
        elif key == "updates_per_step":
            scaled[key] = value / share
        elif isinstance(value, dict) and "after" in value:
            scaled[key] = value | {x: math.ceil(value[x] * total) for x in ("steps", "after")}
    if "rollout_steps" in settings:
        is_whole = settings["batch_size"] == settings["rollout_steps"]
        most = scaled["rollout_steps"]
        scaled["batch_size"] = most if is_whole else min(settings["batch_size"], most)
        if length := settings.get("sequence_length"):
            scaled["sequence_length"] = blocks.largest_divisor(scaled["batch_size"], length)
    return scaled


def _with_input(name: str, opts: Options, settings: dict[str, Any]) -> dict[str, Any]:
    """For `offline_data`."""
    if opts.get("input_", "sampler") == "sampler":
        return settings
    settings |= {"demos": opts["input_"], "offline": True, "warmup_steps": 0, "envs": None}
    settings["eval_every"] = 2**62  # Never: `Algorithm` evaluates by `evaluation_interval`.
    settings["actions_in_input_normalized"] = opts["actions_in_input_normalized"]
    default_capacity = options.DEFAULTS[name]["replay_buffer_config"]["capacity"]
    if settings.pop("replay_size", default_capacity) != default_capacity:
        note_no_effect("The replay buffer's capacity", "offline, it holds the whole input")
    return settings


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

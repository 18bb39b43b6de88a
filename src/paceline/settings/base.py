"""The base of every settings class. It is frozen, refuses unknown keys, and has short errors."""

import reprlib
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, ValidationError

from paceline.errors import InputError, nearest, similar, suggestion

_SEARCH_WORDS = {"grid_search", "choice", "uniform", "loguniform", "randint"}
_MOST_LISTED = 12
_RUN_WIDE = {"steps", "seed", "envs", "workers", "pace"}

# What other libraries call our settings, where the spelling alone would not lead here.
_NAMES_ELSEWHERE = {
    "action_noise": "noise_std exploration_noise",
    "advantage_scale": "beta temperature",
    "algo": "algorithm trainer_type",
    "batch_length": "batch_length_T",
    "clip": "clip_range clip_param",
    "clip_rewards": "clip_reward",
    "entropy_coef": "ent_coef entropy_coeff beta",
    "envs": "n_envs num_envs",
    "epochs": "n_epochs num_epoch num_sgd_iter",
    "frame_stack": "n_stack num_stack stack_size",
    "gae_lambda": "lambda lambd lambda_",
    "gamma": "discount",
    "her": "n_sampled_goal replay_buffer_class",
    "hidden": "net_arch hidden_units fcnet_hiddens layers",
    "lr": "learning_rate",
    "memory": "use_lstm lstm_cell_size memory_size",
    "quantiles": "n_quantiles num_atoms",
    "replay_size": "buffer_size",
    "rollout_steps": "n_steps train_batch_size",
    "size": "model_size",
    "steps": "total_timesteps timesteps max_steps total_steps",
    "update_every": "train_freq",
    "updates_per_step": "gradient_steps steps_per_update training_intensity",
    "warmup_steps": "learning_starts buffer_init_steps",
    "wrappers": "env_wrapper wrapper_class",
}


class SettingError(InputError):
    """One setting is wrong. `key` lets the caller add the file and line that it came from."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


class UnknownSettingError(SettingError):
    """There is no setting `key`. `suggested` is the one that the message offers in its place."""

    def __init__(self, message: str, key: str = "", suggested: str | None = None) -> None:
        super().__init__(message, key)
        self.suggested = suggested


class Settings(BaseModel):
    """A set of validated values. `model_fields_set` tells which of them the user chose."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)
    earlier_values: ClassVar[Mapping[str, Any]] = {}
    """What an earlier release used, where that is not today's default. It applies to a run that was
    stored before the setting existed, and is never refused for having no effect."""

    def __init__(self, /, **values: Any) -> None:
        owner, known = type(self).__name__, type(self).model_fields
        for key, value in values.items():
            if key not in known:
                raise unknown_key(owner, key, known)
            refuse_search_range(key, value)
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise _first_problem(error) from None

    def chosen(self) -> dict[str, Any]:
        """The values that were given, without the defaults."""
        return {key: value for key, value in self if key in self.model_fields_set}

    def _were_chosen(self, *keys: str) -> bool:
        return self.model_fields_set.issuperset(keys)

    def _refuse_changes(self, condition: str, *keys: str) -> None:
        """For settings that would have no effect, as things stand."""
        for key in keys:
            default = type(self).model_fields[key].get_default(call_default_factory=True)
            if getattr(self, key) not in (default, self.earlier_values.get(key, default)):
                raise SettingError(f"{key} has no effect {condition}.", key)


def setting_meant(key: str, known: Collection[str]) -> str | None:
    """The one of `known` that `key` misspells, or is another library's name for."""
    aliases = {name: ours for ours, names in _NAMES_ELSEWHERE.items() for name in names.split()}
    match = nearest(key, [*known, *(name for name, ours in aliases.items() if ours in known)])
    return match if match is None or match in known else aliases[match]


def unknown_key(owner: str, key: str, known: Collection[str]) -> SettingError:
    match = setting_meant(key, known)
    if match:
        hint = f"Did you mean {match!r}?"
    elif len(known) <= _MOST_LISTED:
        hint = suggestion("", known)
    else:
        near = f"The nearest are {', '.join(found)}. " if (found := similar(key, known)) else ""
        hint = f"{near}docs/settings.md lists them all."
    if key in _RUN_WIDE and key not in known:
        match, hint = None, "Pass it to train."
    return UnknownSettingError(f"{owner} has no setting {key!r}. {hint}", key, match)


def refuse_search_range(key: str, value: Any) -> None:
    if _is_search_range(value):
        raise SettingError(
            f"{key} is a search range, which only a sweep over many runs can use. "
            "Give a run a single value. In a sweep, put it under search.",
            key,
        )


def _is_search_range(value: Any) -> bool:
    if isinstance(value, Mapping):
        ranges = (v for k, v in value.items() if k in _SEARCH_WORDS and isinstance(v, list | tuple))
        has_grid = any(isinstance(x, Mapping) and "grid_search" in x for x in value.values())
        return (len(value) == 1 and any(ranges)) or has_grid
    if isinstance(value, str):
        return "(" in value and value.partition("(")[0].removeprefix("tune.") in _SEARCH_WORDS
    return type(value).__module__.startswith("ray.tune")


def _first_problem(error: ValidationError) -> SettingError:
    problem = error.errors()[0]
    cause = problem.get("ctx", {}).get("error")
    key = str(problem["loc"][0]) if problem["loc"] else ""
    if isinstance(cause, SettingError):
        return SettingError(f"{key}: {cause}" if key else str(cause), key or cause.key)
    if problem["type"] == "missing":
        return SettingError(f"{key} is missing.", key)
    if problem["type"].startswith("bool"):
        cause = "should be true or false"
    should = str(cause or problem["msg"]).removeprefix("Input ")
    return SettingError(f"{key} {should}, not {reprlib.repr(problem['input'])}.", key)

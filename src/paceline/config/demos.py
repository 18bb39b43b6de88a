"""What a run does with its `demos`: learn offline, prefill its replay, or imitate them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from paceline.agents.agent import Algorithm
from paceline.config import policies
from paceline.config.run_config import RUN_KEYS, RunConfig, split_settings
from paceline.errors import InputError
from paceline.settings.base import SettingError

_ONLY_ONLINE = (
    "warmup_steps replay_size epsilon action_noise exploration noise_steps envs envs_per_instance "
    "save_replay"
)
_NOT_IN_EVERY_CONFIG = {"actions_in_input_normalized", "envs_per_instance", "wrappers"}


def is_offline(asked: Mapping[str, Any], kind: type[Algorithm]) -> bool:
    """For a new run, from its flat settings."""
    keys = "demos", "offline", "prefill", *kind.model_fields
    settings, default = split_settings({k: x for k, x in asked.items() if k in keys}, kind)
    entries = policies.read_entries(asked.get("policies"))
    own = [policies.split(name, entry, default) for name, entry in entries.items()]
    algorithms = [default, *(x.algorithm for x in own if not x.role.frozen)]
    if settings.prefill and default.is_offline:
        raise SettingError(f"{kind.__name__} only learns offline, so leave out prefill.", "prefill")
    if settings.offline is not None:
        return settings.offline
    if asked.get("env") is None or any(x.is_offline for x in algorithms):
        return True
    has_demos = settings.demos or any(x.role.demos for x in own)
    return bool(has_demos) and not (settings.prefill or any(x.imitating_keys for x in algorithms))


def checked(config: RunConfig, asked: Mapping[str, Any]) -> RunConfig:
    """Refuses demos that are missing or unused. An offline run's warm-up is set to zero."""
    settings = config.settings
    learning = {name: x for name, x in config.policies.items() if not x.role.frozen}
    cases = [(x.algorithm, config.demos(name)) for name, x in learning.items()]
    for algorithm, paths in cases or [(config.algorithm, settings.demos)]:
        require_suitable(algorithm, bool(paths), config)
    if settings.actions_in_input_normalized and not (settings.demos or any(x for _, x in cases)):
        key = "actions_in_input_normalized"
        raise SettingError(f"{key} describes demos, and there are none. Leave it out.", key)
    if not settings.offline:
        everyone = config.algorithm, *(x.algorithm for x in learning.values())
        if settings.demos and not (settings.prefill or any(x.imitating_keys for x in everyone)):
            raise SettingError("Nothing would use demos. Set offline, prefill, gail or cloning.")
        for name, policy in learning.items():
            if policy.role.demos and not (settings.prefill or policy.algorithm.imitating_keys):
                raise SettingError(f"Nothing would use {name}'s demos. Give it gail or cloning.")
        return config
    if not config.source.name and settings.eval_every:
        raise SettingError("eval_every needs an env to evaluate in. Name one.", "eval_every")
    own = {name: replace(x, algorithm=_without_warmup(x.algorithm)) for name, x in learning.items()}
    # A stored config names every key that its version had, whether chosen or not.
    is_stored_config = {*RUN_KEYS} - _NOT_IN_EVERY_CONFIG <= {*asked}
    unused = (key for key in _ONLY_ONLINE.split() if asked.get(key) and not is_stored_config)
    warnings = *config.warnings, *(f"{key} has no effect offline." for key in unused)
    config = replace(config, algorithm=_without_warmup(config.algorithm), warnings=warnings)
    return replace(config, policies={**config.policies, **own})


def require_suitable(algorithm: Algorithm, has_demos: bool, config: RunConfig) -> None:
    settings, name = config.settings, type(algorithm).__name__
    needs = [name] if algorithm.is_offline else []
    needs += algorithm.imitating_keys
    needs += [key for key in ("offline", "prefill") if getattr(settings, key)]
    if needs and not has_demos:
        raise InputError(f"{needs[0]} needs demonstrations. Give them as --demos PATH.")
    if not settings.offline and (algorithm.is_offline or not config.source.name):
        why = f"{name} only learns offline" if algorithm.is_offline else "There is no env"
        raise SettingError(f"{why}, so leave out offline.", "offline")
    for key in getattr(algorithm, "reward_models", ()) if settings.offline else ():
        raise SettingError(f"{key} rewards the agent's own play, and offline there is none.", key)


def _without_warmup(algorithm: Algorithm) -> Algorithm:
    has_warmup = "warmup_steps" in type(algorithm).model_fields
    return algorithm.model_copy(update={"warmup_steps": 0}) if has_warmup else algorithm

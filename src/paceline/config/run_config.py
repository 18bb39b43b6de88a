"""The complete description of a run, as config.yaml stores it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from paceline import algos
from paceline.agents.agent import Algorithm
from paceline.config.env_params import parameters_to_config
from paceline.config.policies import PolicyConfig, Role
from paceline.config.run_settings import RunSettings
from paceline.envs.policy_mapping import MappingRules
from paceline.envs.source import EnvSource
from paceline.errors import InputError
from paceline.settings.base import SettingError, refuse_search_range, unknown_key

RUN_KEYS = RunSettings.model_fields.keys()

Algo = Algorithm | str | Mapping[str, Any] | None


@dataclass(frozen=True)
class RunConfig:
    source: EnvSource
    algorithm: Algorithm
    """For every policy that `policies` does not name."""
    settings: RunSettings
    """Its `env_kwargs` are as config.yaml stores them. The env gets those of `source`."""
    policies: Mapping[str, PolicyConfig] = field(default_factory=dict)
    from_preset: tuple[str, ...] = ()
    """The settings, env arguments and wrappers that a preset supplied."""
    warnings: tuple[str, ...] = ()
    own_eval_source: EnvSource | None = None
    """If `eval_env` or `eval_env_kwargs` was given."""

    @property
    def eval_source(self) -> EnvSource:
        return self.own_eval_source or self.source

    @property
    def envs(self) -> int:
        return self.settings.envs or 1

    @property
    def instances(self) -> int:
        return math.ceil(self.envs / self.source.instance_size)

    @property
    def workers(self) -> int:
        return min(self.settings.workers or 0, self.instances)

    @property
    def title(self) -> str:
        """Such as "ppo" or "ppo+sac"."""
        learning = [x.algorithm.name for x in self.policies.values() if not x.role.frozen]
        return "+".join(dict.fromkeys(learning)) or self.algorithm.name

    @property
    def learning_algorithms(self) -> list[Algorithm]:
        own = [x.algorithm for x in self.policies.values() if not x.role.frozen]
        return [self.algorithm, *own]

    def policy(self, name: str) -> PolicyConfig:
        return self.policies.get(name) or PolicyConfig(Role(agents=(name,)), self.algorithm)

    def demos(self, name: str) -> tuple[str, ...]:
        return self.policy(name).role.demos or self.settings.demos

    def own_steps(self, name: str) -> int | None:
        return self.policy(name).role.steps or self.settings.policy_steps

    def steps_left(self, counts: Mapping[str, int]) -> float:
        """A lower bound, given each learning policy's own count. Infinite if there is no limit."""
        limits = {name: self.own_steps(name) or math.inf for name in counts}
        own = sum(max(0, limit - counts[name]) for name, limit in limits.items())
        left = min(own, (self.settings.steps or math.inf) - sum(counts.values()))
        if left == math.inf and not self.settings.max_time:
            raise InputError("Some policies have steps and some have not. Give policy_steps too.")
        return max(0, left)

    def require_storable(self) -> None:
        """Refuse a setting of a user's own algorithm that a checkpoint would alter."""
        for algorithm in (self.algorithm, *(x.algorithm for x in self.policies.values())):
            if not algorithm.is_built_in():
                algorithm.require_storable()

    def to_config(self) -> dict[str, Any]:
        """The contents of config.yaml."""
        settings = dict(self.settings)
        settings["callbacks"] = [part.name for part in self.settings.callbacks]
        settings["wrappers"] = [wrapper.name for wrapper in self.settings.wrappers]
        settings["env_params"] = parameters_to_config(self.settings.env_params)
        settings["demos"] = list(self.settings.demos)
        settings["track"] = list(self.settings.track)
        settings["teams"] = [list(team) for team in self.settings.teams]
        settings["self_play"] = self.settings.self_play and self.settings.self_play.model_dump()
        settings["policies"] = {name: policy.to_config() for name, policy in self.policies.items()}
        head = {"env": self.source.name or None, "algo": algos.name_of(type(self.algorithm))}
        return head | settings | self.algorithm.model_dump(mode="json")


def mapping_rules_in(config: Mapping[str, Any]) -> MappingRules:
    """From the contents of config.yaml."""
    patterns = {name: entry["agents"] for name, entry in config.get("policies", {}).items()}
    needs_teams = config.get("self_play") is not None
    return MappingRules(patterns, config.get("teams", ()), needs_teams, config.get("max_agents"))


def with_earlier_values(config: Mapping[str, Any]) -> dict[str, Any]:
    """The contents of config.yaml, with the values that its run had for newer settings."""

    def completed(own: Mapping[str, Any]) -> dict[str, Any]:
        is_built_in = own.get("algo") in list(algos.CLASS_NAMES)
        return {**(algos.find(own["algo"]).earlier_values if is_built_in else {}), **own}

    if not isinstance(entries := config.get("policies"), Mapping):
        return completed(config)
    policies = {k: completed(x) if isinstance(x, Mapping) else x for k, x in entries.items()}
    return completed(config) | {"policies": policies}


def split_settings(
    values: Mapping[str, Any], kind: type[Algorithm]
) -> tuple[RunSettings, Algorithm]:
    known = {"env", "algo", "policies", *RUN_KEYS, *kind.model_fields}
    for key in kind.model_fields.keys() & {"env", "algo", *RUN_KEYS}:
        raise InputError(f"{kind.__name__} has a setting {key!r}, and so has a run. Rename it.")
    for key in values:
        if key not in known:
            kinds = map(algos.find, algos.CLASS_NAMES)
            owners = [other.__name__ for other in kinds if key in other.model_fields]
            error = unknown_key(kind.__name__, key, known)
            if owners:
                raise SettingError(f"{key!r} belongs to {', '.join(owners)}. {error}", key)
            raise error
    run = {key: value for key, value in values.items() if key in RUN_KEYS}
    run |= {key: {} for key in ("env_kwargs", "eval_env_kwargs") if run.get(key, {}) is None}
    return RunSettings(**run), kind(**{k: v for k, v in values.items() if k in kind.model_fields})


def algorithm_class(algo: Any) -> type[Algorithm]:
    refuse_search_range("algo", algo)
    try:
        return algos.find(algo)
    except InputError as error:
        raise SettingError(str(error), "algo") from None

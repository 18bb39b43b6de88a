"""From what the user asked for to a complete description of a run.

All settings share one flat namespace. In rising order of priority they come from: the defaults,
a preset, a config file, the algorithm object, and keyword arguments or flags.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from paceline.agents.agent import Algorithm
from paceline.config import demos, metric_names, policies, presets, run_config
from paceline.config.architecture import saved_algorithm, saved_architecture
from paceline.config.evaluation import with_eval_source
from paceline.config.resuming import resumed
from paceline.config.run_config import RUN_KEYS, RunConfig, algorithm_class, split_settings
from paceline.config.run_settings import RunSettings
from paceline.envs.source import EnvSource
from paceline.errors import InputError
from paceline.runs.folder import HAND_WRITTEN, RunFolder, StrPath, check_version
from paceline.settings import text
from paceline.settings.base import SettingError, refuse_search_range
from paceline.settings.schedule import Schedule
from paceline.settings.stored import storable
from paceline.settings.wrappers import unsaved_statistics
from paceline.workers import system

_OFFLINE_EVALUATIONS = 5
_GAME_POLICY_LAG = 8


def resolve(
    env: Any,
    algo: Any,
    given: Mapping[str, Any],
    config: StrPath | None = None,
    stored: Mapping[str, Any] | None = None,
) -> RunConfig:
    """`stored` is the config of the run being resumed."""
    values, places = text.Document({}, {}) if config is None else _read(Path(config).expanduser())
    if config is not None and "version" in values:
        check_version(values.pop("version"), Path(config))
    if stored is not None and stored.get(HAND_WRITTEN):
        raise InputError(
            "This folder belongs to a loop of your own, which train cannot resume. Choose another "
            "--out, and pass this one as --initialize-from."
        )
    values.pop(HAND_WRITTEN, None)
    if isinstance(algo, Mapping):
        if "policies" in given:
            raise InputError("A dict of algorithms is the same as policies. Give only one.")
        algo, given = None, {**given, "policies": algo}
    overrides = {"env": env, "algo": algo} | (algo.chosen() if isinstance(algo, Algorithm) else {})
    overrides = {key: value for key, value in overrides.items() if value is not None} | dict(given)
    for key in "env_kwargs", "eval_env_kwargs":
        if isinstance(values.get(key), dict) and isinstance(given.get(key), dict):
            overrides[key] = values[key] | given[key]
    try:
        asked = _with_dotted_keys(values | overrides)
        resolved = _fresh(asked) if stored is None else resumed(asked, stored)
        resolved = with_eval_source(_with_whole_source(resolved), asked)
        usual = _usual_policy_lag(resolved.source, resolved.policies, resolved.algorithm)
        is_changed = "policy_lag" in asked and resolved.settings.policy_lag not in (1, usual)
        if is_changed and resolved.settings.pace != "exact":
            raise SettingError("policy_lag has no effect unless pace is exact.", "policy_lag")
    except SettingError as error:
        if error.key in places and error.key not in overrides:
            raise SettingError(f"{places[error.key]}: {error}", error.key) from None
        raise
    for metric in resolved.settings.stop:
        metric_names.require_known(metric, resolved, "stop")
    _require_room_for_goal_env(resolved)
    warnings = *resolved.warnings, *_outgrown_schedules(resolved, stored or values)
    warnings += tuple(unsaved_statistics(resolved.settings.wrappers))
    return replace(resolved, warnings=warnings)


def _with_whole_source(config: RunConfig) -> RunConfig:
    """With all that the settings say about the env: its agents, wrappers, size and state."""
    rules = run_config.mapping_rules_in(config.to_config())
    size = _instance_size(config.source, config.envs, config.settings.envs_per_instance)
    source = replace(config.source, mapping_rules=rules, instance_size=size)
    source = source.with_wrappers(config.settings.wrappers)
    if any(algorithm.needs_env_state for algorithm in config.learning_algorithms):
        source = source.with_state()
    return replace(config, source=source)


def _usual_policy_lag(
    source: EnvSource, own: Mapping[str, policies.PolicyConfig], default: Algorithm
) -> int:
    """A game's many agents can fill an off-policy update in one round. With a longer lag, the pacer
    can spread a slow gradient step over more rounds than that."""
    algorithms = [x.algorithm for x in own.values()] or [default]
    are_off_policy = all("update_every" in type(x).model_fields for x in algorithms)
    return _GAME_POLICY_LAG if source.capabilities.is_external and are_off_policy else 1


def _require_room_for_goal_env(config: RunConfig) -> None:
    settings = config.settings
    if not any(algorithm.needs_goal_env for algorithm in config.learning_algorithms):
        return
    if not config.source.name:
        raise SettingError("her needs an env, for its compute_reward. Name one.", "her")
    needed = (0 if settings.offline else config.envs) + (settings.eval_every is not None) + 1
    if needed > (settings.max_instances or needed):
        message = f"her calls compute_reward in an env of its own, so this run needs {needed}."
        raise SettingError(f"{message} Raise max_instances.", "max_instances")


def _instance_size(source: EnvSource, envs: int, asked: int | None) -> int:
    if source.capabilities.is_batched:
        return min(asked or envs, envs)
    if asked is not None:
        message = "envs_per_instance is for a vector env, such as vector:CartPole-v1. Remove it."
        raise SettingError(message, "envs_per_instance")
    return source.instance_size


def _read(path: Path) -> text.Document:
    folder = RunFolder(path.parent)
    if path.name != folder.config.name or not folder.identity.exists():
        return text.read_file(path)
    values, places = text.read_file(path, is_typed=False)
    return text.Document(run_config.with_earlier_values(values), places)


def _with_dotted_keys(asked: Mapping[str, Any]) -> dict[str, Any]:
    """So that `self_play.window=5` reaches into a nested setting."""

    def put(tree: Any, path: list[str], value: Any) -> Any:
        if not path:
            return value
        if not isinstance(tree, Mapping):  # Such as `self_play: true`, or a bare algorithm.
            tree = {"algo": tree} if isinstance(tree, str | Algorithm) else {}
        return {**tree, path[0]: put(tree.get(path[0]), path[1:], value)}

    nested = {key: value for key, value in asked.items() if "." not in key}
    for key, value in asked.items():
        nested = put(nested, key.split("."), value) if "." in key else nested
    return nested


def _outgrown_schedules(resolved: RunConfig, earlier: Mapping[str, Any]) -> Iterator[str]:
    """Schedules are stored in absolute steps, which may surprise whoever changes the length."""
    for key, value in resolved.algorithm:
        spanned_the_run = isinstance(value, Schedule) and value.steps == earlier.get("steps")
        if spanned_the_run and value.steps != resolved.settings.steps:
            yield f"The schedule for {key} keeps its length of {value.steps:,} steps."


def _fresh(asked: dict[str, Any]) -> RunConfig:
    if asked.get("env") is None and not asked.get("demos"):
        raise InputError("Name the env to train on, such as CartPole-v1.")
    refuse_search_range("env", asked.get("env"))
    origin = asked.get("initialize_from")
    kind = algorithm_class(asked.get("algo") or saved_algorithm(origin) or "ppo")
    asked["offline"] = demos.is_offline(asked, kind)
    settings, algorithm = split_settings(asked, kind)
    entries = policies.read_entries(asked.get("policies"))
    for name, entry in entries.items():
        if "algo" not in entry and not (entry.get("frozen") or asked.get("algo")):
            entry["algo"] = saved_algorithm(*_origin_of(name, entry, origin)) or kind
    own = {name: policies.split(name, entry, algorithm) for name, entry in entries.items()}
    source = EnvSource.of(asked.get("env") or "", settings.env_kwargs)
    if source.capabilities.has_own_teams and settings.teams:
        raise SettingError("This env has its own teams. Remove teams.", "teams")
    if settings.initialize_partly and not (
        origin or any(x.role.initialize_from for x in own.values())
    ):
        raise SettingError(
            "initialize_partly has no effect without initialize_from.", "initialize_partly"
        )
    if settings.env_params:
        source.require_env_params()
    found = presets.find(settings, source.name, kind)
    source = replace(source, kwargs={**found.env_kwargs, **source.kwargs})
    kwargs, wrappers = storable(dict(source.kwargs)), found.wrappers_with(settings.wrappers)
    settings = settings.model_copy(update={"env_kwargs": kwargs, "wrappers": wrappers})
    preset = found.preprocessing_for(kind) | found.tuned
    chosen = {key for key, value in asked.items() if value is not None}
    chosen |= {"steps"} if settings.max_time or settings.policy_steps else set()
    architecture = saved_architecture(origin, kind)
    preset = {key: x for key, x in preset.items() if key not in chosen and key not in architecture}

    run = dict(settings) | {key: value for key, value in preset.items() if key in RUN_KEYS}
    own_steps = [n for n in (settings.policy_steps, *(x.role.steps for x in own.values())) if n]
    if settings.max_time is None and not own_steps:
        run["steps"] = run["steps"] or kind.default_steps
    is_external = source.capabilities.is_external
    if settings.offline:
        run |= {"envs": 1, "save_replay": False}
        if source.name and not settings.eval_every:
            run["eval_every"] = max((run["steps"] or 10**5) // _OFFLINE_EVALUATIONS, 1000)
    elif settings.envs is None:
        most = (settings.max_instances or 2**16) - (settings.eval_every is not None)
        usual = max([x.algorithm.default_envs for x in own.values()] or [kind.default_envs])
        run["envs"] = min(run["envs"] or (1 if is_external else usual), most)
    is_evaluated = settings.eval_every and not settings.offline and settings.eval_env is None
    if (run["envs"] > 1 or is_evaluated) and source.single_env_refusal:
        raise InputError(source.single_env_refusal)
    if settings.workers is None and not settings.cluster:  # A cluster's free CPUs decide there.
        # A worker mostly waits for an external program, so each gets one whatever the cores.
        size = _instance_size(source, run["envs"], settings.envs_per_instance)
        instances = math.ceil(run["envs"] / size)
        run["workers"] = instances if is_external else system.default_workers(instances)
    if "policy_lag" not in chosen:
        run["policy_lag"] = _usual_policy_lag(source, own, algorithm)
    length = run["steps"] or max(own_steps, default=10**6)
    run["report_every"] = run["report_every"] or min(max(length // 50, 100), 10_000)
    run["checkpoint_every"] = run["checkpoint_every"] or max(length // 10, 1000)

    tuned = {key: value for key, value in preset.items() if key not in RUN_KEYS}
    length = settings.policy_steps or run["steps"]
    for name, policy in own.items():
        if not policy.role.plays_as_saved:
            own_kind, (path, saved_as) = (
                type(policy.algorithm),
                _origin_of(name, entries[name], origin),
            )
            inherited = found.preprocessing_for(own_kind) | saved_architecture(
                path, own_kind, saved_as
            )
            resolved = policy.algorithm.resolved(policy.role.steps or length, inherited)
            own[name] = replace(policy, algorithm=resolved)
    algorithm = algorithm.resolved(length, tuned | architecture)
    supplied = *found.env_kwargs, *(wrapper.name for wrapper in found.wrappers), *preset
    config = RunConfig(source, algorithm, RunSettings(**run), own, supplied, found.warnings)
    return demos.checked(config, asked)


def _origin_of(name: str, entry: Mapping[str, Any], runs_origin: Any) -> tuple[Any, str]:
    """Where a policy's first weights come from, and its name there."""
    return entry.get("initialize_from") or runs_origin, entry.get("from_policy") or name

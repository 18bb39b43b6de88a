"""The config of a resumed run: the stored one, with only those changes that a resume allows."""

import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from paceline.agents.agent import Algorithm
from paceline.config import policies, presets
from paceline.config.evaluation import is_training_env
from paceline.config.policies import PolicyConfig, Role
from paceline.config.run_config import RUN_KEYS, RunConfig, algorithm_class, split_settings
from paceline.config.run_settings import CHANGEABLE_ON_RESUME, RunSettings
from paceline.envs.source import EnvSource
from paceline.settings import names
from paceline.settings import stored as stored_values
from paceline.settings.base import SettingError
from paceline.settings.names import UNSTORED
from paceline.settings.schedule import Schedule
from paceline.settings.wrappers import Wrapper
from paceline.workers import system


def resumed(asked: dict[str, Any], stored: Mapping[str, Any]) -> RunConfig:
    kind, warnings = algorithm_class(asked.get("algo", stored["algo"])), list[str]()
    _require_same_algorithm(kind, stored["algo"])
    if isinstance(asked.get("self_play"), Mapping):
        asked["self_play"] = (stored["self_play"] or {}) | asked["self_play"]
    source_kind = EnvSource.kind_of(stored["env"])
    env_may_change = source_kind.capabilities.can_change_on_resume
    given = asked.get("env_kwargs")
    if isinstance(given, Mapping) or (env_may_change and given is None):
        kept = source_kind.kept_on_resume(stored, asked.get("env", stored["env"]))
        asked["env_kwargs"] = kept | dict(given or {})
    wanted, wanted_algorithm = split_settings({**stored, "workers": None, **asked}, kind)
    source = EnvSource.of(asked.get("env", stored["env"]) or "", wanted.env_kwargs)
    env_may_change = env_may_change and isinstance(source, source_kind)
    if not env_may_change:
        _require_same_env(source.name, stored["env"] or "", warnings)
        _require_same_env_kwargs(wanted.env_kwargs, stored["env_kwargs"], warnings)
    algorithm = _continued(wanted_algorithm, stored, stored["steps"], warnings)

    changes = {k: v for k, v in asked.items() if k in CHANGEABLE_ON_RESUME and v is not None}
    if bool(changes.get("cluster")) != bool(stored["cluster"]):  # Only ever joined on request.
        usual = None if changes.get("cluster") else system.default_workers(stored["envs"])
        changes = {"workers": usual, "cluster": None, **changes}
    if env_may_change:
        envs = 1 if source.single_env_refusal else wanted.envs or stored["envs"]
        changes = {"workers": envs, **changes, "env_kwargs": dict(source.kwargs), "envs": envs}
        changes |= {key: asked[key] for key in ("env_params", "pace", "policy_lag") if key in asked}
        wanted, _ = split_settings({**stored, **asked, **changes}, kind)
    else:  # The first release stored some values inexactly, so the given ones replace them.
        changes["env_kwargs"] = dict(stored["env_kwargs"])
        for key, value in stored["env_kwargs"].items():
            if not stored_values.fingerprints(value):
                changes["env_kwargs"][key] = stored_values.storable(wanted.env_kwargs[key])
    was_unset = stored.get("actions_in_input_normalized") is None
    if was_unset and wanted.actions_in_input_normalized is False:
        changes["actions_in_input_normalized"] = False  # It reads the files as before.
    if "demos" in asked and len(wanted.demos) == len(stored["demos"]):  # They may have moved.
        changes["demos"] = wanted.demos
    # The wrappers may be given as objects, from a file that has moved, or without the preset's.
    with_preset = presets.find(wanted, source.name, kind).wrappers_with(wanted.wrappers)
    for wrappers in wanted.wrappers, with_preset:
        if _are_same_wrappers(wrappers, stored.get("wrappers", ())):
            changes["wrappers"] = wrappers
            wanted = wanted.model_copy(update={"wrappers": wrappers})
    changes["callbacks"] = [part for part in wanted.callbacks if not part.is_lost]
    lost = [part.name for part in wanted.callbacks if part.is_lost]
    warnings += [f"The callback {name} was not given again, so it is off." for name in lost]
    settings, _ = split_settings({**stored, **changes}, kind)
    before, after = (RunConfig(source, algorithm, x).to_config() for x in (settings, wanted))
    _require_same_eval_env(wanted, settings, source, warnings)
    for key in RUN_KEYS - {"env_kwargs", "eval_env", "eval_env_kwargs"}:
        if not stored_values.matches(before[key], after[key]):
            _require_same(key, before[key], after[key])

    entries, own = policies.read_entries(asked.get("policies")), {}
    if entries.keys() - stored["policies"].keys():
        _require_same("policies", [*stored["policies"]], [*entries])
    for name, earlier in stored["policies"].items():
        entry = entries.get(name, {})
        try:
            own[name] = _resumed_policy(name, entry, earlier, wanted_algorithm, stored, warnings)
        except SettingError as error:
            cause = error.__cause__ or error
            raise SettingError(f"For the policy {name}: {cause}", "policies") from None
    return RunConfig(source, algorithm, settings, own, warnings=tuple(warnings))


def _resumed_policy(
    name: str,
    asked: Mapping[str, Any],
    earlier: Mapping[str, Any],
    default: Algorithm,
    stored: Mapping[str, Any],
    warnings: list[str],
) -> PolicyConfig:
    kept = {key: earlier[key] for key in Role.model_fields}
    _require_same("frozen", kept["frozen"], asked.get("frozen"))
    kept["steps"] = asked.get("steps") or kept["steps"]
    kept["demos"] = asked.get("demos") or kept["demos"]
    if Role(**kept).plays_as_saved:
        return policies.split(name, {**earlier, **asked, **kept}, default)
    code: dict[str, Any] = {key: x for key, x in default.parts().items() if earlier.get(key)}
    code |= {} if earlier["algo"] == stored["algo"] else {"algo": earlier["algo"]}
    if "algo" in asked:
        _require_same_algorithm(algorithm_class(asked["algo"]), earlier["algo"])
    own = {key: value for key, value in earlier.items() if key != "algo"}
    given = policies.split(name, {**own, **code, **asked, **kept}, type(default).model_construct())
    length = earlier["steps"] or stored["policy_steps"] or stored["steps"]
    return PolicyConfig(given.role, _continued(given.algorithm, earlier, length, warnings))


def _continued(
    asked: Algorithm, stored: Mapping[str, Any], run_steps: int | None, warnings: list[str]
) -> Algorithm:
    """The stored algorithm, with the user's own parts from `asked`. Other changes are refused."""
    kind = type(asked)
    _require_same_algorithm(kind, stored["algo"])
    values = dict(kind.earlier_values)
    values |= {key: value for key, value in stored.items() if key in kind.model_fields}
    for key, part in asked.parts().items():
        if values.get(key) and names.may_be_same(part.name, values[key]):
            values[key] = part
    algorithm = kind(**values)
    before, after = algorithm.model_dump(mode="json"), asked.model_dump(mode="json")
    for key, new in asked.chosen().items():
        old, value = getattr(algorithm, key), after[key]
        if isinstance(old, Schedule) and isinstance(new, Schedule) and not new.steps:
            if new.fraction and new.over(run_steps or 1).steps != old.steps:
                warnings.append(f"The schedule for {key} keeps its length of {old.steps:,} steps.")
            value = {k: v for k, v in value.items() if k != "fraction"} | {"steps": old.steps}
        _require_same(key, before[key], value)
    return algorithm


def _require_same_algorithm(kind: type[Algorithm], stored: str) -> None:
    if not names.are_same(kind.name, stored):
        _require_same("algo", stored, kind.name)


def _require_same_eval_env(
    wanted: RunSettings, stored: RunSettings, training: EnvSource, warnings: list[str]
) -> None:
    """Else the best agent so far would have a score from another env."""
    env, before = wanted.eval_env, stored.eval_env
    if (
        env is not None
        and env != before
        and not (before is None and is_training_env(env, training))
    ):
        name = EnvSource.of(env, {}).name
        if not (
            before and (name == before or UNSTORED in name + before or _has_moved(before, name))
        ):
            raise _changed("eval_env", before, name)
    kwargs = wanted.eval_env_kwargs, stored.eval_env_kwargs
    _require_same_env_kwargs(*kwargs, warnings, "eval_env_kwargs")


def _has_moved(before: str, now: str) -> bool:
    file = before.rpartition(":")[0]
    return file.endswith(".py") and not Path(file).exists() and names.are_same(before, now)


def _require_same_env(name: str, stored: str, warnings: list[str]) -> None:
    """Python objects have no lasting name. Their spaces are checked later."""
    if EnvSource.kind_of(name) is not EnvSource.kind_of(stored):
        raise _changed("env", stored, name)
    if UNSTORED not in name and UNSTORED not in stored and name != stored:
        if not names.are_same(name, stored):
            _require_same("env", stored, name)
        warnings.append(f"The env was {stored}, and is now {name}.")


def _require_same_env_kwargs(
    given: Mapping[str, Any],
    stored: Mapping[str, Any],
    warnings: list[str],
    setting: str = "env_kwargs",
) -> None:
    """Data that the folder could not store may have been updated on purpose, so it only warns."""
    for key, value in given.items():
        if key not in stored or not stored_values.matches(stored[key], value):
            raise _changed(setting, {key: stored[key]} if key in stored else {}, {key: value})
        before = stored_values.fingerprints(stored[key])
        after = stored_values.fingerprints(stored_values.storable(value)) if before else before
        if sorted(before) != sorted(after):
            warning = f"The env's argument {key} differs from the one that the run began with."
            warnings.append(warning)


def _are_same_wrappers(given: Sequence[Wrapper], stored: Sequence[str]) -> bool:
    def is_same(name: str, other: str) -> bool:
        (name, _, arguments), (other, _, others) = name.partition("("), other.partition("(")
        return names.may_be_same(name, other) and arguments == others

    return len(given) == len(stored) and all(map(is_same, (x.name for x in given), stored))


def _require_same(key: str, stored: Any, wanted: Any) -> None:
    if key not in CHANGEABLE_ON_RESUME and wanted is not None and wanted != stored:
        raise _changed(key, stored, wanted)


def _changed(key: str, stored: Any, wanted: Any) -> SettingError:
    had, gave = (reprlib.repr(x) if len(str(x)) > 200 else x for x in (stored, wanted))
    return SettingError(
        f"--resume cannot change {key}: the run has {had}, and you gave {gave}. Leave it "
        "out, or start a new run with --initialize-from. Only these may change: "
        f"{', '.join(CHANGEABLE_ON_RESUME)}.",
        key,
    )

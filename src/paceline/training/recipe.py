"""From what the user asked for to a complete description of a run.

All settings share one flat namespace. In rising order of strength they come from: the defaults,
a preset, a config file, the algorithm object, and keyword arguments or flags.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from paceline import algos
from paceline.data.algorithm import Algorithm
from paceline.envs.source import Source
from paceline.errors import InputError
from paceline.runs.folder import HAND_WRITTEN, StrPath, check_version
from paceline.settings import names, text
from paceline.settings.base import SettingError, refuse_search_range, unknown_key
from paceline.settings.names import UNSTORED
from paceline.settings.schedule import Schedule
from paceline.training.config import CHANGEABLE_ON_RESUME, DEFAULT_STEPS, RunSettings
from paceline.workers import system

_PRESETS = Path(__file__).parent / "presets"
_RUN_KEYS = RunSettings.model_fields.keys()


@dataclass(frozen=True)
class Recipe:
    source: Source
    algorithm: Algorithm
    settings: RunSettings
    from_preset: tuple[str, ...] = ()
    """The keys whose values a preset supplied."""
    warnings: tuple[str, ...] = ()

    @property
    def envs(self) -> int:
        return self.settings.envs or 1

    @property
    def workers(self) -> int:
        return min(self.settings.workers or 0, self.envs)

    def to_config(self) -> dict[str, Any]:
        """The contents of config.yaml."""
        settings = dict(self.settings) | {"env_kwargs": _plain(self.settings.env_kwargs)}
        settings["callbacks"] = [part.name for part in self.settings.callbacks]
        head = {"env": self.source.name, "algo": algos.name_of(type(self.algorithm))}
        return head | settings | self.algorithm.model_dump(mode="json")


def resolve(
    env: Any,
    algo: Any,
    given: Mapping[str, Any],
    config: StrPath | None = None,
    stored: Mapping[str, Any] | None = None,
) -> Recipe:
    """`stored` is the config of the run being resumed."""
    values, places = (
        text.Document({}, {}) if config is None else text.read_file(Path(config).expanduser())
    )
    if config is not None and "version" in values:
        check_version(values.pop("version"), Path(config))
    if stored is not None and stored.get(HAND_WRITTEN):
        raise InputError(
            "This folder belongs to a loop of your own, which train cannot resume. Choose another "
            "--out, and pass this one as --initialize-from."
        )
    values.pop(HAND_WRITTEN, None)
    overrides = {"env": env, "algo": algo} | (algo.chosen() if isinstance(algo, Algorithm) else {})
    overrides = {key: value for key, value in overrides.items() if value is not None} | dict(given)
    if isinstance(values.get("env_kwargs"), dict) and isinstance(given.get("env_kwargs"), dict):
        overrides["env_kwargs"] = values["env_kwargs"] | given["env_kwargs"]
    try:
        asked = values | overrides
        recipe = _fresh(asked) if stored is None else _resumed(asked, stored)
    except SettingError as error:
        if error.key in places and error.key not in overrides:
            raise SettingError(f"{places[error.key]}: {error}", error.key) from None
        raise
    return replace(
        recipe, warnings=(*recipe.warnings, *_outgrown_schedules(recipe, stored or values))
    )


def _outgrown_schedules(recipe: Recipe, earlier: Mapping[str, Any]) -> Iterator[str]:
    """Schedules are stored in absolute steps, which may surprise whoever changes the length."""
    for key, value in recipe.algorithm:
        if isinstance(value, Schedule) and recipe.settings.steps != value.steps == earlier.get(
            "steps"
        ):
            yield f"The schedule for {key} keeps its length of {value.steps:,} steps."


def _fresh(asked: dict[str, Any]) -> Recipe:
    if asked.get("env") is None:
        raise InputError("Name the env to train on, such as CartPole-v1.")
    refuse_search_range("env", asked["env"])
    kind = _algorithm_class(asked.get("algo", "ppo"))
    settings, algorithm = _split(asked, kind)
    source = Source.of(asked["env"], settings.env_kwargs)
    preset = _preset(source.name, kind.name) if settings.preset and kind.is_built_in() else {}
    chosen = {key for key, value in asked.items() if value is not None}
    chosen |= {"steps"} if settings.max_time else set()
    preset = {key: value for key, value in preset.items() if key not in chosen}

    run = dict(settings) | {key: value for key, value in preset.items() if key in _RUN_KEYS}
    if settings.max_time is None:
        run["steps"] = run["steps"] or DEFAULT_STEPS
    if settings.envs is None:
        instances = (settings.max_instances or 2**16) - (settings.eval_every is not None)
        run["envs"] = min(run["envs"] or kind.default_envs, instances)
    if settings.workers is None:  # One core is the learner's.
        run["workers"] = min(run["envs"], max(1, system.usable_cores() - 1))
    length = run["steps"] or 10**6
    run["report_every"] = run["report_every"] or min(max(length // 50, 100), 10_000)
    run["checkpoint_every"] = run["checkpoint_every"] or max(length // 10, 1000)

    tuned = {key: value for key, value in preset.items() if key not in _RUN_KEYS}
    algorithm = algorithm.resolved(run["steps"], tuned)
    return Recipe(source, algorithm, RunSettings(**run), tuple(preset))


def _resumed(asked: dict[str, Any], stored: Mapping[str, Any]) -> Recipe:
    kind = _algorithm_class(asked.get("algo", stored["algo"]))
    if kind.name != stored["algo"].rpartition(":")[2].rpartition(".")[2].strip(" >"):
        raise _cannot_change("algo", stored["algo"], kind.name)
    _split(asked, kind)  # Only to check the keys, before any is compared.
    changes = {k: v for k, v in asked.items() if k in CHANGEABLE_ON_RESUME and v is not None}
    wanted, wanted_algorithm = _split({**stored, **asked}, kind)
    for key, part in wanted_algorithm.parts().items():  # The stored name gives way to the code.
        if stored.get(key) and (UNSTORED in stored[key] or names.are_same(part.name, stored[key])):
            changes[key] = part
    lost = [part for part in wanted.callbacks if part.is_lost]
    changes["callbacks"] = [part for part in wanted.callbacks if not part.is_lost]
    settings, algorithm = _split({**stored, **changes}, kind)
    source = Source.of(asked.get("env", stored["env"]), wanted.env_kwargs)
    before = Recipe(source, algorithm, settings).to_config()
    after = Recipe(source, wanted_algorithm, wanted).to_config()
    # Python objects have no lasting name. The spaces are checked later.
    are_named = UNSTORED not in source.name and UNSTORED not in stored["env"]
    if are_named and not names.are_same(source.name, stored["env"]):
        raise _cannot_change("env", stored["env"], source.name)
    warnings = [f"The env was {stored['env']}, and is now {source.name}."] * (
        are_named and source.name != stored["env"]
    )
    warnings += [f"The callback {part.name} was not given again, so it is off." for part in lost]
    for key, value in after.items():
        old, new = getattr(algorithm, key, None), getattr(wanted_algorithm, key, None)
        if isinstance(old, Schedule) and isinstance(new, Schedule) and not new.steps:
            if new.fraction and new.over(stored["steps"] or 1).steps != old.steps:
                warnings.append(f"The schedule for {key} keeps its length of {old.steps:,} steps.")
            value = {k: v for k, v in value.items() if k != "fraction"} | {"steps": old.steps}
        if key not in CHANGEABLE_ON_RESUME and value is not None and value != before[key]:
            raise _cannot_change(key, before[key], value)
    return Recipe(source, algorithm, settings, warnings=tuple(warnings))


def _split(values: Mapping[str, Any], kind: type[Algorithm]) -> tuple[RunSettings, Algorithm]:
    known = {"env", "algo", *_RUN_KEYS, *kind.model_fields}
    for key in kind.model_fields.keys() & {"env", "algo", *_RUN_KEYS}:
        raise InputError(f"{kind.__name__} has a setting {key!r}, and so has a run. Rename it.")
    for key in values:
        if key not in known:
            owners = [
                k.__name__ for k in map(algos.find, algos.CLASS_NAMES) if key in k.model_fields
            ]
            error = unknown_key(kind.__name__, key, known)
            if owners:
                raise SettingError(f"{key!r} belongs to {', '.join(owners)}. {error}", key)
            raise error
    run = {key: value for key, value in values.items() if key in _RUN_KEYS}
    if run.get("env_kwargs", {}) is None:
        del run["env_kwargs"]
    return RunSettings(**run), kind(**{k: v for k, v in values.items() if k in kind.model_fields})


def _algorithm_class(algo: Any) -> type[Algorithm]:
    refuse_search_range("algo", algo)
    try:
        return algos.find(algo)
    except InputError as error:
        raise SettingError(str(error), "algo") from None


def _preset(env_name: str, algo: str) -> dict[str, Any]:
    path = _PRESETS / f"{algo}.yaml"
    return dict(text.read_file(path).values.get(env_name, {})) if path.exists() else {}


def _cannot_change(key: str, stored: Any, wanted: Any) -> SettingError:
    return SettingError(
        f"--resume cannot change {key}: the run has {stored}, and you gave {wanted}. Leave it out, "
        "or start a new run with --initialize-from. Only these may change: "
        f"{', '.join(CHANGEABLE_ON_RESUME)}.",
        key,
    )


def _plain(value: Any) -> Any:
    """As YAML can hold it. Any other object leaves only the name of its type."""
    if isinstance(value, Mapping):
        return {key if isinstance(key, int) else str(key): _plain(v) for key, v in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) in (str, int, float, bool, type(None), type(Path())):
        return value
    return f"{UNSTORED}{type(value).__name__}>"

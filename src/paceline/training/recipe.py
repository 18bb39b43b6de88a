"""From what the user asked for to a complete description of a run.

All settings share one flat namespace. In rising order of strength they come from: the defaults,
a preset, a config file, the algorithm object, and keyword arguments or flags.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from paceline import algos
from paceline.data.algorithm import Algorithm
from paceline.envs.sides import Sides
from paceline.envs.source import Source
from paceline.envs.unity.settings import PREFIX
from paceline.errors import InputError
from paceline.runs.folder import HAND_WRITTEN, StrPath, check_version
from paceline.settings import text
from paceline.settings.base import SettingError, refuse_search_range, unknown_key
from paceline.settings.names import UNSTORED
from paceline.settings.schedule import Schedule
from paceline.training import policies, resuming
from paceline.training.config import CHANGEABLE_ON_RESUME, DEFAULT_STEPS, RunSettings
from paceline.training.curriculum import parameters_to_config
from paceline.training.policies import PolicyRecipe, Role
from paceline.workers import system

_PRESETS = Path(__file__).parent / "presets"
_RUN_KEYS = RunSettings.model_fields.keys()

Algo = Algorithm | str | Mapping[str, Any] | None


@dataclass(frozen=True)
class Recipe:
    source: Source
    algorithm: Algorithm
    """For every policy that `policies` does not name."""
    settings: RunSettings
    policies: Mapping[str, PolicyRecipe] = field(default_factory=dict)
    from_preset: tuple[str, ...] = ()
    """The keys whose values a preset supplied."""
    warnings: tuple[str, ...] = ()

    @property
    def envs(self) -> int:
        return self.settings.envs or 1

    @property
    def workers(self) -> int:
        return min(self.settings.workers or 0, self.envs)

    @property
    def title(self) -> str:
        """Such as "ppo" or "ppo+sac"."""
        algorithms = [x.algorithm for x in self.policies.values() if not x.role.frozen] or [
            self.algorithm
        ]
        return "+".join(dict.fromkeys(algorithm.name for algorithm in algorithms))

    def policy(self, name: str) -> PolicyRecipe:
        return self.policies.get(name) or PolicyRecipe(Role(agents=(name,)), self.algorithm)

    def own_steps(self, name: str) -> int | None:
        return self.policy(name).role.steps or self.settings.policy_steps

    def for_policies(self, learning: Collection[str]) -> "Recipe":
        """With the run's length, where that is the sum of its policies' own."""
        limits = [self.own_steps(name) for name in learning]
        if self.settings.steps or (self.settings.max_time and not all(limits)):
            return self
        if not all(limits):
            raise InputError("Some policies have steps and some have not. Give policy_steps too.")
        update = {"steps": sum(filter(None, limits)), "policy_steps": self.settings.policy_steps}
        return replace(self, settings=self.settings.model_copy(update=update))

    def to_config(self) -> dict[str, Any]:
        """The contents of config.yaml."""
        settings = dict(self.settings) | {"env_kwargs": _plain(self.settings.env_kwargs)}
        settings["callbacks"] = [part.name for part in self.settings.callbacks]
        settings["env_params"] = parameters_to_config(self.settings.env_params)
        settings["teams"] = [list(team) for team in self.settings.teams]
        settings["self_play"] = self.settings.self_play and self.settings.self_play.model_dump()
        settings["policies"] = {name: policy.to_config() for name, policy in self.policies.items()}
        head = {"env": self.source.name, "algo": algos.name_of(type(self.algorithm))}
        return head | settings | self.algorithm.model_dump(mode="json")


def sides_in(config: Mapping[str, Any]) -> Sides:
    """From the contents of config.yaml."""
    patterns = {name: entry["agents"] for name, entry in config.get("policies", {}).items()}
    needs_teams = config.get("self_play") is not None
    return Sides(patterns, config.get("teams", ()), needs_teams, config.get("max_agents"))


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
    if isinstance(algo, Mapping):
        if "policies" in given:
            raise InputError("A dict of algorithms is the same as policies. Give only one.")
        algo, given = None, {**given, "policies": algo}
    overrides = {"env": env, "algo": algo} | (algo.chosen() if isinstance(algo, Algorithm) else {})
    overrides = {key: value for key, value in overrides.items() if value is not None} | dict(given)
    if isinstance(values.get("env_kwargs"), dict) and isinstance(given.get("env_kwargs"), dict):
        overrides["env_kwargs"] = values["env_kwargs"] | given["env_kwargs"]
    try:
        asked = _with_dotted_keys(values | overrides)
        recipe = _fresh(asked) if stored is None else _resumed(asked, stored)
    except SettingError as error:
        if error.key in places and error.key not in overrides:
            raise SettingError(f"{places[error.key]}: {error}", error.key) from None
        raise
    source = replace(recipe.source, sides=sides_in(recipe.to_config()))
    warnings = *recipe.warnings, *_outgrown_schedules(recipe, stored or values)
    return replace(recipe, source=source, warnings=warnings)


def _with_dotted_keys(asked: Mapping[str, Any]) -> dict[str, Any]:
    """So that `self_play.window=5` reaches into a nested setting."""

    def put(tree: Any, path: list[str], value: Any) -> Any:
        if not path:
            return value
        if not isinstance(
            tree, Mapping
        ):  # Such as `self_play: true`, or a policy's bare algorithm.
            tree = {"algo": tree} if isinstance(tree, str | Algorithm) else {}
        return {**tree, path[0]: put(tree.get(path[0]), path[1:], value)}

    nested = {key: value for key, value in asked.items() if "." not in key}
    for key, value in asked.items():
        nested = put(nested, key.split("."), value) if "." in key else nested
    return nested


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
    entries = policies.read_entries(asked.get("policies"))
    own = {name: policies.split(name, entry, algorithm) for name, entry in entries.items()}
    source = Source.of(asked["env"], settings.env_kwargs)
    settings = settings.model_copy(update={"env_kwargs": dict(source.kwargs)})
    preset = _preset(source.name, kind.name) if settings.preset and kind.is_built_in() else {}
    chosen = {key for key, value in asked.items() if value is not None}
    chosen |= {"steps"} if settings.max_time or settings.policy_steps else set()
    preset = {key: value for key, value in preset.items() if key not in chosen}

    run = dict(settings) | {key: value for key, value in preset.items() if key in _RUN_KEYS}
    own_steps = [n for n in (settings.policy_steps, *(x.role.steps for x in own.values())) if n]
    if settings.max_time is None and not own_steps:
        run["steps"] = run["steps"] or DEFAULT_STEPS
    if settings.envs is None:
        instances = (settings.max_instances or 2**16) - (settings.eval_every is not None)
        usual = max([x.algorithm.default_envs for x in own.values()] or [kind.default_envs])
        run["envs"] = min(run["envs"] or (1 if source.game else usual), instances)
    if (
        source.game is not None
        and source.game.path is None
        and run["envs"] + bool(settings.eval_every) > 1
    ):
        raise InputError("The Editor is a single env. Use a build for more, or for evaluation.")
    if settings.workers is None and source.game is not None:  # A worker mostly waits for its game.
        run["workers"] = run["envs"]
    elif settings.workers is None:  # One core is the learner's.
        run["workers"] = min(run["envs"], max(1, system.usable_cores() - 1))
    length = run["steps"] or max(own_steps, default=10**6)
    run["report_every"] = run["report_every"] or min(max(length // 50, 100), 10_000)
    run["checkpoint_every"] = run["checkpoint_every"] or max(length // 10, 1000)

    tuned = {key: value for key, value in preset.items() if key not in _RUN_KEYS}
    length = settings.policy_steps or run["steps"]
    own = {
        k: x
        if x.role.plays_as_saved
        else replace(x, algorithm=x.algorithm.resolved(x.role.steps or length))
        for k, x in own.items()
    }
    algorithm = algorithm.resolved(length, tuned)
    return Recipe(source, algorithm, RunSettings(**run), own, (*preset,))


def _resumed(asked: dict[str, Any], stored: Mapping[str, Any]) -> Recipe:
    kind, warnings = _algorithm_class(asked.get("algo", stored["algo"])), list[str]()
    resuming.require_same_algorithm(kind, stored["algo"])
    _split(asked, kind)  # Only to check the keys, before any is compared.
    if isinstance(asked.get("self_play"), Mapping):
        asked["self_play"] = (stored["self_play"] or {}) | asked["self_play"]
    wanted, wanted_algorithm = _split({**stored, **asked}, kind)
    source = Source.of(asked.get("env", stored["env"]), wanted.env_kwargs)
    is_game = source.game is not None and stored["env"].startswith(PREFIX)
    if not is_game:
        resuming.require_same_env(source.name, stored["env"], warnings)
    algorithm = resuming.continued(wanted_algorithm, stored, stored["steps"], warnings)

    changes = {k: v for k, v in asked.items() if k in CHANGEABLE_ON_RESUME and v is not None}
    if is_game:  # How a game is started is a matter of hardware, as from the Editor to many builds.
        envs = 1 if source.game and source.game.path is None else wanted.envs or stored["envs"]
        changes = {"workers": envs, **changes, "env_kwargs": dict(source.kwargs), "envs": envs}
        wanted = wanted.model_copy(update={key: changes[key] for key in ("env_kwargs", "envs")})
    changes["callbacks"] = [part for part in wanted.callbacks if not part.is_lost]
    lost = [part.name for part in wanted.callbacks if part.is_lost]
    warnings += [f"The callback {name} was not given again, so it is off." for name in lost]
    settings, _ = _split({**stored, **changes}, kind)
    before, after = (Recipe(source, algorithm, x).to_config() for x in (settings, wanted))
    for key in _RUN_KEYS:
        resuming.require_same(key, before[key], after[key])

    entries, own = policies.read_entries(asked.get("policies")), {}
    if entries.keys() - stored["policies"].keys():
        resuming.require_same("policies", [*stored["policies"]], [*entries])
    for name, earlier in stored["policies"].items():
        try:
            own[name] = _resumed_policy(
                name, entries.get(name, {}), earlier, wanted_algorithm, stored, warnings
            )
        except SettingError as error:
            raise SettingError(f"For the policy {name}: {error}", "policies") from None
    return Recipe(source, algorithm, settings, own, warnings=tuple(warnings))


def _resumed_policy(
    name: str,
    asked: Mapping[str, Any],
    earlier: Mapping[str, Any],
    default: Algorithm,
    stored: Mapping[str, Any],
    warnings: list[str],
) -> PolicyRecipe:
    kept = {key: earlier[key] for key in Role.model_fields}
    if "frozen" in asked:
        resuming.require_same("frozen", kept["frozen"], asked["frozen"])
    kept["steps"] = asked.get("steps") or kept["steps"]
    if Role(**kept).plays_as_saved:
        return policies.split(name, {**earlier, **asked, **kept}, default)
    code: dict[str, Any] = {key: x for key, x in default.parts().items() if earlier.get(key)}
    code |= {} if earlier["algo"] == stored["algo"] else {"algo": earlier["algo"]}
    given = policies.split(name, {**code, **asked, **kept}, type(default).model_construct())
    length = earlier["steps"] or stored["policy_steps"] or stored["steps"]
    return PolicyRecipe(given.role, resuming.continued(given.algorithm, earlier, length, warnings))


def _split(values: Mapping[str, Any], kind: type[Algorithm]) -> tuple[RunSettings, Algorithm]:
    known = {"env", "algo", "policies", *_RUN_KEYS, *kind.model_fields}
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

"""The `policies` setting: which agents each policy plays, and with which algorithm."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from pydantic import model_validator

from paceline import algos
from paceline.agents.agent import Agent, Algorithm
from paceline.config.run_settings import Paths, PathText, Patterns
from paceline.envs.policy_mapping import name_patterns
from paceline.errors import InputError
from paceline.settings import names
from paceline.settings.base import SettingError, Settings, unknown_key
from paceline.settings.parts import Part
from paceline.settings.values import Count


class Role(Settings):
    """A policy's own settings, beside those of its algorithm."""

    agents: Patterns
    steps: Count | None = None
    """After this many of its own, it goes on playing but stops learning."""
    frozen: bool = False
    """It plays, but does not learn."""
    initialize_from: Agent | PathText | None = None
    from_policy: str | None = None
    """Which policy of that run, if it has several. By default, the one with this one's name."""
    demos: Paths = ()
    """In place of the run's."""

    model_config = Settings.model_config | {"arbitrary_types_allowed": True}

    @model_validator(mode="after")
    def _frozen_has_no_demos(self) -> Self:
        if self.frozen:
            self._refuse_changes("for a frozen policy", "demos")
        return self

    @property
    def plays_as_saved(self) -> bool:
        """Whether it uses the saved agent's own algorithm and settings."""
        return self.frozen and self.initialize_from is not None


@dataclass(frozen=True)
class PolicyConfig:
    role: Role
    algorithm: Algorithm

    def to_config(self) -> dict[str, Any]:
        source, config = self.role.initialize_from, dict[str, Any](self.role)
        config["agents"], config["demos"] = list(self.role.agents), list(self.role.demos)
        config["initialize_from"] = names.name_of(source) if isinstance(source, Agent) else source
        kind = type(self.algorithm)
        if not self.role.plays_as_saved:
            return config | {"algo": algos.name_of(kind)} | self.algorithm.model_dump(mode="json")
        parts = {key: part.name for key, part in self.algorithm.parts().items()}
        return config | ({} if kind.is_built_in() else {"algo": algos.name_of(kind)}) | parts


def read_entries(given: Any) -> dict[str, dict[str, Any]]:
    """By policy, flat settings such as `agents`, `algo` and `lr`, from any of the short forms."""
    if not isinstance(given, Mapping | None):
        raise SettingError("policies should be a dict, such as {red: ppo, blue: sac}.", "policies")
    entries: dict[str, dict[str, Any]] = {}
    for key, value in (given or {}).items():
        name = re.sub(r"_?[*?\[\]/\\]+_?", "_", str(key))
        name = name if name == str(key) else name.strip("_") or "agent"
        if name in entries:
            raise SettingError(f"policies has two that would be called {name}.", "policies")
        entries[name] = _entry(value)
        patterns = [str(key)] if name != str(key) else name_patterns(name)
        entries[name].setdefault("agents", patterns)
    return entries


def _entry(value: Any) -> dict[str, Any]:
    if isinstance(value, Agent):
        value = {"frozen": value}
    entry = dict(value) if isinstance(value, Mapping) else {"algo": value}
    if not isinstance(source := entry.get("frozen", False), bool):
        entry |= {"frozen": True, "initialize_from": source}
    if isinstance(source := entry.get("initialize_from"), Agent) and entry.get("algo") is None:
        entry["algo"] = source.algorithm
        if entry.get("frozen"):
            entry = source.algorithm.parts() | entry | {"algo": type(source.algorithm)}
    if isinstance(algo := entry.pop("algo", None), Algorithm):
        entry = algo.chosen() | entry
    return entry if algo is None else entry | {"algo": algo}


def split(name: str, entry: Mapping[str, Any], default: Algorithm) -> PolicyConfig:
    """The run's own algorithm supplies the settings that a policy of its kind leaves out."""
    try:
        kind = algos.find(entry.get("algo", default))
        known = {"algo", *Role.model_fields, *kind.model_fields}
        for key in entry.keys() - known:
            raise unknown_key(kind.__name__, str(key), known)
        inherited = default.chosen() if kind is type(default) else {}
        own = {key: value for key, value in entry.items() if key in kind.model_fields}
        role = Role(**{key: value for key, value in entry.items() if key in Role.model_fields})
        if not role.plays_as_saved:
            return PolicyConfig(role, kind(**inherited | own))
        for key in own.keys() - {"encoder", "exploration"}:
            raise InputError(f"{key} has no effect, since a frozen agent plays as it was saved.")
        parts = default.parts() | {key: Part.of(value) for key, value in own.items()}
        return PolicyConfig(role, kind.model_construct(None, **parts))
    except InputError as error:
        raise SettingError(f"policies: {name}: {error}", "policies") from error

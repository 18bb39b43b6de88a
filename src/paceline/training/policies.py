"""The `policies` setting: which agents each policy plays, and with which algorithm."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from paceline import algos
from paceline.data.agent import Agent
from paceline.data.algorithm import Algorithm
from paceline.errors import InputError
from paceline.settings import names
from paceline.settings.base import SettingError, Settings, unknown_key
from paceline.training.config import PathText, Patterns


class Role(Settings):
    """A policy's own settings, beside those of its algorithm."""

    agents: Patterns
    frozen: bool = False
    """It plays, but does not learn."""
    initialize_from: Agent | PathText | None = None

    model_config = Settings.model_config | {"arbitrary_types_allowed": True}


@dataclass(frozen=True)
class PolicyRecipe:
    role: Role
    algorithm: Algorithm

    def to_config(self) -> dict[str, Any]:
        source = self.role.initialize_from
        role = {"agents": list(self.role.agents), "frozen": self.role.frozen}
        role["initialize_from"] = names.name_of(source) if isinstance(source, Agent) else source
        algo = {"algo": algos.name_of(type(self.algorithm))}
        return role | algo | self.algorithm.model_dump(mode="json")


def read_entries(given: Any) -> dict[str, dict[str, Any]]:
    """By policy, flat settings such as `agents`, `algo` and `lr`, from any of the short forms."""
    if not isinstance(given, Mapping | None):
        raise SettingError("policies should be a dict, such as {red: ppo, blue: sac}.", "policies")
    entries: dict[str, dict[str, Any]] = {}
    for key, value in (given or {}).items():
        name = re.sub(r"[^\w-]+", "_", str(key)).strip("_") or "agent"
        if name in entries:
            raise SettingError(f"policies has two that would be called {name}.", "policies")
        entries[name] = _entry(value)
        patterns = [str(key)] if name != str(key) else [name, f"{name}_*", f"{name}[0-9]*"]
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
    if isinstance(algo := entry.pop("algo", None), Algorithm):
        entry = algo.chosen() | entry
    return entry if algo is None else entry | {"algo": algo}


def split(name: str, entry: Mapping[str, Any], default: Algorithm) -> PolicyRecipe:
    """The run's own algorithm supplies the settings that a policy of its kind leaves out."""
    try:
        kind = algos.find(entry.get("algo", default))
        known = {"algo", *Role.model_fields, *kind.model_fields}
        for key in entry.keys() - known:
            raise unknown_key(kind.__name__, str(key), known)
        inherited = default.chosen() if kind is type(default) else {}
        own = {key: value for key, value in entry.items() if key in kind.model_fields}
        role = Role(**{key: value for key, value in entry.items() if key in Role.model_fields})
        return PolicyRecipe(role, kind(**inherited | own))
    except InputError as error:
        raise SettingError(f"policies: {name}: {error}", "policies") from None

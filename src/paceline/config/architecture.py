"""The settings that a new run takes from the agent that `initialize_from` names."""

import contextlib
from pathlib import Path
from typing import Any

from paceline import algos
from paceline.agents.agent import Algorithm
from paceline.core import archive
from paceline.errors import InputError
from paceline.runs.checkpoints import Checkpoints
from paceline.runs.folder import RunFolder
from paceline.settings import names
from paceline.settings.base import SettingError


def saved_algorithm(source: Any, policy: str | None = None) -> str | None:
    """Its name, if it is built in and learns from an env. A cloned agent goes on with another."""
    name = _saved_agent(source, policy).get("algo")
    return name if name in algos.CLASS_NAMES and not algos.find(name).is_offline else None


def saved_architecture(
    source: Any, kind: type[Algorithm], policy: str | None = None
) -> dict[str, Any]:
    """Those of `kind`'s settings that decide the shapes and the meaning of the weights."""
    saved = _saved_agent(source, policy)
    settings, keys = saved.get("settings", {}), {*kind.structural_keys, "obs_keys"}
    if saved.get("algo") == kind.name:
        settings = {**kind.earlier_values, **settings}
    # As in `evaluate`, a run folder may name the user's code, and an agent's file may not.
    if "encoder" in saved.get("parts", ()) and Path(source).expanduser().is_dir():
        config = RunFolder(source).read_config()
        encoder = config.get("policies", {}).get(saved["policy"], config).get("encoder")
        if encoder and names.UNSTORED not in encoder:
            settings, keys = settings | {"encoder": encoder}, keys | {"encoder"}
    return {key: settings[key] for key in sorted(keys & settings.keys() & kind.model_fields.keys())}


def _saved_agent(source: Any, policy: str | None) -> dict[str, Any]:
    """Its header, or nothing if that cannot be read: loading the weights will then say why."""
    header: dict[str, Any] = {}
    if isinstance(source, str | Path):
        if not Path(source).expanduser().exists():
            fix = "Give a run folder, or a saved agent's file."
            raise SettingError(
                f"initialize_from: {source} does not exist. {fix}", "initialize_from"
            )
        with contextlib.suppress(InputError, OSError, ValueError):
            if (path := Path(source).expanduser()).is_dir():
                header = Checkpoints(RunFolder(path)).newest_header()
            else:
                header = archive.read_header(path)
    agents = header.get("policies") or {"agent": header.get("agent", {})}
    name = policy if policy in agents else next(iter(agents))
    return {**agents[name], "policy": name}

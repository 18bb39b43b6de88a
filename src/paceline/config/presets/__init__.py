"""Settings for well-known envs: a YAML file for each algorithm, and one of env preprocessing."""

import re
from pathlib import Path
from typing import Any

from paceline.agents.agent import Algorithm
from paceline.config.run_config import RUN_KEYS
from paceline.config.run_settings import RunSettings
from paceline.errors import suggestion
from paceline.settings import text
from paceline.settings.base import SettingError

_FOLDER = Path(__file__).parent


def find(settings: RunSettings, env_name: str, kind: type[Algorithm]) -> dict[str, Any]:
    """The preset for this env, or else the one that `settings.preset` names."""
    if not (wanted := settings.preset):
        return {}
    families, path = _read(_FOLDER / "preprocessing.yaml"), _FOLDER / f"{kind.name}.yaml"
    tuned = _read(path) if kind.is_built_in() and path.exists() else {}
    if isinstance(wanted, str) and wanted not in (known := {*tuned, *families}):
        raise SettingError(
            f"{kind.name} has no preset {wanted!r}. {suggestion(wanted, known)}", "preset"
        )
    matching = (name for name, family in families.items() if re.fullmatch(family["ids"], env_name))
    name = wanted if isinstance(wanted, str) else next(matching, env_name)
    family = families.get(name, {})
    preprocessing = {k: x for k, x in family.items() if k in RUN_KEYS or k in kind.model_fields}
    if settings.wrappers or settings.env_kwargs.keys() & {*family.get("unless", ())}:
        preprocessing = {}  # The user has chosen their own.
    return {**preprocessing, **tuned.get(family.get("tuned", name), {})}


def _read(path: Path) -> dict[str, Any]:
    return dict(text.read_file(path).values)

"""Settings for well-known envs: a YAML file for each algorithm, and one of env preprocessing."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from paceline.agents.agent import Algorithm
from paceline.config.run_settings import RunSettings
from paceline.errors import suggestion
from paceline.settings import text
from paceline.settings.base import SettingError
from paceline.settings.wrappers import Wrapper, read_wrappers

_FOLDER = Path(__file__).parent


class Preset(NamedTuple):
    env_kwargs: dict[str, Any]
    wrappers: tuple[Wrapper, ...]
    preprocessing: dict[str, Any]
    """Settings for the algorithm of every policy."""
    tuned: dict[str, Any]
    """Settings for the run, and for its own algorithm."""
    warnings: tuple[str, ...] = ()

    def wrappers_with(self, given: tuple[Wrapper, ...]) -> tuple[Wrapper, ...]:
        """The user's go outside the preset's, unless they name one of those themselves."""
        named = {wrapper.kind for wrapper in given}
        return *(wrapper for wrapper in self.wrappers if wrapper.kind not in named), *given

    def preprocessing_for(self, kind: type[Algorithm]) -> dict[str, Any]:
        return {key: value for key, value in self.preprocessing.items() if key in kind.model_fields}


def find(settings: RunSettings, env_name: str, kind: type[Algorithm]) -> Preset:
    """The preset for this env, or else the one that `settings.preset` names."""
    if not (wanted := settings.preset):
        return Preset({}, (), {}, {})
    families, path = _read(_FOLDER / "preprocessing.yaml"), _FOLDER / f"{kind.name}.yaml"
    tuned = _read(path) if kind.is_built_in() and path.exists() else {}
    if isinstance(wanted, str) and wanted not in (known := {*tuned, *families}):
        message = f"{kind.name} has no preset {wanted!r}. {suggestion(wanted, known)}"
        raise SettingError(message, "preset")
    matching = (name for name, family in families.items() if re.fullmatch(family["ids"], env_name))
    name = wanted if isinstance(wanted, str) else next(matching, env_name)
    family = families.get(name, {})
    given = {*settings.env_kwargs, *(wrapper.kind for wrapper in settings.wrappers)}
    if conflicts := ", ".join(key for key in family.get("unless", ()) if key in given):
        cause = f"The preset {name} does its own preprocessing, so it cannot go with {conflicts}."
        if isinstance(wanted, str):
            raise SettingError(f"{cause} Remove one or the other.", "preset")
        warning = f"{cause} It is left out, tuned settings too. --no-preset hides this warning."
        return Preset({}, (), {}, {}, (warning,))
    wrappers, own = read_wrappers(family.get("wrappers")), tuned.get(family.get("tuned", name), {})
    return Preset(family.get("env_kwargs", {}), wrappers, family, own)


def _read(path: Path) -> dict[str, Any]:
    return dict(text.read_file(path).values)

"""What a resume may change in the stored settings: only what cannot alter the result."""

from collections.abc import Mapping
from typing import Any

from paceline.data.algorithm import Algorithm
from paceline.settings import names
from paceline.settings.base import SettingError
from paceline.settings.names import UNSTORED
from paceline.settings.schedule import Schedule
from paceline.training.config import CHANGEABLE_ON_RESUME


def continued(
    asked: Algorithm, stored: Mapping[str, Any], run_steps: int | None, warnings: list[str]
) -> Algorithm:
    """The stored algorithm, with the user's own code from `asked`, which may differ in no more."""
    kind = type(asked)
    require_same_algorithm(kind, stored["algo"])
    values = {key: value for key, value in stored.items() if key in kind.model_fields}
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
        require_same(key, before[key], value)
    return algorithm


def require_same_algorithm(kind: type[Algorithm], stored: str) -> None:
    if not names.are_same(kind.name, stored):
        require_same("algo", stored, kind.name)


def require_same_env(name: str, stored: str, warnings: list[str]) -> None:
    """Python objects have no lasting name. Their spaces are checked later."""
    if UNSTORED not in name and UNSTORED not in stored and name != stored:
        if not names.are_same(name, stored):
            require_same("env", stored, name)
        warnings.append(f"The env was {stored}, and is now {name}.")


def require_same(key: str, stored: Any, wanted: Any) -> None:
    if key not in CHANGEABLE_ON_RESUME and wanted is not None and wanted != stored:
        raise SettingError(
            f"--resume cannot change {key}: the run has {stored}, and you gave {wanted}. Leave it "
            "out, or start a new run with --initialize-from. Only these may change: "
            f"{', '.join(CHANGEABLE_ON_RESUME)}.",
            key,
        )

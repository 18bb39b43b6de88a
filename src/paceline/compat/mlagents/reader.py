"""Reads a trainer file's blocks, so that each mistake and each idle key is named with its line."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from paceline.errors import InputError
from paceline.settings import text
from paceline.settings.base import SettingError, Settings, unknown_key

Block = TypeVar("Block", bound=Settings)

_FLAT_KEYS = {"trainer", "use_recurrent", "batch_size", "hidden_units", "max_steps"}
_OUTDATED = {
    "trainer": "trainer_type",
    "use_recurrent": "network_settings: {memory: {sequence_length: 64, memory_size: 128}}",
    "curriculum": "environment_parameters: {NAME: {curriculum: [lessons]}}",
    "sampler-type": "sampler_type, with its numbers under sampler_parameters",
    "resampling-interval": "nothing: the game now draws a value whenever it reads one",
}


class Reader:
    def __init__(self, file: str | None) -> None:
        document = (
            text.Document({}, {}) if file is None else text.read_file(Path(file).expanduser())
        )
        self.values, self._places = document
        self._idle: dict[str, str] = {}
        for name, block in self.values.items():
            if (
                name not in ("default_settings", "behaviors")
                and isinstance(block, Mapping)
                and _FLAT_KEYS & block.keys()
            ):
                raise self.refusal(
                    name,
                    "this is the flat layout of early ML-Agents. Today's is behaviors: "
                    f"{{{name}: {{trainer_type: ..., hyperparameters: ..., ...}}}}.",
                )

    @property
    def notes(self) -> list[str]:
        """One for each key that has no effect, however often it appears."""
        return [f"{key} has no effect here: {reason}." for key, reason in self._idle.items()]

    def read(self, kind: type[Block], values: Any, path: str) -> Block:
        """`path` is where the block stands, such as "behaviors.Car.hyperparameters"."""
        given = {str(key): value for key, value in self.mapping(values, path).items()}
        try:
            for key in given:
                if key in _OUTDATED and key not in kind.model_fields:
                    raise SettingError(
                        f"{key} is outdated. In its place, write {_OUTDATED[key]}.", key
                    )
                if key not in kind.model_fields:
                    raise unknown_key(
                        path.rpartition(".")[2] or "A trainer file", key, kind.model_fields
                    )
            return kind(**given)
        except SettingError as error:
            raise self.refusal(f"{path}.{error.key}".strip("."), str(error)) from None

    def mapping(self, values: Any, path: str) -> Mapping[Any, Any]:
        if not isinstance(values, Mapping | None):
            raise self.refusal(
                path, f"{path.rpartition('.')[2]} should hold indented 'key: value' lines."
            )
        return values or {}

    def idle(self, block: Settings, reason: str, *keys: str) -> None:
        """Note those of `keys` that `block` was given."""
        for key in keys:
            if key in block.model_fields_set and getattr(block, key) is not None:
                self.note(key, reason)

    def note(self, key: str, reason: str) -> None:
        self._idle.setdefault(key, reason)

    def refusal(self, path: str, message: str) -> InputError:
        """With the line of `path`, of its default, or else of the nearest block around it."""
        parts = path.split(".")
        inherited = (
            ".".join(["default_settings", *parts[2:]])
            if parts[0] == "behaviors" and parts[2:]
            else ""
        )
        around = (".".join(parts[:length]) for length in range(len(parts) - 1, 0, -1))
        place = next(
            (self._places[x] for x in (path, inherited, *around) if x in self._places), None
        )
        return InputError(f"{place}: {message}" if place else message)


def merged(base: Any, over: Any) -> Any:
    if not (isinstance(base, Mapping) and isinstance(over, Mapping)):
        return over
    return {**base, **{key: merged(base.get(key), value) for key, value in over.items()}}

"""Validates a trainer file's blocks. Errors give their line, and ignored keys get a note."""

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
        self.values, self._lines = text.Document({}, {})
        if file is not None:
            self.values, self._lines = text.read_file(Path(file).expanduser())
        self._ignored: dict[str, str] = {}
        for name, block in self.values.items():
            is_flat = isinstance(block, Mapping) and _FLAT_KEYS & block.keys()
            if is_flat and name not in ("default_settings", "behaviors"):
                raise self.error_at(
                    name,
                    "this is the flat layout of early ML-Agents. Today's is behaviors: "
                    f"{{{name}: {{trainer_type: ..., hyperparameters: ..., ...}}}}.",
                )

    @property
    def notes(self) -> list[str]:
        """One for each key that has no effect, however often it appears."""
        return [f"{key} has no effect here: {reason}." for key, reason in self._ignored.items()]

    def read(self, kind: type[Block], values: Any, path: str) -> Block:
        """`path` is the block's dotted path, such as "behaviors.Car.hyperparameters"."""
        given = {str(key): value for key, value in self.mapping(values, path).items()}
        try:
            for key in (key for key in given if key not in kind.model_fields):
                if key in _OUTDATED:
                    raise SettingError(f"{key} is outdated. Instead, write {_OUTDATED[key]}.", key)
                block_name = path.rpartition(".")[2] or "A trainer file"
                raise unknown_key(block_name, key, kind.model_fields)
            return kind(**given)
        except SettingError as error:
            raise self.error_at(f"{path}.{error.key}".strip("."), str(error)) from None

    def mapping(self, values: Any, path: str) -> Mapping[Any, Any]:
        if not isinstance(values, Mapping | None):
            block_name = path.rpartition(".")[2]
            raise self.error_at(path, f"{block_name} should hold indented 'key: value' lines.")
        return values or {}

    def note_ignored(self, block: Settings, reason: str, *keys: str) -> None:
        """Note that each of `keys` that `block` was given has no effect."""
        for key in keys:
            if key in block.model_fields_set and getattr(block, key) is not None:
                self.note(key, reason)

    def note(self, key: str, reason: str) -> None:
        self._ignored.setdefault(key, reason)

    def error_at(self, path: str, message: str) -> InputError:
        """An error at the line of `path`, of its default, or else of the enclosing block."""
        parts, candidates = path.split("."), [path]
        if parts[0] == "behaviors" and parts[2:]:
            candidates.append(".".join(["default_settings", *parts[2:]]))
        candidates += [".".join(parts[:length]) for length in range(len(parts) - 1, 0, -1)]
        line = next((self._lines[x] for x in candidates if x in self._lines), None)
        return InputError(f"{line}: {message}" if line else message)


def merged(base: Any, over: Any) -> Any:
    if not (isinstance(base, Mapping) and isinstance(over, Mapping)):
        return over
    return {**base, **{key: merged(base.get(key), value) for key, value in over.items()}}

"""An env parameter's value: a constant, or a distribution to draw from at each reset."""

import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from paceline.errors import suggestion
from paceline.settings.values import read_real

_FORMS = {
    "uniform": "[low, high]",
    "gaussian": "[mean, deviation]",
    "ranges": "[[low, high], [low, high], ...]",
    "choice": "[one, another, ...]",
    "constant": "VALUE",
}


class Sampler(NamedTuple):
    kind: str
    value: Any

    @classmethod
    def read(cls, given: Any) -> "Sampler":
        """From a plain value, or a dict such as {uniform: [0, 1]}. Raises ValueError."""
        if isinstance(given, Sampler):
            return given
        if not isinstance(given, Mapping):
            return cls("constant", _plain(given))
        kind = str(next(iter(given), ""))
        if len(given) != 1 or kind not in _FORMS:
            raise ValueError(f"should name one sampler. {suggestion(kind, _FORMS)}".rstrip("."))
        try:
            return cls(kind, _arguments(kind, given[kind]))
        except (TypeError, ValueError):
            raise ValueError(f"should be {{{kind}: {_FORMS[kind]}}}") from None

    def draw(self, rng: np.random.Generator) -> Any:
        if self.kind == "constant":
            return self.value
        if self.kind == "choice":
            return self.value[rng.integers(len(self.value))]
        if self.kind == "gaussian":
            return float(rng.normal(*self.value))
        ranges = np.reshape(self.value, (-1, 2))
        lengths = ranges[:, 1] - ranges[:, 0] + 1e-300
        return float(rng.uniform(*ranges[rng.choice(len(ranges), p=lengths / lengths.sum())]))

    def to_config(self) -> Any:
        is_plain = self.kind == "constant" and not isinstance(self.value, Mapping)
        return self.value if is_plain else {self.kind: self.value}


def _arguments(kind: str, value: Any) -> Any:
    if kind == "constant":
        return _plain(value)
    if not isinstance(value, list | tuple) or not value:
        raise ValueError
    if kind == "choice":
        return _plain(value)
    if kind == "ranges":
        return [_arguments("uniform", pair) for pair in value]
    first, second = map(read_real, value)
    if second < (0 if kind == "gaussian" else first):
        raise ValueError
    return [first, second]


def _plain(value: Any) -> Any:
    """With tuples and arrays as lists, so that a resume gives the env the same values."""
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {_plain_key(key): _plain(item) for key, item in value.items()}
    if not isinstance(value, str | int | float | None):
        raise ValueError(f"should be numbers or text, which {reprlib.repr(value)} is not")
    return value


def _plain_key(key: Any) -> Any:
    return tuple(map(_plain_key, key)) if isinstance(key, tuple) else _plain(key)

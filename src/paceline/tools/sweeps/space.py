"""What a sweep searches: grids and random ranges, and the trials that they give."""

import itertools
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from paceline.core import seeds
from paceline.errors import InputError, suggestion
from paceline.settings.base import SettingError
from paceline.settings.values import read_real

Key = TypeVar("Key", bound=Hashable)
MAX_RUNS = 10_000
_KINDS = "grid", "grid_search", "choice", "uniform", "loguniform", "randint"


@dataclass(frozen=True)
class Grid:
    values: tuple[Any, ...]

    def draw(self, rng: np.random.Generator) -> Any:
        return self.values[rng.integers(len(self.values))]


@dataclass(frozen=True)
class RandomRange:
    draw: Callable[[np.random.Generator], Any]
    bounds: tuple[float, float] = -math.inf, math.inf
    values: tuple[Any, ...] = ()
    """If it is a choice among these."""
    kind: str = "choice"
    """As a sweep file names it."""


def read_range(given: Any) -> Grid | RandomRange:
    """From a list, which is a grid, or from a dict such as {uniform: [0, 1]}. Raises ValueError."""
    kind, values = "grid", given
    if isinstance(given, Mapping) and len(given) == 1:
        ((kind, values),) = given.items()
    if kind not in _KINDS:
        raise ValueError(f"has no kind of range {kind!r}. {suggestion(str(kind), _KINDS)}")
    values = values.tolist() if isinstance(values, np.ndarray) else values
    if not isinstance(values, list | tuple | range) or not 0 < len(values) <= MAX_RUNS:
        raise ValueError("should be a list of values, or a range such as {uniform: [0, 1]}.")
    if kind.startswith("grid"):
        return Grid(tuple(values))
    if kind == "choice":
        return RandomRange(Grid(tuple(values)).draw, values=tuple(values))
    return _between(kind, values)


def _between(kind: str, bounds: Any) -> RandomRange:
    try:
        low, high = map(read_real, bounds)
    except ValueError:
        raise ValueError(f"should be {{{kind}: [low, high]}}, with two numbers.") from None
    if low >= high or (kind == "loguniform" and low <= 0):
        raise ValueError("needs 0 < low < high." if kind == "loguniform" else "needs low < high.")
    if kind == "randint":
        if low % 1 or high % 1 or max(-low, high) > 2**53:
            raise ValueError("needs whole numbers, of at most 2^53.")
        return RandomRange(
            lambda rng: int(rng.integers(int(low), int(high))), (low, high - 1), kind=kind
        )
    if kind == "uniform":
        return RandomRange(lambda rng: float(rng.uniform(low, high)), (low, high), kind=kind)
    logs = math.log(low), math.log(high)
    return RandomRange(lambda rng: math.exp(rng.uniform(*logs)), (low, high), kind=kind)


def read_search(given: Any, prefix: str = "") -> dict[str, Grid | RandomRange]:
    """By dotted key. Nested dicts, as under env_kwargs, are followed down to their ranges."""
    if not isinstance(given, Mapping | None):
        raise SettingError("search should be a dict, such as {lr: [1e-3, 1e-4]}.", "search")
    ranges: dict[str, Grid | RandomRange] = {}
    for name, value in (given or {}).items():
        key = f"{prefix}{name}"
        is_nested = key.partition(".")[0] in ("env_kwargs", "env_params", "self_play", "policies")
        if is_nested and isinstance(value, Mapping) and value and not value.keys() & {*_KINDS}:
            ranges |= read_search(value, f"{key}.")
            continue
        try:
            ranges[key] = read_range(value)
        except ValueError as error:
            raise SettingError(f"search: {key} {error}", f"search.{key}") from None
    return ranges


def trials(
    ranges: Mapping[Key, Grid | RandomRange], samples: int, seed: int, runs_each: int = 1
) -> list[dict[Key, Any]]:
    """The grid, `samples` times over. A random value depends only on its key and its trial."""
    grids = {key: x.values for key, x in ranges.items() if isinstance(x, Grid)}
    require_few_enough(samples * runs_each * math.prod(map(len, grids.values())))
    found = []
    for sample in range(samples):
        for place, values in enumerate(itertools.product(*grids.values())):
            chosen = dict(zip(grids, values, strict=True))
            for key, x in ranges.items():
                if isinstance(x, RandomRange):
                    chosen[key] = x.draw(seeds.generator(seed, "search", str(key), sample, place))
            found.append({key: chosen[key] for key in ranges})
    return found


def require_few_enough(runs: int) -> None:
    if runs > MAX_RUNS:
        raise InputError(f"That is {runs:,} runs, and the limit is {MAX_RUNS:,}. Search less.")

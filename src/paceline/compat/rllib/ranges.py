"""Finding Tune's search ranges inside a config, and putting values in their place."""

from collections.abc import Iterator, Mapping
from typing import Any

from paceline.errors import InputError
from paceline.tools.sweeps.space import Grid, RandomRange

KeyPath = tuple[Any, ...]
"""The dict keys and list indices that lead to a value, such as ("model", "fcnet_hiddens", 0)."""


def find(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Grid | RandomRange]]:
    if isinstance(value, RandomRange):
        yield path, value
    elif type(value).__module__.startswith("ray.tune"):
        raise InputError(f"{name(path)} is from Ray's own tune. Import tune from paceline.rllib.")
    elif isinstance(value, Mapping) and "grid_search" in value:
        if not isinstance(values := value["grid_search"], list | tuple) or not values:
            raise InputError(f"The grid_search of {name(path)} should be a list of values.")
        yield path, Grid(tuple(values))
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from find(item, (*path, key))


def filled(value: Any, chosen: Mapping[KeyPath, Any], path: KeyPath = ()) -> Any:
    """`value`, with each range replaced by the value that was chosen for it."""
    if path in chosen:
        return chosen[path]
    if not any(other[: len(path)] == path for other in chosen):
        return value
    if isinstance(value, Mapping):
        return {key: filled(item, chosen, (*path, key)) for key, item in value.items()}
    return [filled(item, chosen, (*path, key)) for key, item in enumerate(value)]


def name(path: KeyPath) -> str:
    return "/".join(map(str, path))

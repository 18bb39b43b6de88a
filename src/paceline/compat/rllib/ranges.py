"""Finding Tune's search ranges inside a config, and putting values in their place."""

from collections.abc import Iterator, Mapping
from typing import Any

from paceline.errors import InputError
from paceline.tools.sweeps.space import Draw, Grid

Place = tuple[Any, ...]


def find(value: Any, place: Place = ()) -> Iterator[tuple[Place, Grid | Draw]]:
    if isinstance(value, Draw):
        yield place, value
    elif type(value).__module__.startswith("ray.tune"):
        raise InputError(f"{name(place)} is from Ray's own tune. Import tune from paceline.rllib.")
    elif isinstance(value, Mapping) and "grid_search" in value:
        if not isinstance(values := value["grid_search"], list | tuple) or not values:
            raise InputError(f"The grid_search of {name(place)} should be a list of values.")
        yield place, Grid(tuple(values))
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from find(item, (*place, key))


def filled(value: Any, chosen: Mapping[Place, Any], place: Place = ()) -> Any:
    if place in chosen:
        return chosen[place]
    if not any(other[: len(place)] == place for other in chosen):
        return value
    if isinstance(value, Mapping):
        return {key: filled(item, chosen, (*place, key)) for key, item in value.items()}
    return [filled(item, chosen, (*place, key)) for key, item in enumerate(value)]


def name(place: Place) -> str:
    return "/".join(map(str, place))

"""Env parameters on the env's side: drawn at each reset, and passed as `reset(options=...)`."""

import copy
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from paceline.core import seeds
from paceline.errors import InputError

if TYPE_CHECKING:
    from paceline.settings.samplers import Sampler


class Options:
    def __init__(self) -> None:
        self.samplers: Mapping[str, Sampler] = {}
        self._rng = seeds.generator(0, "options")

    def draw(self, seed: int | None) -> dict[str, Any] | None:
        """The draws follow from the latest seed, as the env's own do."""
        if seed is not None:
            self._rng = seeds.generator(seed, "options")
        drawn = {name: sampler.draw(self._rng) for name, sampler in self.samplers.items()}
        return copy.deepcopy(drawn) if drawn else None


def call_reset(reset: Callable[..., Any], seed: int | None, options: Any) -> Any:
    """Passes only the arguments that have a value, since older envs take neither."""
    given = {key: x for key, x in {"seed": seed, "options": options}.items() if x is not None}
    try:
        return reset(**given)
    except TypeError as error:
        if options is not None and "'options'" in str(error):
            raise InputError(
                "reset takes no options, which is how env_params reach it. Define it as "
                "reset(self, *, seed=None, options=None)."
            ) from None
        raise

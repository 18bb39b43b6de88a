"""`envpool:ID`, as an env source."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self

from paceline.envs.interface import Simulator, StartInfo
from paceline.envs.source import BatchedSource, UnknownEnvArgument
from paceline.errors import InputError, require_extra, suggestion

_SET_BY_PACELINE = {"num_envs": "envs", "batch_size": "envs_per_instance", "seed": "seed"}


class EnvPoolSource(BatchedSource):
    prefix = "envpool:"
    capabilities = BatchedSource.capabilities._replace(takes_wrappers=False)

    @classmethod
    def parse(cls, env: Any, kwargs: Mapping[str, Any]) -> Self:
        require_extra("envpool", "envpool")
        for key in kwargs.keys() & _SET_BY_PACELINE:
            raise InputError(f"Remove the env's argument {key}, and set {_SET_BY_PACELINE[key]}.")
        return super().parse(env, kwargs)

    def open(self, start: StartInfo = StartInfo()) -> Simulator:  # noqa: B008
        import envpool

        from paceline.envs.vector.simulator import VectorSimulator

        if self.inner not in (known := envpool.list_all_envs()):
            raise InputError(f"EnvPool has no env {self.inner!r}. {suggestion(self.inner, known)}")
        config = envpool.make_spec(self.inner).config
        options = {*config._fields, "render_mode", "render_width", "render_height", "from_pixels"}
        for key in self.kwargs.keys() - options:
            hint = suggestion(key, options)
            raise UnknownEnvArgument(f"{self.name} takes no argument {key!r}. {hint}")
        if self.kwargs.get("max_num_players", config.max_num_players) > 1:
            raise InputError(f"{self.name} has several players. Choose an env with one.")
        count = len(start.envs)
        make = functools.partial(envpool.make_gymnasium, self.inner, num_envs=count, **self.kwargs)
        warnings.filterwarnings("ignore", ".*precision lowered")  # EnvPool's own bounds cause it.
        pool = ReseedablePool(make, start.seed)
        simulator = VectorSimulator(pool, count)
        simulator.episode_limit = pool.episode_limit
        return simulator


class ReseedablePool:
    """EnvPool takes its seed only when it is made, so a reset with a seed makes it again."""

    def __init__(self, make: Callable[..., Any], seed: int) -> None:
        self._make, self._pool = make, make(seed=seed)
        self._unused_seed: int | None = seed
        limit = self._pool.config["max_episode_steps"]
        self.episode_limit = limit if limit < 2**31 - 1 else None

    def reset(self, seed: int) -> Any:
        if seed != self._unused_seed:
            self._pool.close()
            self._pool = self._make(seed=seed)
        self._unused_seed = None
        return self._pool.reset()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)

"""`vector:ENV` and `Vectorized`, as an env source."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from paceline.envs import ids
from paceline.envs.interface import Simulator, StartInfo
from paceline.envs.source import BatchedSource
from paceline.errors import InputError
from paceline.settings.wrappers import wrap


@dataclass(frozen=True)
class Vectorized:
    """An env for `train`: `make(num_envs, **env_kwargs)` returns a Gymnasium vector env.

    It is called in a worker, with the number of envs in one instance.
    """

    make: Callable[..., Any] | str

    env_prefix: ClassVar = "vector:"

    def __post_init__(self) -> None:
        is_env = hasattr(self.make, "step") and not inspect.isclass(self.make)
        if is_env or not (callable(self.make) or isinstance(self.make, str)):
            raise InputError(
                "Vectorized takes a function that makes a vector env, such as "
                "lambda num_envs: gym.make_vec(ID, num_envs)."
            )


class VectorSource(BatchedSource):
    prefix = Vectorized.env_prefix

    @classmethod
    def parse(cls, env: Any, kwargs: Mapping[str, Any]) -> Self:
        if env is Vectorized:
            raise InputError("Give Vectorized a function: pl.Vectorized(make).")
        if "num_envs" in kwargs:
            raise InputError("num_envs is set by Paceline. Remove it, and set envs=N.")
        return super().parse(env, kwargs)

    @property
    def inner(self) -> Any:
        return self.target.make if isinstance(self.target, Vectorized) else super().inner

    def open(self, start: StartInfo = StartInfo()) -> Simulator:  # noqa: B008
        from paceline.envs.vector.simulator import VectorSimulator  # It imports Gymnasium.

        make, count = ids.find(self.inner, _make_registered), len(start.envs)
        if not isinstance(make, Vectorized):  # A module may hold one already.
            make = Vectorized(make)
        make = ids.find(make.make, _make_registered)
        by_name = _takes_num_envs_by_name(make)
        if not (by_name or _needs_an_argument(make, self.kwargs)):
            raise InputError(
                f"{self.name} should take num_envs, and return a vector env of so many."
            )
        env = self.call(make, num_envs=count) if by_name else self.call(make, count)
        return VectorSimulator(wrap(env, self.wrappers), count)


def _make_registered(env_id: str, /, **kwargs: Any) -> Any:
    import gymnasium

    def make_vec(env_id: str) -> Any:
        if gymnasium.registry.get(env_id) and not gymnasium.spec(env_id).vector_entry_point:
            raise InputError(
                f"{env_id} has no vector env of its own. Write just {env_id}, and set envs=N."
            )
        return gymnasium.make_vec(env_id, vectorization_mode="vector_entry_point", **kwargs)

    return ids.make_registered(make_vec, env_id)


def _takes_num_envs_by_name(make: Callable[..., Any]) -> bool:
    try:
        inspect.signature(make).bind_partial(num_envs=1)
    except TypeError:
        return False
    except ValueError:  # It has no signature to check.
        pass
    return True


def _needs_an_argument(make: Callable[..., Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether it has a first parameter that only the number of envs is left to fill."""
    first = next(iter(inspect.signature(make).parameters.values()), None)
    return first is not None and first.default is first.empty and first.name not in kwargs

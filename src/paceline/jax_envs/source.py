"""`jax:module:callable` and `JaxEnv`, as an env source."""

import inspect
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import jax

from paceline.envs import ids
from paceline.envs.interface import Simulator, StartInfo
from paceline.envs.source import BatchedSource
from paceline.errors import InputError
from paceline.jax_envs.batched import BatchedEnv
from paceline.jax_envs.interface import JaxEnv
from paceline.jax_envs.simulator import JaxSimulator
from paceline.nets import runtime


class JaxSource(BatchedSource):
    prefix = JaxEnv.env_prefix
    capabilities = BatchedSource.capabilities._replace(
        is_compiled=True,
        takes_wrappers=False,
        video_refusal="A JAX env has no render method, so it cannot be recorded as a video.",
    )

    @classmethod
    def parse(cls, env: Any, kwargs: Mapping[str, Any]) -> Self:
        if kwargs and isinstance(env, JaxEnv):
            raise InputError("env_kwargs cannot apply to an env that exists. Pass its class.")
        return super().parse(env, kwargs)

    def open(self, start: StartInfo = StartInfo()) -> Simulator:  # noqa: B008
        return JaxSimulator(self.batched(len(start.envs)))

    def batched(self, count: int) -> BatchedEnv:
        runtime.start()
        try:
            return BatchedEnv(self.make(), count)
        except InputError:
            raise
        except Exception as error:
            raise InputError(self._explain(error)) from error

    def make(self) -> JaxEnv:
        found = ids.find(self.inner, self._refuse_id)
        env = found if isinstance(found, JaxEnv) else self.call(found)
        if not isinstance(env, JaxEnv):
            kind = type(env).__name__
            raise InputError(f"{self.name} gives a {kind}. Make it a subclass of paceline.JaxEnv.")
        return env

    def _refuse_id(self, name: str, /, **kwargs: Any) -> None:
        raise InputError("Name a JaxEnv, as jax:module:callable or jax:path/file.py:callable.")

    def _explain(self, error: Exception) -> str:
        libraries = Path(inspect.getfile(jax)).parents[1], Path(__file__).parents[1]
        frames = traceback.extract_tb(error.__traceback__)
        own = [x for x in frames if not any(map(Path(x.filename).is_relative_to, libraries))]
        where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        return (
            f"The env {self.name} fails{where} ({cause}). It is built with its env_kwargs, and its "
            "reset and step must work under jax.jit and jax.vmap."
        )

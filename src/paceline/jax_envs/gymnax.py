"""`gymnax:ID` and `gymnax:module:callable`, as an env source."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np
from gymnasium import spaces

from paceline.envs import ids
from paceline.errors import InputError, install_command, require_extra, suggestion
from paceline.jax_envs.interface import JaxEnv
from paceline.jax_envs.source import JaxSource


class GymnaxSource(JaxSource):
    prefix = "gymnax:"

    @classmethod
    def parse(cls, env: Any, kwargs: Mapping[str, Any]) -> Self:
        require_extra("gymnax", "gymnax")
        return super().parse(env, kwargs)

    def make(self) -> JaxEnv:
        """Each of the env's arguments is a field of its `EnvParams`, or else its constructor's."""
        make = ids.find(self.inner, _make_registered)
        fields = _param_names(make)
        changed = {key: value for key, value in self.kwargs.items() if key in fields}
        others = {key: value for key, value in self.kwargs.items() if key not in fields}
        env, params = _with_params(dataclasses.replace(self, kwargs=others).call(make))
        return GymnaxEnv(env, params.replace(**changed))


class GymnaxEnv(JaxEnv):
    def __init__(self, env: Any, params: Any) -> None:
        if not hasattr(env, "is_truncated"):  # Older ones report a time limit as a termination.
            raise InputError(f"This needs gymnax 1.1 or later. {install_command('gymnax')}")
        _refuse_overrides(env)
        self._env, self._params = env, params
        self.max_episode_steps = getattr(params, "max_steps_in_episode", None)
        self.action_space = _converted(env.action_space(params))
        # Several of gymnax's envs declare another shape than they return.
        _, obs = jax.eval_shape(self.reset, jax.random.key(0))
        self.observation_space = _space_of(obs, env.observation_space(params))

    def reset(self, key: Any) -> tuple[Any, Any]:
        obs, state = self._env.reset_env(key, self._params)
        return state, obs

    def step(self, key: Any, state: Any, action: Any) -> tuple[Any, ...]:
        obs, state, reward, terminated, info = self._env.step_env(key, state, action, self._params)
        return state, obs, reward, terminated, self._env.is_truncated(state, self._params), info


def _refuse_overrides(env: Any) -> None:
    """Paceline resets envs itself, so it calls `reset_env` and `step_env`, and not these."""
    from gymnax.environments.environment import Environment

    while env is not None:
        for name in "reset", "step":
            method = getattr(type(env), name, getattr(Environment, name))
            # Of gymnax's own envs only DeepSea overrides one, to keep statistics across episodes.
            if not method.__module__.startswith("gymnax.environments."):
                raise InputError(
                    f"{type(env).__name__} overrides {name}, which Paceline would not call. "
                    f"Override {name}_env in its place, or write the env as a pl.JaxEnv."
                )
        env = vars(env).get("_env")


def _make_registered(env_id: str, /, **kwargs: Any) -> Any:
    import gymnax

    if env_id not in gymnax.registered_envs:
        raise InputError(f"gymnax has no {env_id!r}. {suggestion(env_id, gymnax.registered_envs)}")
    return gymnax.make(env_id, **kwargs)


def _with_params(made: Any) -> tuple[Any, Any]:
    if isinstance(made, tuple):
        return made
    if not hasattr(made, "default_params"):
        raise InputError(f"A {type(made).__name__} is not a gymnax env. Leave out gymnax:.")
    return made, made.default_params


def _param_names(make: Any) -> set[str]:
    try:
        return {field.name for field in dataclasses.fields(_with_params(make())[1])}
    except TypeError:  # It needs arguments.
        return set()


def _converted(space: Any) -> Any:
    """A gymnax space as Gymnasium's."""
    if isinstance(children := getattr(space, "spaces", None), Mapping):
        return spaces.Dict([(key, _converted(child)) for key, child in children.items()])
    if children is not None:
        return spaces.Tuple(map(_converted, children))
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    bound = functools.partial(np.broadcast_to, shape=space.shape)
    low, high = (np.array(bound(x), np.float32) for x in (space.low, space.high))
    return spaces.Box(low, high, low.shape, np.float32)


def _space_of(obs: Any, declared: Any) -> Any:
    if not hasattr(declared, "low") or not hasattr(obs, "shape"):
        return _converted(declared)
    if obs.dtype == np.uint8:
        return spaces.Box(0, 255, obs.shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, obs.shape, np.float32)

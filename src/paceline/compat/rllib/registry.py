"""Envs as RLlib names and makes them: a creator is given the `env_config`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from paceline.envs.rllib_creator import create
from paceline.envs.source import Numbered
from paceline.errors import InputError
from paceline.settings import names

creators: dict[str, Callable[[Any], Any]] = {}


def register_env(name: str, env_creator: Callable[[Any], Any]) -> None:
    if not callable(env_creator):
        raise InputError("register_env takes a function from the env_config to a new env.")
    creators[name] = env_creator


def env_for(options: Mapping[str, Any], workers: int, envs_each: int) -> tuple[Any, dict[str, Any]]:
    """`Trainer`'s `env` and `env_kwargs`."""
    env, config, horizon = options["env"], dict(options["env_config"]), options["horizon"]
    if env is None:
        raise InputError("The config has no env. Call config.environment(ENV) first.")
    if isinstance(env, str) and env not in creators:
        module, dot, name = env.rpartition(".")
        if not (dot and ":" not in env and name.isidentifier()):
            return env, config | ({"max_episode_steps": horizon} if horizon else {})
        env = names.locate(f"{module}:{name}")
    creator = creators[env] if isinstance(env, str) else env
    if not callable(creator):
        raise InputError(f"The env should be a name or a class, not {env!r}. See register_env.")
    return Numbered(functools.partial(create, creator, config, horizon, workers, envs_each)), {}

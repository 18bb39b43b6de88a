"""The process-wide state that Ray would hold: `init`, `shutdown` and the registered envs."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from paceline.compat.rllib.options import Options, note_no_effect
from paceline.display import console
from paceline.envs.rllib_creator import create
from paceline.envs.source import Numbered
from paceline.errors import InputError
from paceline.settings import names

_IGNORED = {"ignore_reinit_error", "include_dashboard", "log_to_driver", "logging_level"}
_IGNORED |= {"local_mode", "num_gpus", "object_store_memory", "configure_logging"}
_IGNORED |= {"namespace", "_temp_dir"}


class _InitState:
    def __init__(self) -> None:
        self.is_initialized = False
        self.address: str | None = None
        self.cores: int | None = None
        self.algorithms = weakref.WeakSet[Any]()


state = _InitState()
creators: dict[str, Callable[[Any], Any]] = {}


def init(address: str | None = None, *, num_cpus: int | None = None, **options: Any) -> None:
    """Starts nothing. With an `address`, envs and trials run on that Ray cluster.

    `num_cpus` is how many cores a `Tuner`'s trials share.
    """
    for key in options:
        if key not in _IGNORED:
            raise InputError(f"init does not take {key}. Leave it out.")
        if key != "ignore_reinit_error":
            note_no_effect(f"init's {key}", "no Ray is started")
    state.is_initialized, state.cores = True, num_cpus or None
    state.address = None if address == "local" else address


def is_initialized() -> bool:
    return state.is_initialized


def shutdown() -> None:
    """Stop every algorithm that is still running."""
    for algorithm in list(state.algorithms):
        algorithm.stop()
    state.is_initialized, state.address, state.cores = False, None, None
    console.flush()


def register_env(name: str, env_creator: Callable[[Any], Any]) -> None:
    if not callable(env_creator):
        raise InputError("register_env takes a function from the env_config to a new env.")
    creators[name] = env_creator


def env_for(options: Options, workers: int, envs_per_worker: int) -> tuple[Any, dict[str, Any]]:
    """`Trainer`'s `env` and `env_kwargs`. As in RLlib, a creator is called with `env_config`."""
    env, config, horizon = options["env"], dict(options["env_config"]), options["horizon"]
    if env is None:
        raise InputError("The config has no env. Call config.environment(ENV) first.")
    if isinstance(env, str) and env not in creators:
        module, dot, name = env.rpartition(".")
        if not (dot and ":" not in env and name.isidentifier()):  # Not a dotted class name.
            return env, config | ({"max_episode_steps": horizon} if horizon else {})
        env = names.locate(f"{module}:{name}")
    creator = creators[env] if isinstance(env, str) else env
    if not callable(creator):
        raise InputError(f"The env should be a name or a class, not {env!r}. See register_env.")
    make = functools.partial(create, creator, config, horizon, workers, envs_per_worker)
    return Numbered(make), {}

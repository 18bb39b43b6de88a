"""Envs made as RLlib makes them. Workers import this, so it is not in `paceline.rllib`."""

import inspect
from typing import Any


class EnvContext(dict[str, Any]):
    """The `env_config`, which also says which copy of the env this is."""

    worker_index = vector_index = num_workers = 0
    remote = recreated_worker = False


def create(
    creator: Any, config: dict[str, Any], horizon: int | None, workers: int, each: int, number: int
) -> Any:
    from gymnasium.wrappers import TimeLimit

    context = EnvContext(config)
    worker, context.vector_index = divmod(number, each)
    context.worker_index, context.num_workers = worker + bool(workers), workers
    takes_nothing = inspect.isclass(creator) and not inspect.signature(creator).parameters
    env = creator() if takes_nothing and not config else creator(context)
    return TimeLimit(env, horizon) if horizon else env

"""One file for each algorithm, and the little that they share."""

import importlib

from paceline.data.agent import Algorithm
from paceline.errors import InputError, suggestion

CLASS_NAMES = {"ppo": "PPO", "dqn": "DQN", "sac": "SAC"}
"""By module, which is also the name on the command line."""


def find(name: object) -> type[Algorithm]:
    """An algorithm's class, from an instance, the class itself, or a built-in's name."""
    kind = name if isinstance(name, type) else type(name)
    if issubclass(kind, Algorithm):
        return kind
    module = str(name).strip().lower()
    if module not in CLASS_NAMES:
        raise InputError(f"There is no algorithm {name!r}. {suggestion(module, CLASS_NAMES)}")
    found: type[Algorithm] = getattr(
        importlib.import_module(f"{__name__}.{module}"), CLASS_NAMES[module]
    )
    return found

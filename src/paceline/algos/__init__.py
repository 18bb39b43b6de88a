"""One file for each algorithm, and the little that they share."""

import importlib
import inspect

from paceline.agents.agent import Algorithm
from paceline.errors import InputError, suggestion
from paceline.settings import names
from paceline.settings.parts import Part

_BUILT_IN = "PPO A2C IMPALA POCA DQN SimpleQ SAC TD3 DreamerV3 BC IQL"
CLASS_NAMES = {name.lower(): name for name in _BUILT_IN.split()}
"""By module, which is also the name on the command line."""

_NAMES_ELSEWHERE = {
    "a3c": "impala takes its place.",
    "ddpg": "td3 takes its place.",
    "her": "Use sac, td3 or dqn, with her=true.",
    "mappo": "Use ppo with critic_state=true.",
    "qrdqn": "Use dqn with quantiles=25.",
    "tqc": "Use sac with quantiles=25.",
}


def find(algo: object) -> type[Algorithm]:
    """An algorithm's class, from an instance, the class, a built-in's name, or module:Class."""
    if isinstance(algo, str) and ":" not in algo:
        module = algo.strip().lower()
        if module not in CLASS_NAMES:
            hint = _NAMES_ELSEWHERE.get(module.replace("-", "")) or suggestion(module, CLASS_NAMES)
            raise InputError(f"There is no algorithm {algo!r}. {hint}")
        algo = getattr(importlib.import_module(f"{__name__}.{module}"), CLASS_NAMES[module])
    elif isinstance(algo, str):
        algo = Part.of(algo).get("algorithm")
    kind = algo if isinstance(algo, type) else type(algo)
    if not issubclass(kind, Algorithm) or inspect.isabstract(kind):
        raise InputError(
            f"{algo!r} is not an algorithm. Give one such as paceline.PPO(), or a subclass of "
            "paceline.Algorithm that has a create method."
        )
    return kind


def name_of(kind: type[Algorithm]) -> str:
    """For config.yaml: what `find` takes."""
    return kind.name if kind.is_built_in() else names.name_of(kind)

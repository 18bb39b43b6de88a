"""Paceline: reinforcement learning that never hangs and never freezes the simulator.

Names are imported on first use, so that `import paceline` costs a worker nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paceline.algos.dqn import DQN as DQN
    from paceline.algos.ppo import PPO as PPO
    from paceline.algos.sac import SAC as SAC
    from paceline.errors import InputError as InputError
    from paceline.errors import RunError as RunError
    from paceline.runs.loading import load as load
    from paceline.runs.status import status as status
    from paceline.settings.schedule import Schedule as Schedule
    from paceline.training.check import check as check
    from paceline.training.evaluate import evaluate as evaluate
    from paceline.training.plan import plan as plan
    from paceline.training.trainer import Trainer as Trainer
    from paceline.training.trainer import train as train

__version__ = "0.1.0"

_HOMES = {
    "DQN": "algos.dqn",
    "PPO": "algos.ppo",
    "SAC": "algos.sac",
    "InputError": "errors",
    "RunError": "errors",
    "Schedule": "settings.schedule",
    "Trainer": "training.trainer",
    "check": "training.check",
    "evaluate": "training.evaluate",
    "load": "runs.loading",
    "plan": "training.plan",
    "status": "runs.status",
    "train": "training.trainer",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

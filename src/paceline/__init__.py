"""Paceline: reinforcement learning that never hangs and never freezes the simulator.

Names are imported on first use, so that `import paceline` costs a worker nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paceline.algos.a2c import A2C as A2C
    from paceline.algos.bc import BC as BC
    from paceline.algos.dqn import DQN as DQN
    from paceline.algos.dreamerv3 import DreamerV3 as DreamerV3
    from paceline.algos.impala import IMPALA as IMPALA
    from paceline.algos.poca import POCA as POCA
    from paceline.algos.ppo import PPO as PPO
    from paceline.algos.sac import SAC as SAC
    from paceline.algos.simpleq import SimpleQ as SimpleQ
    from paceline.data.agent import Agent as Agent
    from paceline.data.agent import Cadence as Cadence
    from paceline.data.agent import Progress as Progress
    from paceline.data.algorithm import Algorithm as Algorithm
    from paceline.data.buffer import Buffer as Buffer
    from paceline.data.policy import Decision as Decision
    from paceline.envs.unity.settings import UnityEnv as UnityEnv
    from paceline.episodes.reading import read_episodes as read_episodes
    from paceline.episodes.writer import EpisodeWriter as EpisodeWriter
    from paceline.errors import InputError as InputError
    from paceline.errors import RunError as RunError
    from paceline.reports.report import report as report
    from paceline.runs.edits import set as set
    from paceline.runs.export import export as export
    from paceline.runs.loading import load as load
    from paceline.runs.log import RunLog as RunLog
    from paceline.runs.status import status as status
    from paceline.settings.schedule import Live as Live
    from paceline.settings.schedule import Schedule as Schedule
    from paceline.sweeps.sweep import sweep as sweep
    from paceline.training.check import check as check
    from paceline.training.evaluate import evaluate as evaluate
    from paceline.training.plan import plan as plan
    from paceline.training.record import record as record
    from paceline.training.trainer import Trainer as Trainer
    from paceline.training.trainer import train as train
    from paceline.training.vector import VectorEnv as VectorEnv

__version__ = "0.1.0"

_HOMES = {
    "A2C": "algos.a2c",
    "Agent": "data.agent",
    "Algorithm": "data.algorithm",
    "BC": "algos.bc",
    "Buffer": "data.buffer",
    "Cadence": "data.agent",
    "DQN": "algos.dqn",
    "Decision": "data.policy",
    "DreamerV3": "algos.dreamerv3",
    "EpisodeWriter": "episodes.writer",
    "IMPALA": "algos.impala",
    "InputError": "errors",
    "Live": "settings.schedule",
    "POCA": "algos.poca",
    "PPO": "algos.ppo",
    "Progress": "data.agent",
    "RunError": "errors",
    "RunLog": "runs.log",
    "SAC": "algos.sac",
    "Schedule": "settings.schedule",
    "SimpleQ": "algos.simpleq",
    "Trainer": "training.trainer",
    "UnityEnv": "envs.unity.settings",
    "VectorEnv": "training.vector",
    "check": "training.check",
    "evaluate": "training.evaluate",
    "export": "runs.export",
    "load": "runs.loading",
    "plan": "training.plan",
    "read_episodes": "episodes.reading",
    "record": "training.record",
    "report": "reports.report",
    "set": "runs.edits",
    "status": "runs.status",
    "sweep": "sweeps.sweep",
    "train": "training.trainer",
}

__all__ = [name for name in _HOMES if name != "set"]  # A star must not hide the built-in.


def __getattr__(name: str) -> Any:
    if name == "rllib":
        return importlib.import_module(f"{__name__}.rllib")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*_HOMES, "__version__"]

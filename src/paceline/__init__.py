"""Paceline: reinforcement learning that never hangs and never freezes the simulator.

Names are imported on first use, so that `import paceline` costs a worker nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paceline.agents.agent import Agent as Agent
    from paceline.agents.agent import Cadence as Cadence
    from paceline.agents.agent import Progress as Progress
    from paceline.agents.algorithm import Algorithm as Algorithm
    from paceline.algos.a2c import A2C as A2C
    from paceline.algos.bc import BC as BC
    from paceline.algos.dqn import DQN as DQN
    from paceline.algos.dreamerv3 import DreamerV3 as DreamerV3
    from paceline.algos.impala import IMPALA as IMPALA
    from paceline.algos.poca import POCA as POCA
    from paceline.algos.ppo import PPO as PPO
    from paceline.algos.sac import SAC as SAC
    from paceline.algos.simpleq import SimpleQ as SimpleQ
    from paceline.core.policy import Decision as Decision
    from paceline.core.specs import Spec as Spec
    from paceline.datasets.reading import read_episodes as read_episodes
    from paceline.datasets.writer import EpisodeWriter as EpisodeWriter
    from paceline.envs.interface import Simulator as Simulator
    from paceline.envs.interface import StepStatus as StepStatus
    from paceline.envs.interface import StepWriter as StepWriter
    from paceline.envs.unity.settings import UnityEnv as UnityEnv
    from paceline.errors import InputError as InputError
    from paceline.errors import RunError as RunError
    from paceline.replay.buffer import Buffer as Buffer
    from paceline.runs.edits import set as set
    from paceline.runs.loading import load as load
    from paceline.runs.run_log import RunLog as RunLog
    from paceline.runs.status import status as status
    from paceline.settings.schedule import Live as Live
    from paceline.settings.schedule import Schedule as Schedule
    from paceline.tools.check import check as check
    from paceline.tools.evaluate import evaluate as evaluate
    from paceline.tools.export import export as export
    from paceline.tools.plan import plan as plan
    from paceline.tools.record import record as record
    from paceline.tools.reports.report import report as report
    from paceline.tools.sweeps.sweep import sweep as sweep
    from paceline.tools.vector_env import VectorEnv as VectorEnv
    from paceline.training.trainer import Trainer as Trainer
    from paceline.training.trainer import train as train

__version__ = "0.1.0"

_HOMES = {
    "A2C": "algos.a2c",
    "Agent": "agents.agent",
    "Algorithm": "agents.algorithm",
    "BC": "algos.bc",
    "Buffer": "replay.buffer",
    "Cadence": "agents.agent",
    "DQN": "algos.dqn",
    "Decision": "core.policy",
    "DreamerV3": "algos.dreamerv3",
    "EpisodeWriter": "datasets.writer",
    "IMPALA": "algos.impala",
    "InputError": "errors",
    "Live": "settings.schedule",
    "POCA": "algos.poca",
    "PPO": "algos.ppo",
    "Progress": "agents.agent",
    "RunError": "errors",
    "RunLog": "runs.run_log",
    "SAC": "algos.sac",
    "Schedule": "settings.schedule",
    "SimpleQ": "algos.simpleq",
    "Simulator": "envs.interface",
    "Spec": "core.specs",
    "StepStatus": "envs.interface",
    "StepWriter": "envs.interface",
    "Trainer": "training.trainer",
    "UnityEnv": "envs.unity.settings",
    "VectorEnv": "tools.vector_env",
    "check": "tools.check",
    "evaluate": "tools.evaluate",
    "export": "tools.export",
    "load": "runs.loading",
    "plan": "tools.plan",
    "read_episodes": "datasets.reading",
    "record": "tools.record",
    "report": "tools.reports.report",
    "set": "runs.edits",
    "status": "runs.status",
    "sweep": "tools.sweeps.sweep",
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

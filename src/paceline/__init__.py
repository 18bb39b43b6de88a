"""Paceline: reinforcement learning that never hangs and never freezes the simulator.

Names are imported on first use, so that `import paceline` costs a worker nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paceline.agents.agent import Agent as Agent
    from paceline.agents.agent import Algorithm as Algorithm
    from paceline.agents.agent import Cadence as Cadence
    from paceline.agents.agent import Progress as Progress
    from paceline.algos.a2c import A2C as A2C
    from paceline.algos.bc import BC as BC
    from paceline.algos.dqn import DQN as DQN
    from paceline.algos.dreamerv3 import DreamerV3 as DreamerV3
    from paceline.algos.impala import IMPALA as IMPALA
    from paceline.algos.iql import IQL as IQL
    from paceline.algos.poca import POCA as POCA
    from paceline.algos.ppo import PPO as PPO
    from paceline.algos.sac import SAC as SAC
    from paceline.algos.simpleq import SimpleQ as SimpleQ
    from paceline.algos.td3 import TD3 as TD3
    from paceline.core.policy import Decision as Decision
    from paceline.core.specs import Spec as Spec
    from paceline.datasets.reading import read_episodes as read_episodes
    from paceline.datasets.writer import EpisodeWriter as EpisodeWriter
    from paceline.envs.godot.settings import GodotEnv as GodotEnv
    from paceline.envs.interface import Simulator as Simulator
    from paceline.envs.interface import StepStatus as StepStatus
    from paceline.envs.interface import StepWriter as StepWriter
    from paceline.envs.unity.settings import UnityEnv as UnityEnv
    from paceline.envs.vector.source import Vectorized as Vectorized
    from paceline.errors import InputError as InputError
    from paceline.errors import RunError as RunError
    from paceline.jax_envs.interface import JaxEnv as JaxEnv
    from paceline.replay.buffer import Buffer as Buffer
    from paceline.runs.commands import stop as stop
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

_ALGORITHMS = "A2C BC DQN DreamerV3 IMPALA IQL POCA PPO SAC SimpleQ TD3"
_NAMES = {
    **{f"algos.{name.lower()}": name for name in _ALGORITHMS.split()},
    **{f"tools.{name}": name for name in ("check", "evaluate", "export", "plan", "record")},
    "agents.agent": "Agent Cadence Progress Algorithm",
    "core.policy": "Decision",
    "core.specs": "Spec",
    "datasets.reading": "read_episodes",
    "datasets.writer": "EpisodeWriter",
    "envs.godot.settings": "GodotEnv",
    "envs.interface": "Simulator StepStatus StepWriter",
    "envs.unity.settings": "UnityEnv",
    "envs.vector.source": "Vectorized",
    "errors": "InputError RunError",
    "jax_envs.interface": "JaxEnv",
    "replay.buffer": "Buffer",
    "runs.commands": "stop",
    "runs.edits": "set",
    "runs.loading": "load",
    "runs.run_log": "RunLog",
    "runs.status": "status",
    "settings.schedule": "Live Schedule",
    "tools.reports.report": "report",
    "tools.sweeps.sweep": "sweep",
    "tools.vector_env": "VectorEnv",
    "training.trainer": "Trainer train",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}

__all__ = [name for name in _HOMES if name != "set"]  # A star must not hide the built-in.


def __getattr__(name: str) -> Any:
    if name == "rllib":
        return importlib.import_module(f"{__name__}.rllib")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*_HOMES, "__version__"]

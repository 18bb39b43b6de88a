"""RLlib's names, translated to Paceline's settings. docs/rllib.md says what is covered.

Neither Ray nor RLlib is used. Write `paceline.rllib` wherever a script has `ray.rllib` or `ray`.
"""

import sys
import types
from typing import Any

from paceline.compat.rllib import air, results, tune
from paceline.compat.rllib.algorithm import A2C, A3C, DQN, PPO, SAC, Algorithm, DreamerV3, SimpleQ
from paceline.compat.rllib.config import (
    A2CConfig,
    A3CConfig,
    AlgorithmConfig,
    DQNConfig,
    DreamerV3Config,
    PPOConfig,
    SACConfig,
    SimpleQConfig,
)
from paceline.compat.rllib.results import pretty_print
from paceline.compat.rllib.session import init, is_initialized, register_env, shutdown
from paceline.envs.rllib_creator import EnvContext

__all__ = [
    "A2C",
    "A3C",
    "DQN",
    "PPO",
    "SAC",
    "A2CConfig",
    "A3CConfig",
    "Algorithm",
    "AlgorithmConfig",
    "DQNConfig",
    "DefaultCallbacks",
    "DefaultModelConfig",
    "DreamerV3",
    "DreamerV3Config",
    "EnvContext",
    "PPOConfig",
    "SACConfig",
    "SimpleQ",
    "SimpleQConfig",
    "air",
    "init",
    "is_initialized",
    "pretty_print",
    "register_env",
    "shutdown",
    "train",
    "tune",
]

__path__: list[str] = []  # Makes this module a package, so that it can have submodules.
train = air
sys.modules |= {f"{__name__}.{name}": globals()[name] for name in ("air", "train", "tune")}
DefaultModelConfig = dict


class DefaultCallbacks:
    """Lets a script's import succeed, so that `config.callbacks` can say what to do instead."""


# RLlib's submodules, each with the names that scripts import from it. They are made below.
_ALGORITHMS = {x.lower(): x for x in ("A2C", "A3C", "DQN", "DreamerV3", "PPO", "SAC")}
_MODULES = {
    "algorithms": "Algorithm AlgorithmConfig",
    "algorithms.algorithm": "Algorithm",
    "algorithms.algorithm_config": "AlgorithmConfig",
    "algorithms.callbacks": "DefaultCallbacks",
    "air.config": "CheckpointConfig FailureConfig RunConfig",
    "air.constants": "TRAINING_ITERATION",
    "callbacks": "",
    "callbacks.callbacks": "RLlibCallback",
    "core": "",
    "core.rl_module": "",
    "core.rl_module.default_model_config": "DefaultModelConfig",
    "env": "EnvContext",
    "env.env_context": "EnvContext",
    "tune.logger": "pretty_print",
    "tune.registry": "register_env",
    "tune.result": "TRAINING_ITERATION",
    "tune.tuner": "Tuner",
    "utils": "",
    "utils.metrics": " ".join(results.CONSTANTS),
}
for _module, _name in (_ALGORITHMS | {"simple_q": "SimpleQ"}).items():
    for _path in f"algorithms.{_module}", f"algorithms.{_module}.{_module}":
        _MODULES[_path] = f"{_name} {_name}Config"
_KNOWN = {**vars(tune), **globals(), **results.CONSTANTS}
_KNOWN |= {"RLlibCallback": DefaultCallbacks, "TRAINING_ITERATION": "training_iteration"}


def _add_module(path: str, contents: dict[str, Any]) -> None:
    module = sys.modules[path] = types.ModuleType(path)
    vars(module).update(contents, __path__=[])
    parent, _, name = path.rpartition(".")
    setattr(sys.modules[parent], name, module)


for _path, _names in _MODULES.items():
    _add_module(f"{__name__}.{_path}", {name: _KNOWN[name] for name in _names.split()})

"""RLlib's modules with the names in each, and where Paceline defines those names."""

import functools
import importlib
from typing import Any

from paceline.compat.rllib.names import stand_ins
from paceline.errors import require_extra

_ALGORITHMS = {x.lower(): x for x in ("A2C", "A3C", "DQN", "DreamerV3", "PPO", "SAC")}
_ALGORITHMS["simple_q"] = "SimpleQ"
_CLASSES = " ".join(_ALGORITHMS.values())
_CONFIGS = " ".join(f"{name}Config" for name in _ALGORITHMS.values())
_RUN_CONFIGS = "CheckpointConfig FailureConfig RunConfig TuneConfig"
_SAMPLERS = (
    "choice grid_search lograndint loguniform qlograndint qloguniform qrandint qrandn quniform "
    "randint randn sample_from uniform"
)
_SCHEDULERS = "FIFOScheduler ASHAScheduler PopulationBasedTraining"
_FILE_LOGGERS = "CSVLoggerCallback JsonLoggerCallback TBXLoggerCallback"
_EXAMPLE_RUNNER = (
    "add_rllib_example_script_args run_rllib_example_script_experiment check_learning_achieved"
)
_TYPES = (
    "AgentID AlgorithmConfigDict EnvConfigDict EnvID EnvType EpisodeType LocalOptimizer "
    "ModelConfigDict ModelWeights ModuleID MultiAgentDict MultiEnvDict PolicyID ResultDict "
    "SampleBatchType TensorStructType TensorType"
)

METRICS = {
    "ALL_MODULES": "__all_modules__",
    "ENV_RUNNER_RESULTS": "env_runners",
    "EVALUATION_RESULTS": "evaluation",
    "LEARNER_RESULTS": "learners",
} | {
    key.upper(): key
    for key in (
        *("episode_len_mean", "episode_return_max", "episode_return_mean", "episode_return_min"),
        *("num_env_steps_sampled", "num_env_steps_sampled_lifetime", "num_episodes"),
        *("num_env_steps_trained", "num_env_steps_trained_lifetime", "num_episodes_lifetime"),
        *("num_agent_steps_sampled", "num_agent_steps_sampled_lifetime"),
    )
}
_CONSTANTS = METRICS | {
    "TRAINING_ITERATION": "training_iteration",
    "LEARNER_INFO": "learner",
    "LEARNER_STATS_KEY": "learner_stats",
    "DEFAULT_POLICY_ID": "default_policy",
    "DEFAULT_MODULE_ID": "default_policy",
    "COMPONENT_LEARNER_GROUP": "learner_group",
    "COMPONENT_LEARNER": "learner",
    "COMPONENT_RL_MODULE": "rl_module",
}
_OTHER_NAMES = {
    "DefaultCallbacks": "RLlibCallback",
    "AsyncHyperBandScheduler": "ASHAScheduler",
    "SingleAgentRLModuleSpec": "RLModuleSpec",
    "MultiAgentRLModuleSpec": "MultiRLModuleSpec",
    "RandomPolicy": "RandomRLModule",
    "MultiAgentBatch": "SampleBatch",
    "PublicAPI": "unchanged",
    "DeveloperAPI": "unchanged",
} | dict.fromkeys(_FILE_LOGGERS.split(), "FileLoggerCallback")

# The modules of `paceline.compat.rllib`, and the names that each defines.
_DEFINED_IN = {
    "algorithm": f"Algorithm get_trainable_cls {_CLASSES}",
    "callbacks": "RLlibCallback make_multi_callbacks",
    "checkpoints": "Checkpoint",
    "config": f"AlgorithmConfig {_CONFIGS}",
    "envs.creating": "EnvContext",
    "envs.multi_agent_env": "MultiAgentEnv PettingZooEnv ParallelPettingZooEnv make_multi_agent "
    "MultiAgentCartPole MultiAgentPendulum",
    "inference": "Policy",
    "metrics": "MetricsLogger",
    "models.rl_module": "RLModule RandomRLModule ValueFunctionAPI",
    "models.torch_models": "TorchModelV2 TorchRLModule DQNTorchModel FullyConnectedNetwork SlimFC "
    "normc_initializer",
    "results": "pretty_print",
    "session": "init is_initialized shutdown register_env ModelCatalog",
    "translating.custom_models": "MODEL_DEFAULTS",
    "translating.policies": "PolicySpec RLModuleSpec MultiRLModuleSpec",
    "tuning.air": _RUN_CONFIGS,
    "tuning.analysis": "run ExperimentAnalysis",
    "tuning.example_scripts": _EXAMPLE_RUNNER,
    "tuning.result_grid": "Result ResultGrid",
    "tuning.samplers": _SAMPLERS,
    "tuning.schedulers": _SCHEDULERS,
    "tuning.tuner": "Tuner",
}
_HOMES = {name: module for module, names in _DEFINED_IN.items() for name in names.split()}

# RLlib's modules, and the names that scripts import from each. A name that is not above, and not
# in `stand_ins`, is only for annotations.
_RLLIB = {
    "": f"Algorithm AlgorithmConfig {_CLASSES} {_CONFIGS} DefaultCallbacks DefaultModelConfig "
    "EnvContext init is_initialized pretty_print register_env shutdown BaseEnv MultiAgentEnv "
    "Policy RolloutWorker SampleBatch",
    "air train": f"{_RUN_CONFIGS} Checkpoint Result",
    "air.config": "CheckpointConfig FailureConfig RunConfig",
    "air.constants tune.result": "TRAINING_ITERATION",
    "air.integrations.mlflow": "MLflowLoggerCallback",
    "air.integrations.wandb": "WandbLoggerCallback",
    "algorithms": f"Algorithm AlgorithmConfig {_CLASSES} {_CONFIGS}",
    "algorithms.algorithm": "Algorithm AlgorithmConfig",
    "algorithms.algorithm_config": "AlgorithmConfig NotProvided",
    "algorithms.callbacks": "DefaultCallbacks RLlibCallback make_multi_callbacks",
    "algorithms.dqn.dqn_torch_model": "DQNTorchModel",
    "callbacks.callbacks": "RLlibCallback",
    "connectors.env_to_module connectors.env_to_module.flatten_observations": "FlattenObservations",
    "core": "Columns DEFAULT_MODULE_ID DEFAULT_POLICY_ID COMPONENT_LEARNER COMPONENT_LEARNER_GROUP "
    "COMPONENT_RL_MODULE",
    "core.columns": "Columns",
    "core.rl_module": "RLModule RLModuleSpec MultiRLModule MultiRLModuleSpec",
    "core.rl_module.apis core.rl_module.apis.value_function_api": "ValueFunctionAPI",
    "core.rl_module.default_model_config": "DefaultModelConfig",
    "core.rl_module.marl_module": "MultiAgentRLModuleSpec",
    "core.rl_module.multi_rl_module": "MultiRLModule MultiRLModuleSpec",
    "core.rl_module.rl_module": "RLModule RLModuleSpec SingleAgentRLModuleSpec",
    "core.rl_module.torch core.rl_module.torch.torch_rl_module": "TorchRLModule",
    "env": "BaseEnv EnvContext MultiAgentEnv ParallelPettingZooEnv PettingZooEnv",
    "env.base_env": "BaseEnv",
    "env.env_context": "EnvContext",
    "env.env_runner": "EnvRunner",
    "env.multi_agent_env": "MultiAgentEnv make_multi_agent",
    "env.multi_agent_episode": "MultiAgentEpisode",
    "env.single_agent_episode": "SingleAgentEpisode",
    "env.wrappers.pettingzoo_env": "ParallelPettingZooEnv PettingZooEnv",
    "evaluation": "Episode MultiAgentEpisode RolloutWorker SampleBatch",
    "evaluation.episode": "Episode MultiAgentEpisode",
    "evaluation.episode_v2": "EpisodeV2",
    "evaluation.rollout_worker": "RolloutWorker",
    "examples.env.multi_agent examples.envs.classes.multi_agent": "MultiAgentCartPole "
    "MultiAgentPendulum",
    "examples.policy.random_policy": "RandomPolicy",
    "examples.rl_modules.classes.random_rlm": "RandomRLModule",
    "models models.catalog": "ModelCatalog MODEL_DEFAULTS ModelV2",
    "models.modelv2": "ModelV2",
    "models.torch.fcnet": "FullyConnectedNetwork",
    "models.torch.misc": "SlimFC normc_initializer",
    "models.torch.torch_modelv2": "TorchModelV2",
    "policy policy.policy": "Policy PolicySpec",
    "policy.sample_batch": "DEFAULT_POLICY_ID MultiAgentBatch SampleBatch",
    "tune": f"{_RUN_CONFIGS} {_SAMPLERS} Checkpoint ExperimentAnalysis Result ResultGrid Tuner "
    "register_env run",
    "tune.logger": f"{_FILE_LOGGERS} Logger LoggerCallback UnifiedLogger pretty_print",
    "tune.registry": "get_trainable_cls register_env",
    "tune.result_grid": "ResultGrid",
    "tune.schedulers tune.schedulers.async_hyperband tune.schedulers.pbt": f"{_SCHEDULERS} "
    "AsyncHyperBandScheduler",
    "tune.tuner": "Tuner",
    "utils": "override try_import_tf try_import_torch",
    "utils.annotations": "DeveloperAPI PublicAPI override",
    "utils.framework": "TensorType try_import_tf try_import_torch",
    "utils.from_config": "NotProvided",
    "utils.metrics": " ".join(METRICS),
    "utils.metrics.learner_info": "LEARNER_INFO LEARNER_STATS_KEY",
    "utils.metrics.metrics_logger": "MetricsLogger",
    "utils.numpy": "convert_to_numpy softmax",
    "utils.spaces.space_utils": "unsquash_action",
    "utils.test_utils examples.utils": _EXAMPLE_RUNNER,
    "utils.torch_utils": "FLOAT_MAX FLOAT_MIN",
    "utils.typing": _TYPES,
}
for _module, _name in _ALGORITHMS.items():
    _policies = " ".join(f"{_name}{kind}Policy" for kind in ("Torch", "TF1", "TF2"))
    _RLLIB[f"algorithms.{_module} algorithms.{_module}.{_module}"] = (
        f"{_name} {_name}Config {_policies}"
    )

MODULES = {path: names.split() for paths, names in _RLLIB.items() for path in paths.split(" ")}
"""By path below `ray.rllib` or `ray`: the names in that module."""
for _path in list(MODULES):
    while _path := _path.rpartition(".")[0]:
        MODULES.setdefault(_path, [])

_INSTEAD = {
    "agents": "Ray 2 renamed it, so write paceline.rllib.algorithms",
    "algorithms": f"The algorithms are {', '.join(_ALGORITHMS.values())}, and "
    "paceline.train has IMPALA, TD3, BC and IQL too",
    "connectors": "Change observations and actions in a wrapper of the env",
    "models core": "Write a TorchModelV2 or a TorchRLModule, or give paceline.train an encoder",
    "env": "Write a gymnasium.Env or a MultiAgentEnv",
    "examples": "Copy that class from Ray's examples into your script",
    "offline": "Use offline_data(input_=...), or paceline.read_episodes",
    "tune.schedulers": "Use ASHAScheduler or PopulationBasedTraining",
    "tune.search": "Use grid_search and the samplers",
    "tune.logger": "Every trial already writes result.json and TensorBoard files",
    "air.integrations": "paceline.train logs to MLflow and Weights & Biases, with track",
    "utils.exploration": "Give exploration_config the type's name",
}


@functools.cache
def value_of(name: str) -> Any:
    if name in _OTHER_NAMES:
        return value_of(_OTHER_NAMES[name])
    if _HOMES.get(name) == "models.torch_models":
        require_extra("torch", "torch")
    if name in _HOMES:
        return getattr(importlib.import_module(f"paceline.compat.rllib.{_HOMES[name]}"), name)
    if name in _CONSTANTS or hasattr(stand_ins, name):
        return _CONSTANTS.get(name) or getattr(stand_ins, name)
    module = next(path for path, names in MODULES.items() if name in names)
    attributes = {"__module__": f"paceline.rllib.{module}", "instead": _instead(module)}
    return type(name, (stand_ins.OnlyForAnnotations,), attributes)


def refusal(path: str) -> str:
    """For a module or a name that is not here."""
    name = path.rpartition(".")[2]
    homes = [module for module, names in MODULES.items() if name in names and module]
    advice = f"Import {name} from paceline.rllib.{homes[0]}" if homes else _instead(path)
    return f"paceline.rllib has no {path}. {advice}. docs/rllib.md lists what there is."


def _instead(path: str) -> str:
    by_prefix = {prefix: text for keys, text in _INSTEAD.items() for prefix in keys.split()}
    fitting = (text for prefix, text in by_prefix.items() if f"{path}.".startswith(f"{prefix}."))
    return next(fitting, "Remove its use, or write that part with paceline.train")

"""Translates one behaviour's block of a trainer file to a policy's settings."""

from typing import Any, NamedTuple

from paceline.algos.shared.settings import REWARD_MODELS
from paceline.compat.mlagents import schema
from paceline.compat.mlagents.reader import Reader

_CNNS = {"nature_cnn": "nature", "fully_connected": "none"}
_NO_CLIPPING = 1e9
_LEARNED_SIGNALS: dict[str, type[schema.LearnedSignal]] = {
    "gail": schema.Gail,
    "curiosity": schema.LearnedSignal,
    "rnd": schema.Rnd,
}


class BehaviorConfig(NamedTuple):
    algorithm: dict[str, Any]
    block: schema.Behavior
    self_play: dict[str, Any] | None
    saves_replay: bool
    is_deterministic: bool

    @property
    def checkpoint_every(self) -> int:
        block = self.block
        evenly = max(1, block.max_steps // block.keep_checkpoints)
        return evenly if block.even_checkpoints else block.checkpoint_interval


def translate(reader: Reader, values: Any, path: str) -> BehaviorConfig:
    block = reader.read(schema.Behavior, values, path)
    reader.note_ignored(block, "learning always runs in parallel with the game", "threaded")
    reason = "steps reach the learner one by one, not in trajectories"
    reader.note_ignored(block, reason, "time_horizon")
    reader.note_ignored(block, "results go to results_dir", "output_path")
    reader.note_ignored(block, "Paceline learns with JAX", "framework")
    if block.init_path and block.init_path.endswith(".pt"):
        problem = "init_path is a PyTorch checkpoint. Give the folder of a run that Paceline made."
        raise reader.error_at(f"{path}.init_path", problem)

    rewards = _rewards(reader, block, path)
    has_models = any(name in rewards for name in REWARD_MODELS)
    network = reader.read(schema.Network, block.network_settings, f"{path}.network_settings")
    if network.goal_conditioning_type != "none":
        reason = "goals are read like any other observation"
        reader.note_ignored(network, reason, "goal_conditioning_type")
    subpath = f"{path}.hyperparameters"
    if is_sac := block.trainer_type == "sac":
        off_policy = reader.read(schema.OffPolicy, block.hyperparameters, subpath)
        algorithm = _sac(reader, off_policy, has_models, block.max_steps)
    else:
        on_policy = reader.read(schema.OnPolicy, block.hyperparameters, subpath)
        algorithm = _ppo(reader, on_policy, has_models, block.max_steps)
    if algorithm["batch_size"] > algorithm["replay_size" if is_sac else "rollout_steps"]:
        raise reader.error_at(f"{subpath}.batch_size", "batch_size is over buffer_size. Lower it.")
    algorithm |= rewards | {
        "algo": block.trainer_type,
        "hidden": [network.hidden_units] * max(1, network.num_layers),  # As ML-Agents builds it.
        "activation": "silu",
        "normalize": network.normalize,
        "cnn": _CNNS.get(network.vis_encode_type, network.vis_encode_type),
    }
    if network.memory is not None:
        algorithm |= _memory(reader, network.memory, algorithm["batch_size"], path)
    self_play = _self_play(reader, block.self_play, f"{path}.self_play")
    saves_replay = off_policy.save_replay_buffer if is_sac else True
    return BehaviorConfig(algorithm, block, self_play, saves_replay, network.deterministic)


def _ppo(reader: Reader, given: schema.OnPolicy, has_models: bool, steps: int) -> dict[str, Any]:
    if given.shared_critic:
        reader.note("shared_critic", "the critic shares only the encoder and the recurrent layer")
    decay = given.learning_rate_schedule
    return {
        "batch_size": given.batch_size,
        "rollout_steps": given.buffer_size,
        "epochs": given.num_epoch,
        "gae_lambda": given.lambd,
        "lr": _scheduled(given.learning_rate, 1e-10, decay, steps),
        "entropy_coef": _scheduled(given.beta, 1e-5, given.beta_schedule or decay, steps),
        "clip": _scheduled(given.epsilon, 0.1, given.epsilon_schedule or decay, steps),
        "mean_entropy": True,
        # The file's strengths weight the raw rewards, and normalising each alone would undo that.
        "normalize_rewards": "together" if has_models else True,
        "max_grad_norm": _NO_CLIPPING,
        "initial_std": 1 / 3,  # ML-Agents starts at 1, and gives the game a third of each action.
    }


def _sac(reader: Reader, given: schema.OffPolicy, has_models: bool, steps: int) -> dict[str, Any]:
    if not has_models:
        reader.note_ignored(given, "no reward signal is learned", "reward_signal_steps_per_update")
    model_steps = given.reward_signal_steps_per_update if has_models else None
    return {
        "signal_updates": given.steps_per_update / model_steps if model_steps else 1.0,
        "batch_size": given.batch_size,
        "replay_size": given.buffer_size,
        "warmup_steps": given.buffer_init_steps,
        "updates_per_step": 1 / given.steps_per_update,
        "tau": given.tau,
        "lr": _scheduled(given.learning_rate, 1e-10, given.learning_rate_schedule, steps),
        "initial_temperature": given.init_entcoef,
        "target_entropy_share": 0.2,  # As in ML-Agents.
        "normalize_rewards": False,
    }


def _scheduled(start: float, end: float, decay: str, steps: int) -> Any:
    return {"start": start, "end": end, "steps": steps} if decay == "linear" else start


def _memory(reader: Reader, values: Any, batch_size: int, path: str) -> dict[str, Any]:
    subpath = f"{path}.network_settings.memory"
    memory = reader.read(schema.Memory, values, subpath)
    if (length := memory.sequence_length) > batch_size:
        raise reader.error_at(f"{subpath}.sequence_length", "sequence_length is over batch_size.")
    # ML-Agents' memory_size counts both the hidden and the cell state of its LSTM.
    width = max(1, memory.memory_size // 2)
    return {"memory": width, "sequence_length": length, "batch_size": batch_size // length * length}


def _self_play(reader: Reader, values: Any, path: str) -> dict[str, Any] | None:
    if values is None:
        return None
    settings = dict(reader.read(schema.SelfPlayBlock, values, path))
    settings["latest_share"] = settings.pop("play_against_latest_model_ratio")
    return settings | {"team_change": settings["team_change"] or 5 * settings["save_steps"]}


def _rewards(reader: Reader, block: schema.Behavior, path: str) -> dict[str, Any]:
    """The settings for `reward_signals` and `behavioral_cloning`."""
    subpath = f"{path}.reward_signals"
    signals = reader.read(schema.Signals, block.reward_signals or {"extrinsic": {}}, subpath)
    reward = reader.read(schema.Signal, signals.extrinsic, f"{subpath}.extrinsic")
    if "extrinsic" not in signals.model_fields_set:
        reward = schema.Signal(strength=0)
    if reward.network_settings is not None:
        reader.note("extrinsic's network_settings", "the game's reward needs no network")
    settings: dict[str, Any] = {"gamma": reward.gamma, "extrinsic": reward.strength}
    paths: list[str] = []
    for name in (learned := sorted(signals.model_fields_set & _LEARNED_SIGNALS.keys())):
        signal = reader.read(_LEARNED_SIGNALS[name], getattr(signals, name), f"{subpath}.{name}")
        settings |= _reward_model(reader, name, signal, f"{subpath}.{name}")
        if isinstance(signal, schema.Gail):
            settings |= {"gail_actions": signal.use_actions, "gail_bottleneck": signal.use_vail}
            paths.append(signal.demo_path)
    if block.behavioral_cloning is not None:
        given = reader.read(schema.Cloning, block.behavioral_cloning, f"{path}.behavioral_cloning")
        settings |= _cloning(reader, given)
        paths.append(given.demo_path)
    elif not learned and not reward.strength:
        raise reader.error_at(subpath, "there is nothing to learn from. Give a reward a strength.")
    if len(paths := list(dict.fromkeys(paths))) > 1:
        reader.note("a separate demo_path for gail and cloning", "each learns from both files")
    return settings | {"demos": paths}


def _reward_model(
    reader: Reader, name: str, signal: schema.LearnedSignal, path: str
) -> dict[str, Any]:
    network = reader.read(schema.Network, signal.network_settings, f"{path}.network_settings")
    for key in sorted(network.model_fields_set - {"hidden_units", "num_layers"}):
        reader.note(f"a reward signal's {key}", "it reads observations as its behavior does")
    is_legacy = signal.network_settings is None and signal.encoding_size
    width = signal.encoding_size if is_legacy else network.hidden_units
    hidden = [width] * max(1, network.num_layers)
    own = {"gamma": signal.gamma, "lr": signal.learning_rate, "hidden": hidden}
    return {name: signal.strength} | {f"{name}_{key}": value for key, value in own.items()}


def _cloning(reader: Reader, given: schema.Cloning) -> dict[str, Any]:
    """ML-Agents' epochs of cloning are deliberately not copied: with SAC they are very slow."""
    reader.note(
        "behavioral_cloning's num_epoch or samples_per_update",
        "cloning takes one minibatch in each gradient step. ML-Agents runs all its epochs after "
        "every update, which can slow a run by orders of magnitude. Its batch_size does apply",
    )
    annealed = {"start": given.strength, "end": 0.0, "steps": given.steps}
    strength = annealed if given.steps else given.strength
    return {"cloning": strength, "cloning_batch_size": given.batch_size}

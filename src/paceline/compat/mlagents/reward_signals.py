"""Translates a behaviour's `reward_signals` and `behavioral_cloning` to a policy's settings."""

from typing import Any

from paceline.compat.mlagents import schema
from paceline.compat.mlagents.reader import Reader

_KINDS: dict[str, type[schema.LearnedSignal]] = {
    "gail": schema.Gail,
    "curiosity": schema.LearnedSignal,
    "rnd": schema.Rnd,
}


def translate(reader: Reader, block: schema.Behavior, path: str) -> dict[str, Any]:
    subpath = f"{path}.reward_signals"
    signals = reader.read(schema.Signals, block.reward_signals or {"extrinsic": {}}, subpath)
    reward = reader.read(schema.Signal, signals.extrinsic, f"{subpath}.extrinsic")
    if "extrinsic" not in signals.model_fields_set:
        reward = schema.Signal(strength=0)
    if reward.network_settings is not None:
        reader.note("extrinsic's network_settings", "the game's reward needs no network")
    settings: dict[str, Any] = {"gamma": reward.gamma, "extrinsic": reward.strength}
    paths: list[str] = []
    for name in (learned := sorted(signals.model_fields_set & _KINDS.keys())):
        signal = reader.read(_KINDS[name], getattr(signals, name), f"{subpath}.{name}")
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

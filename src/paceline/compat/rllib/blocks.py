"""The options that are dicts or lists themselves: the model, the replay buffer, and schedules."""

import itertools
from collections.abc import Mapping
from typing import Any

from paceline.compat.rllib import options
from paceline.compat.rllib.session import session
from paceline.errors import InputError
from paceline.settings.base import Settings
from paceline.settings.values import Count

_ACTIVATIONS = {"swish": "silu"}
_MODEL_KEYS = "fcnet_hiddens", "fcnet_activation", "post_fcnet_hiddens", "head_fcnet_hiddens"
_MEMORY_KEYS = "use_lstm", "lstm_cell_size", "max_seq_len"

Options = Mapping[str, Any]


class Lengths(Settings):
    """Numbers from inside the dicts, so that a mistake is named as the user wrote it."""

    max_seq_len: Count = 1
    horizon: Count | None = None


def largest_divisor(number: int, limit: int) -> int:
    return max(n for n in range(1, min(limit, number) + 1) if not number % n)


def only(given: Any, owner: str, *keys: str, idle: tuple[str, ...] = ()) -> None:
    """Any other key is refused, unless it asks for what is done anyway."""
    if not isinstance(given, Mapping):
        raise InputError(f"{owner} should be a dict, not {given!r}.")
    for key in given.keys() - {*keys}:
        if key in idle:
            session.idle(f"{owner}[{key!r}]", "Paceline's own design for that part applies")
        elif given[key] not in options.FIXED.get(key, ()):
            raise options.refusal(owner, key, given[key], dict.fromkeys(keys))


def buffer(c: Options, may_prioritize: bool) -> dict[str, Any]:
    given = {k.removeprefix("prioritized_replay_"): x for k, x in c["replay_buffer_config"].items()}
    idle = "eps", "_enable_replay_buffer_api", "worker_side_prioritization"
    keys = "type", "capacity", "alpha", "beta", "prioritized_replay"
    only(given, "replay_buffer_config", *keys, idle=(*idle, "replay_sequence_length"))
    if "ReplayBuffer" not in (kind := str(given.get("type", "ReplayBuffer"))):
        raise InputError(f"replay_buffer_config's type {kind!r} is not supported. Leave it out.")
    usual = "Prioritized" in kind if "type" in given else may_prioritize
    wants, settings = given.get("prioritized_replay", usual), {"replay_size": given["capacity"]}
    if wants and may_prioritize:
        own = {"priority_alpha": given.get("alpha", 0.6), "priority_beta": given.get("beta", 0.4)}
        return settings | own | {"prioritized": True}
    if wants or given.keys() & {"alpha", "beta"}:
        session.idle("prioritised replay", "this replay is uniform")
    return settings


def network(c: Options, model: Options) -> dict[str, Any]:
    idle = "vf_share_layers", "free_log_std", "post_fcnet_activation", "head_fcnet_activation"
    only(
        model, "model", *_MODEL_KEYS, *_MEMORY_KEYS, idle=(*idle, "conv_filters", "conv_activation")
    )
    if c["observation_filter"] not in ("NoFilter", "MeanStdFilter", "ConcurrentMeanStdFilter"):
        raise InputError("observation_filter should be 'NoFilter' or 'MeanStdFilter'.")
    after = model.get("post_fcnet_hiddens") or model.get("head_fcnet_hiddens") or ()
    if not all(isinstance(x, list | tuple) for x in (model["fcnet_hiddens"], after)):
        raise InputError("fcnet_hiddens should be a list of widths, such as [64, 64].")
    activation = model["fcnet_activation"] or "linear"
    settings = {
        "hidden": [*model["fcnet_hiddens"], *after],
        "activation": _ACTIVATIONS.get(activation, activation),
        "normalize": c["observation_filter"] != "NoFilter",
    }
    if model.get("use_lstm"):
        session.note("use_lstm gives a GRU of lstm_cell_size, whose sequences divide the batch.")
        settings["memory"] = model.get("lstm_cell_size", 256)
        longest = Lengths(max_seq_len=model.get("max_seq_len", 20)).max_seq_len
        rows = c.get("sgd_minibatch_size") or c.get("train_batch_size")
        rows = rows or (c["rollout_fragment_length"] or 10) * c["num_envs_per_worker"]
        settings["sequence_length"] = largest_divisor(rows, longest)
    return settings


def scheduled(key: str, value: Any, offset: int) -> Any:
    """RLlib's schedules are lists of [step, value]. One straight stretch is supported."""
    if not isinstance(value, list | tuple):
        return value
    try:
        points = [(int(step), float(x)) for step, x in value]
        pairs = [(a, b) for a, b in itertools.pairwise(points) if a[1] != b[1]]
        if not pairs:
            return points[0][1]
        (((first, start), (last, end)),) = pairs
    except (TypeError, ValueError, IndexError):
        raise InputError(f"{key} should be a number, or [[step, value], [step, value]].") from None
    if offset >= last:
        return end
    start += (end - start) * max(0, offset - first) / max(1, last - first)
    return {
        "start": start,
        "end": end,
        "steps": max(1, last - max(first, offset)),
        "after": max(0, first - offset),
    }

"""Translates RLlib's nested options: `model`, `replay_buffer_config`, and schedules."""

import itertools
from collections.abc import Mapping
from typing import Any

from paceline.compat.rllib import options
from paceline.compat.rllib.options import Options, note, note_no_effect
from paceline.errors import InputError
from paceline.settings.base import Settings
from paceline.settings.values import Count

_ACTIVATIONS = {"swish": "silu"}
_MODEL_KEYS = "fcnet_hiddens", "fcnet_activation", "post_fcnet_hiddens", "head_fcnet_hiddens"
_RECURRENT_KEYS = "use_lstm", "lstm_cell_size", "max_seq_len"


class NestedNumbers(Settings):
    """Validates numbers inside nested dicts, so that an error names the key that the user wrote."""

    max_seq_len: Count = 1
    horizon: Count | None = None


def largest_divisor(number: int, limit: int) -> int:
    return max(n for n in range(1, min(limit, number) + 1) if not number % n)


def check_keys(given: Any, owner: str, *keys: str, ignored: tuple[str, ...] = ()) -> None:
    """Refuse any key of `given` but `keys`, unless its value is what Paceline does anyway."""
    if not isinstance(given, Mapping):
        raise InputError(f"{owner} should be a dict, not {given!r}.")
    for key in given.keys() - {*keys}:
        if key in ignored:
            note_no_effect(f"{owner}[{key!r}]", "Paceline's own design for that part applies")
        elif given[key] not in options.FIXED_VALUES.get(key, ()):
            raise options.unsupported(owner, key, given[key], dict.fromkeys(keys))


def replay_buffer(opts: Options, may_prioritize: bool) -> dict[str, Any]:
    config = opts["replay_buffer_config"]
    given = {key.removeprefix("prioritized_replay_"): x for key, x in config.items()}
    ignored = "eps", "_enable_replay_buffer_api", "worker_side_prioritization"
    sizes = "replay_sequence_length", "replay_batch_size"
    keys = "type", "capacity", "alpha", "beta", "prioritized_replay"
    check_keys(given, "replay_buffer_config", *keys, ignored=ignored + sizes)
    if "ReplayBuffer" not in (kind := str(given.get("type", "ReplayBuffer"))):
        raise InputError(f"replay_buffer_config's type {kind!r} is not supported. Leave it out.")
    by_default = "Prioritized" in kind if "type" in given else may_prioritize
    wants_priorities = given.get("prioritized_replay", by_default)
    settings = {"replay_size": given["capacity"]}
    if wants_priorities and may_prioritize:
        alpha, beta = given.get("alpha", 0.6), given.get("beta", 0.4)
        return settings | {"prioritized": True, "priority_alpha": alpha, "priority_beta": beta}
    if wants_priorities or given.keys() & {"alpha", "beta"}:
        note_no_effect("prioritised replay", "this replay is uniform")
    return settings


def network(opts: Options, model: Options) -> dict[str, Any]:
    ignored = "vf_share_layers", "free_log_std", "conv_filters", "conv_activation"
    activations = "post_fcnet_activation", "head_fcnet_activation"
    check_keys(model, "model", *_MODEL_KEYS, *_RECURRENT_KEYS, ignored=ignored + activations)
    if opts["observation_filter"] not in ("NoFilter", "MeanStdFilter", "ConcurrentMeanStdFilter"):
        raise InputError("observation_filter should be 'NoFilter' or 'MeanStdFilter'.")
    after = model.get("post_fcnet_hiddens") or model.get("head_fcnet_hiddens") or ()
    if not all(isinstance(x, list | tuple) for x in (model["fcnet_hiddens"], after)):
        raise InputError("fcnet_hiddens should be a list of widths, such as [64, 64].")
    activation = model["fcnet_activation"] or "linear"
    settings = {
        "hidden": [*model["fcnet_hiddens"], *after],
        "activation": _ACTIVATIONS.get(activation, activation),
        "normalize": opts["observation_filter"] != "NoFilter",
        "clip_rewards": opts["clip_rewards"] or False,
    }
    if opts["clip_rewards"] is True:
        note("clip_rewards=True clips rewards at -1 and 1 here, and does not take their sign.")
    if model.get("use_lstm"):
        note("use_lstm gives a GRU of lstm_cell_size, whose sequence length divides the batch.")
        settings["memory"] = model.get("lstm_cell_size", 256)
        longest = NestedNumbers(max_seq_len=model.get("max_seq_len", 20)).max_seq_len
        rows = opts.get("sgd_minibatch_size") or opts.get("train_batch_size")
        rows = rows or (opts["rollout_fragment_length"] or 10) * opts["num_envs_per_worker"]
        settings["sequence_length"] = largest_divisor(rows, longest)
    return settings


def scheduled(key: str, value: Any, offset: int) -> Any:
    """From RLlib's list of [step, value], as seen from step `offset`. It may have only one ramp."""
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
    steps, delay = max(1, last - max(first, offset)), max(0, first - offset)
    return {"start": start, "end": end, "steps": steps, "after": delay}

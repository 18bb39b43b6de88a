"""The settings that run a custom model as the encoder."""

import functools
from typing import Any
from unittest import mock

from paceline.compat.rllib import session
from paceline.compat.rllib.names.stand_ins import FlattenObservations
from paceline.compat.rllib.options import Options, note_no_effect
from paceline.compat.rllib.spaces import distribution_columns
from paceline.compat.rllib.translating.policies import RLModuleSpec
from paceline.core.specs import Spec
from paceline.errors import InputError, require_extra
from paceline.settings.names import can_call

MODEL_DEFAULTS: dict[str, Any] = {
    "fcnet_hiddens": [256, 256],
    "fcnet_activation": "tanh",
    "post_fcnet_hiddens": [],
    "post_fcnet_activation": "relu",
    "conv_filters": None,
    "conv_activation": "relu",
    "free_log_std": False,
    "no_final_linear": False,
    "vf_share_layers": False,
    "use_lstm": False,
    "max_seq_len": 20,
    "lstm_cell_size": 256,
    "custom_model": None,
    "custom_model_config": {},
}
_ON_POLICY = "PPO", "A2C", "A3C"


def is_custom(opts: Options, module: RLModuleSpec) -> bool:
    return bool(opts["model"].get("custom_model") or module.module_class)


def settings(name: str, opts: Options, module: RLModuleSpec, spec: Spec | None) -> dict[str, Any]:
    """Without a `spec`, the model is only checked."""
    model = MODEL_DEFAULTS | opts["model"]
    supported = _ON_POLICY if module.module_class else (*_ON_POLICY, "DQN", "SimpleQ")
    if name not in supported:
        raise InputError(
            f"This custom model is supported only for {', '.join(supported)}. paceline.train takes "
            "a PyTorch module as the encoder of any algorithm but DreamerV3."
        )
    if model["use_lstm"] and not module.module_class:
        raise InputError("use_lstm cannot wrap a custom_model here. Leave out one of them.")
    kind = module.module_class or session.registered_model(model["custom_model"])
    if spec is None:
        return {}
    require_extra("torch", "torch")
    from paceline.compat.rllib.translating import torch_encoders

    outputs, layers = len(distribution_columns(spec.actions)), _layers(opts)
    if module.module_class:
        own: dict[str, Any] = {"make": module.factory(opts["model"]), "flattens": flattens(opts)}
    else:
        if opts.get("hiddens"):  # The model then gives features, for DQN's own layers.
            outputs = [256, *model["fcnet_hiddens"]][-1]
        own = {"kind": kind, "model_config": model, "outputs": outputs}
        own["has_value"] = name in _ON_POLICY
    adapter = torch_encoders.RLModuleEncoder if module.module_class else torch_encoders.ModelEncoder
    is_normalized = opts["observation_filter"] != "NoFilter"
    encoder = functools.partial(adapter, **own, spec=spec, is_normalized=is_normalized)
    return layers | {"encoder": functools.update_wrapper(encoder, kind, ["__qualname__"], [])}


def flattens(opts: Options) -> bool:
    """Whether `env_to_module_connector` is `FlattenObservations`. Any other is refused."""
    if (make := opts["env_to_module_connector"]) is None:
        return False
    env = mock.Mock()  # The function may read the env's spaces, for connectors that ignore them.
    made = make(env, None, None) if can_call(make, env, None, None) else make(env)
    connectors = made if isinstance(made, list | tuple) else [made]
    for other in (x for x in connectors if not isinstance(x, FlattenObservations)):
        raise InputError(
            f"The connector {type(other).__name__} is not supported, only FlattenObservations. "
            "Change the observations in a wrapper of the env."
        )
    if any(x.agent_ids is not None for x in connectors):
        note_no_effect("agent_ids", "the observations of every module with weights are flat")
    return bool(connectors)


def _layers(opts: Options) -> dict[str, Any]:
    hidden = list(opts.get("hiddens") or ())
    has_layers = bool(hidden or opts.get("dueling") or opts.get("num_atoms", 1) > 1)
    return {"hidden": hidden, "output_layer": has_layers}

"""Refuses a module whose output depends on more than its weights and one observation.

An action must not depend on the other rows of its batch, or on a generator that threads share.
"""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd

from paceline.core.rows import Array
from paceline.core.spaces import Space
from paceline.errors import InputError
from paceline.nets.encoders.custom.pytorch.runner import call

_ROWS = 3


def require_row_by_row(
    module: torch.nn.Module, observations: Space, batch: Sequence[Array]
) -> None:
    """`batch` is from `random_batch`. This also gives any lazy layer its weights."""
    for name, layer in module.named_modules():
        if layer.training and (problem := _training_behaviour(layer)):
            raise InputError(f"Its layer {name!r} ({type(layer).__name__}) {problem}")
    others = [np.concatenate([x[:1], 1 - x[1:]]) for x in batch]
    with torch.no_grad():
        first, second = (call(module, observations, x)[0].clone() for x in (batch, others))
    if not torch.allclose(first, second, rtol=1e-4, atol=1e-6, equal_nan=True):
        raise InputError(
            "Its output for one observation changes from call to call. Remove any dropout, noise, "
            "state or batch statistics, and give attention and recurrent layers batch_first=True."
        )
    _require_copyable(module, observations, batch)


def random_batch(one: Sequence[Array]) -> list[Array]:
    """A few rows with the shapes of `one`, which is a batch of one."""
    rng = np.random.default_rng(0)
    return [rng.random((_ROWS, *x.shape[1:]), np.float32) for x in one]


def _require_copyable(module: torch.nn.Module, observations: Space, batch: Sequence[Array]) -> None:
    """Each call runs on a deep copy, whose lambdas and hooks would still reach the original."""
    replica = copy.deepcopy(module)
    with torch.enable_grad():
        outputs = call(replica, observations, batch)
    with torch.no_grad():
        wanted = call(module, observations, batch)
    is_same = outputs.shape == wanted.shape and torch.allclose(outputs, wanted, 1e-3, 1e-4, True)
    if not (is_same and _leaves(outputs) <= {id(x) for x in replica.parameters()}):
        raise InputError(
            "A copy of it would not use or train all of its own layers. Keep layers as attributes "
            "or in an nn.ModuleList, and use methods in place of lambdas, also as hooks."
        )


def _leaves(outputs: torch.Tensor) -> set[int]:
    """The ids of the tensors that would get a gradient."""
    seen, waiting = set(), [outputs.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def _training_behaviour(layer: torch.nn.Module) -> str | None:
    """What the layer does only in training mode, and the fix."""
    if isinstance(layer, _NormBase) and layer.track_running_stats:
        return (
            "updates batch norm statistics, which is not supported. Call .eval() on it to keep "
            "its statistics fixed, or use GroupNorm or LayerNorm."
        )
    rate = layer.p if isinstance(layer, _DropoutNd) else getattr(layer, "dropout", 0)
    if isinstance(rate, int | float) and rate > 0:
        return (
            f"has a dropout of {rate}, which is not supported. Set it to 0, or call .eval() on "
            "the module to turn it off."
        )
    return None

"""Chooses how a module's convolution weights are laid out in memory."""

import copy
from collections.abc import Sequence

import torch

from paceline.core.rows import Array
from paceline.core.spaces import Space
from paceline.nets.encoders.custom.pytorch.runner import call


def channels_last_if_possible(
    module: torch.nn.Module, observations: Space, batch: Sequence[Array]
) -> torch.nn.Module:
    """On a CPU, a CNN's backward pass is about a third faster with its channels last.

    Shapes stay as they are, but some code needs the usual layout: `x.view(len(x), -1)` raises. So a
    copy is tried on `batch`, and is taken only if it gives the same outputs.
    """
    kernels = [x for x in module.parameters() if x.ndim == 4]
    if not kernels or not all(x.is_cpu and x.requires_grad for x in kernels):
        return module
    # In PyTorch 2.13, GroupNorm's backward pass can crash the process in that layout.
    if any(isinstance(layer, torch.nn.GroupNorm) for layer in module.modules()):
        return module
    try:
        converted = copy.deepcopy(module).to(memory_format=torch.channels_last)
        trial = copy.deepcopy(converted)  # A module that has kept a graph cannot be copied.
        with torch.enable_grad():
            outputs = call(trial, observations, batch)
        if outputs.requires_grad:
            outputs.sum().backward()
    except RuntimeError:
        return module
    with torch.no_grad():
        is_same = torch.allclose(outputs, call(module, observations, batch), 1e-3, 1e-4)
    return converted if is_same else module

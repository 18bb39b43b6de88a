"""Adds a PyTorch encoder to an ONNX graph, through PyTorch's own exporter."""

import io
import warnings
from typing import Any

import numpy as np
import onnx
import torch

from paceline.core.spaces import Space
from paceline.errors import InputError
from paceline.nets.encoders.custom.pytorch.runner import Runner
from paceline.tools.export import runtime
from paceline.tools.export.graph import OPSET, Graph

_TRACED_ROWS = 3


class _WithFlatInputs(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, module: torch.nn.Module, observations: Space) -> None:
        super().__init__()
        self.module, self.observations = module, observations

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        # Copies, since the exporter cannot write a change to an input.
        outputs: torch.Tensor = self.module(self.observations.assemble(x.clone() for x in inputs))
        return outputs.reshape(outputs.shape[0], -1)


def add_module(
    graph: Graph, *arrays: Any, runner: Runner, names: tuple[str, ...], **others: Any
) -> str:
    """`arrays` are the weights called `names`, and then the inputs. Returns the output's name."""
    weights, inputs = dict(zip(names, arrays, strict=False)), arrays[len(names) :]
    module = _WithFlatInputs(runner.module(weights), runner.observations).cpu().float()
    for parameter in module.parameters():  # Frozen attention runs as one op, which ONNX lacks.
        parameter.requires_grad_(parameter.is_floating_point())
    named = {f"input_{number}": x for number, x in enumerate(inputs)}
    examples = tuple(torch.zeros(_TRACED_ROWS, *x.shape[1:]) for x in inputs)
    file = io.BytesIO()
    try:
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            # Not the newer exporter: it cannot write attention or GroupNorm below opset 18, and
            # Unity reads 15.
            torch.onnx.export(
                module,
                examples,
                file,
                dynamo=False,
                opset_version=OPSET,
                input_names=list(named),
                dynamic_axes={name: {0: "batch"} for name in named},
            )
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"PyTorch cannot export the encoder. Change it: {cause}") from error
    if not _takes_another_batch_size(file.getvalue(), named):
        raise InputError(
            "The exported encoder would take only one batch size, since PyTorch's exporter makes a "
            "constant of len(x) and of int(x.shape[0]). Write x.shape[0] or x.flatten(1)."
        )
    return graph.inline(onnx.load_from_string(file.getvalue()), named)


def _takes_another_batch_size(model: bytes, inputs: dict[str, Any]) -> bool:
    rows = _TRACED_ROWS + 1
    used = {x.name for x in onnx.load_from_string(model).graph.input}
    zeros = {name: np.zeros((rows, *inputs[name].shape[1:]), np.float32) for name in used}
    try:
        (outputs,) = runtime.run(model, zeros).values()
    except runtime.ERRORS:
        return False
    return len(outputs) == rows

"""Calls a PyTorch module, and its backward pass, with weights that JAX holds."""

import contextlib
import copy
import itertools
import threading
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from paceline.core import archive
from paceline.core.rows import Array
from paceline.core.spaces import Space
from paceline.nets import runtime
from paceline.nets.named_arrays import Constants

Weights = Mapping[str, Any]
"""The parameters that require a gradient, by PyTorch's names."""


class _Graph(NamedTuple):
    """A forward pass that waits for its backward pass."""

    runner: "Runner"
    replica: torch.nn.Module
    outputs: torch.Tensor


class _PendingGraphs:
    """Saves a backward pass from repeating its forward pass.

    JAX may drop a backward pass whose gradient is unused, so only the latest few graphs are kept.
    """

    _LIMIT = 4

    def __init__(self) -> None:
        self._graphs: dict[int, _Graph] = {}
        self._numbers, self._lock = itertools.count(), threading.Lock()

    def add(self, graph: _Graph) -> int:
        with self._lock:
            if len(self._graphs) == self._LIMIT:
                oldest = self._graphs.pop(next(iter(self._graphs)))
                oldest.runner.release(oldest.replica)
            self._graphs[number := next(self._numbers) % 2**31] = graph
        return number

    def take(self, number: int) -> _Graph | None:
        with self._lock:
            return self._graphs.pop(number, None)


_pending = _PendingGraphs()


def use_fixed_threads() -> None:
    """PyTorch splits its sums by its number of threads, which by default follows the cores."""
    if torch.get_num_threads() != runtime.threads():
        torch.set_num_threads(runtime.threads())


@jax.tree_util.register_static
class Runner(Constants):
    """Its constants are the module's frozen parameters and its buffers, which stay on its device.

    Acting, learning and evaluating run at once with different weights, so each call takes a
    replica of the module for itself. Replicas share the constants.
    """

    def __init__(self, module: torch.nn.Module, observations: Space, origin: str = "") -> None:
        self._module, self.observations = module, observations
        self._idle: list[torch.nn.Module] = []
        # Equal runners share compiled code. A copy on another node is equal to its original.
        self._origin = origin or uuid.uuid4().hex
        self._arrays = {name: _to_numpy(x) for name, x in _constants(module).items()}
        self._digest = archive.digest(self._arrays, self._origin)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Runner) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self._module, self.observations, self._origin)

    def arrays(self) -> dict[str, Array]:
        return self._arrays

    def with_arrays(self, arrays: Mapping[str, Array]) -> Self:
        if archive.digest(arrays, self._origin) == self._digest:
            return self
        module = copy.deepcopy(self._module)
        for name, constant in _constants(module).items():
            constant.copy_(torch.tensor(arrays[name]))
        return type(self)(module, self.observations, self._origin)

    def initial_weights(self) -> dict[str, Array]:
        return {k: _to_numpy(x).astype(np.float32) for k, x in _trainable(self._module).items()}

    def module(self, weights: Mapping[str, Any]) -> torch.nn.Module:
        """A copy that shares nothing, with these weights, in PyTorch's usual memory format."""
        module = copy.deepcopy(self._module).to(memory_format=torch.contiguous_format)
        for name, parameter in _trainable(module).items():
            parameter.detach().copy_(torch.tensor(np.asarray(weights[name])))
        return module

    def tensors(self, inputs: Sequence[Any]) -> Any:
        return _to_tensors(self._module, self.observations, inputs)

    def flops(self, inputs: Sequence[Array]) -> float:
        use_fixed_threads()
        # With gradients off, attention layers take a fused path that the counter does not see.
        with FlopCounterMode(display=False) as counter, torch.enable_grad():
            call(self._new_replica(), self.observations, inputs)
        return float(counter.get_total_flops())

    # The next three get views of XLA's buffers, which last only as long as the call.

    def forward(self, weights: Weights, *inputs: Array) -> tuple[Array]:
        """[N, width]"""
        graph = self._run(weights, inputs, needs_gradient=False)
        outputs = _to_numpy(graph.outputs).copy()  # It could be a view of the replica's own tensor.
        self.release(graph.replica)
        return (outputs,)

    def begin(self, weights: Weights, *inputs: Array) -> tuple[Array, Array]:
        """`forward`, and the number of its graph, for `backward`."""
        graph = self._run(weights, inputs, needs_gradient=True)
        return _to_numpy(graph.outputs).copy(), np.array(_pending.add(graph), np.int32)

    def backward(
        self, weights: Weights, number: Array, cotangent: Array, *inputs: Array
    ) -> tuple[Array, ...]:
        """The gradient of each of `weights`, given that of the outputs."""
        use_fixed_threads()
        graph = _pending.take(int(number)) or self._run(weights, inputs, needs_gradient=True)
        outputs, trainable = graph.outputs, _trainable(graph.replica)
        parameters = [trainable[name] for name in weights]
        if outputs.requires_grad:
            given = torch.tensor(cotangent).to(outputs)
            found = torch.autograd.grad(outputs, parameters, given, materialize_grads=True)
        else:  # The module freezes its layers with `torch.no_grad()`.
            found = map(torch.zeros_like, parameters)
        gradients = tuple(_to_numpy(x.float()) for x in found)
        self.release(graph.replica)
        return gradients

    def release(self, replica: torch.nn.Module) -> None:
        self._idle.append(replica)

    def _run(self, weights: Weights, inputs: Sequence[Array], needs_gradient: bool) -> _Graph:
        use_fixed_threads()
        replica = self._take_replica()
        for name, parameter in _trainable(replica).items():
            parameter.detach().copy_(torch.from_dlpack(weights[name]))
        with torch.set_grad_enabled(needs_gradient):
            return _Graph(self, replica, call(replica, self.observations, inputs))

    def _take_replica(self) -> torch.nn.Module:
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        return self._new_replica()

    def _new_replica(self) -> torch.nn.Module:
        shared = {id(x): x for x in _constants(self._module).values()}
        return copy.deepcopy(self._module, shared)


def call(module: torch.nn.Module, observations: Space, inputs: Sequence[Any]) -> torch.Tensor:
    """The module's output, [N, width], for a batch of each of the arrays in `observations`."""
    outputs = module(_to_tensors(module, observations, inputs))
    if not isinstance(outputs, torch.Tensor):
        raise TypeError(f"it returned a {type(outputs).__name__}, not one tensor")
    if outputs.shape[:1] != (count := len(inputs[0]),):
        raise TypeError(f"for a batch of {count} it returned the shape {tuple(outputs.shape)}")
    return outputs.reshape(count, -1).float()


def _to_tensors(module: torch.nn.Module, observations: Space, inputs: Sequence[Any]) -> Any:
    """In the module's dtype, on its device. They are copies, since a graph outlives the call."""
    tensors = itertools.chain(module.parameters(), module.buffers())
    like = next((x for x in tensors if x.is_floating_point()), torch.empty(0))
    return observations.assemble(torch.tensor(np.asarray(x)).to(like) for x in inputs)


def _trainable(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: x for name, x in module.named_parameters() if x.requires_grad}


def _constants(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    frozen = {name: x for name, x in module.named_parameters() if not x.requires_grad}
    return {**frozen, **dict(module.named_buffers())}


def _to_numpy(tensor: torch.Tensor) -> Array:
    tensor = tensor.float() if tensor.dtype == torch.bfloat16 else tensor  # NumPy has no such type.
    return np.asarray(tensor.contiguous().numpy(force=True))

"""A PyTorch module inside a compiled JAX function: both of its passes are calls back to Python.

JAX holds and optimises the weights, so every algorithm treats them as it does its own.
"""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import torch
from gymnasium import spaces
from jax.extend.core import Primitive
from jax.interpreters import mlir

from paceline.core.spaces import Space, image_axes
from paceline.core.specs import Spec
from paceline.nets.encoders.custom.interface import CustomEncoder, feature_box, gymnasium_space
from paceline.nets.encoders.custom.pytorch.checks import random_batch, require_row_by_row
from paceline.nets.encoders.custom.pytorch.memory_format import channels_last_if_possible
from paceline.nets.encoders.custom.pytorch.runner import Runner, Weights, call, use_fixed_threads
from paceline.nets.encoders.observations import Inputs, example_inputs


class TorchEncoder(CustomEncoder):
    """A PyTorch module that maps a batch of observations, in the env's structure, to a tensor."""

    weights: dict[str, Any]
    constants: Runner
    spec: Spec = eqx.field(static=True)
    is_extractor: bool = eqx.field(static=True)
    """Whether it is a Stable-Baselines3 features extractor, and gets that library's inputs."""
    width: int = eqx.field(static=True)

    def __init__(self, given: Any, spec: Spec, seed: int) -> None:
        self.spec = spec
        self.is_extractor = hasattr(getattr(given, "func", given), "features_dim")
        space = gymnasium_space(spec.observations, _sb3_space if self.is_extractor else feature_box)
        one = self._arrays(example_inputs(spec.inputs))
        batch = random_batch(one)
        use_fixed_threads()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            module = copy.deepcopy(given) if isinstance(given, torch.nn.Module) else given(space)
            if not isinstance(module, torch.nn.Module):
                raise TypeError(f"it gave a {type(module).__name__}, not a torch.nn.Module")
            require_row_by_row(module, spec.observations, batch)
        module = channels_last_if_possible(module, spec.observations, batch)
        with torch.no_grad():
            self.width = call(module, spec.observations, one).shape[1]
        self.constants = Runner(module, spec.observations)
        self.weights = self.constants.initial_weights()

    def __call__(self, inputs: Inputs) -> jax.Array:
        return _encode(self.constants, self.width, self.weights, self._arrays(inputs))

    def flops(self) -> float:
        return self.constants.flops(self._arrays(example_inputs(self.spec.inputs)))

    def module(self) -> torch.nn.Module:
        return self.constants.module(self.weights)

    def argument(self, inputs: Inputs) -> Any:
        return self.constants.tensors(self._arrays(inputs))

    def _arrays(self, inputs: Inputs) -> list[Any]:
        leaves = self.spec.inputs.items()
        if self.is_extractor:
            return [_channels_first(inputs[name], leaf) for name, leaf in leaves]
        return [inputs[name] for name, _ in leaves]


# Stable-Baselines3's inputs


def _channels_first(x: Any, leaf: Space) -> Any:
    """[N, ...] -> [N, channels, height, width] for an image of bytes. Frames count as channels."""
    if leaf.dtype != "uint8" or len(leaf.shape) < 3 or not (axes := image_axes(leaf)):
        return x
    others = (axis for axis in range(len(leaf.shape)) if axis not in axes)
    x = x.transpose(0, *(axis + 1 for axis in (*others, *axes)))
    return x.reshape(len(x), -1, *x.shape[-2:])


def _sb3_space(leaf: Space) -> Any:
    """The env's own space, though the extractor is called with floats and one-hot vectors."""
    if leaf.kind == "Discrete":
        return spaces.Discrete(leaf.choices[0])
    if leaf.kind == "MultiDiscrete":
        return spaces.MultiDiscrete(list(leaf.choices))
    if leaf.dtype == "uint8":
        shape = _channels_first(np.empty((1, *leaf.shape), np.uint8), leaf).shape[1:]
        return spaces.Box(0, 255, shape, np.uint8)
    return feature_box(leaf)


# The two passes

# An operation of its own, so that the export can find the module in a trace. Not `pure_callback`,
# which copies its arguments on XLA's thread pool, and so can wait for ever for its own thread.
_torch_module: Any = Primitive("torch_module")
_torch_module.multiple_results = True
_torch_module.def_abstract_eval(lambda *arrays, results, **_: results)


def _call(runner: Runner, method: str, results: Any, weights: Weights, *others: Any) -> list[Any]:
    """`method` of `runner`, as an operation. `results` has the shape and type of each."""
    kinds = tuple(jax.core.ShapedArray(shape, dtype) for shape, dtype in results)
    given = {"runner": runner, "method": method, "names": tuple(weights), "results": kinds}
    return list(_torch_module.bind(*weights.values(), *others, **given))


def _run(*arrays: Any, runner: Runner, method: str, names: Sequence[str], results: Any) -> Any:
    given = list(map(np.asarray, arrays))
    return getattr(runner, method)(dict(zip(names, given, strict=False)), *given[len(names) :])


def _lower(context: Any, *arrays: Any, **parameters: Any) -> Any:
    callback, kinds = functools.partial(_run, **parameters), (context.avals_in, context.avals_out)
    options: dict[str, Any] = {"has_side_effect": False, "returns_token": False}
    return mlir.emit_python_callback(context, callback, None, arrays, *kinds, **options)[0]


_torch_module.def_impl(_run)
mlir.register_lowering(_torch_module, _lower)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _encode(runner: Runner, width: int, weights: Weights, inputs: list[Any]) -> jax.Array:
    results = [((len(inputs[0]), width), np.float32)]
    return jnp.asarray(_call(runner, "forward", results, weights, *inputs)[0])


def _begin(runner: Runner, width: int, weights: Weights, inputs: list[Any]) -> tuple[Any, Any]:
    results = ((len(inputs[0]), width), np.float32), ((), np.int32)
    outputs, number = _call(runner, "begin", results, weights, *inputs)
    return outputs, (weights, inputs, number)


def _backward(runner: Runner, width: int, saved: Any, cotangent: jax.Array) -> tuple[Any, None]:
    weights, inputs, number = saved
    results = [(x.shape, np.float32) for x in weights.values()]
    gradients = _call(runner, "backward", results, weights, number, cotangent, *inputs)
    return dict(zip(weights, gradients, strict=True)), None


_encode.defvjp(_begin, _backward)

"""Converts a JAX function to an ONNX graph, one operation of its trace at a time.

The function is traced with a batch size of `BATCH`, a large prime. Any size that is a multiple of
it must depend on the batch size, so the graph computes that size from its input at run time.
"""

# Not jax2onnx (0.17.1). At opset 15 with a dynamic batch, it gave working models only for dense
# PPO and SAC: the CNN did not convert, the GRU's model did not load, and DQN's and DreamerV3's (at
# a fixed batch too) had an invalid ReduceMean. It also adds 29 packages, of 175 MB.

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper

from paceline import __version__
from paceline.core.rows import Array
from paceline.errors import InputError
from paceline.nets.tracing import eval_jaxpr

BATCH = 100_003
OPSET, IR_VERSION = 15, 8


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Unsupported(NamedTuple):
    """A placeholder for a result that cannot be exported. An error only if an output needs it."""

    operation: str


Value = Tensor | Array | Unsupported
Rule = Callable[..., Any]
"""(graph, result, *inputs, **parameters) -> the name of the result, or a list of values."""


def onnx_dtype(dtype: Any) -> np.dtype[Any]:
    """float32, bool or int64: the types that ONNX runtimes support best."""
    return np.dtype({"f": np.float32, "b": np.bool_}.get(np.dtype(dtype).kind, np.int64))


class Graph:
    def __init__(self, rules: Mapping[str, Rule]) -> None:
        self._rules, self._numbers = rules, itertools.count()
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        # Equal constants and nodes are written once, since Unity's runtime does not merge them.
        self._written: dict[Hashable, str] = {}

    def input(self, name: str, shape: tuple[int, ...], dtype: Any) -> Tensor:
        """`shape` is one row's."""
        self._inputs.append(_declaration(name, (BATCH, *shape), np.dtype(dtype)))
        tensor = Tensor(name, (BATCH, *shape), np.dtype(dtype))
        return Tensor(self.cast(tensor, onnx_dtype(dtype)), tensor.shape, tensor.dtype)

    def noise(self, columns: int) -> Tensor:
        """[N, columns], uniform and strictly between 0 and 1."""
        blank = self.node("Expand", np.zeros((1, 1), np.float32), self.shape((BATCH, columns)))
        name = self.node("RandomUniformLike", blank, low=1e-6, high=1 - 1e-6)
        return Tensor(name, (BATCH, columns), np.dtype(np.float32))

    def output(self, name: str, value: Value) -> None:
        if isinstance(value, Unsupported):
            raise InputError(
                f"The operation {value.operation} cannot be exported. Write the encoder without it."
            )
        self._nodes.append(helper.make_node("Identity", [self.name(value)], [name]))
        self._outputs.append(_declaration(name, value.shape, onnx_dtype(value.dtype)))

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function` applied to trees of values. Returns a tree of values."""
        leaves, structure = jax.tree.flatten(arguments)
        shapes = [np.broadcast_to(np.zeros((), x.dtype), x.shape) for x in leaves]
        examples = jax.tree.unflatten(structure, shapes)
        traced, results = jax.make_jaxpr(function, return_shape=True)(*examples)
        values = eval_jaxpr(traced, leaves, self._apply)
        return jax.tree.unflatten(jax.tree.structure(results), values)

    def model(self, metadata: dict[str, str]) -> Any:
        """The ONNX model, without the nodes and constants that no output needs."""
        needed, nodes = {output.name for output in self._outputs}, []
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                needed.update(_names_read(node))
                nodes.append(node)
        constants = [constant for constant in self._constants if constant.name in needed]
        graph = helper.make_graph(nodes[::-1], "policy", self._inputs, self._outputs, constants)
        versions = {"opset_imports": [helper.make_opsetid("", OPSET)], "ir_version": IR_VERSION}
        producer = {"producer_name": "paceline", "producer_version": __version__}
        model = helper.make_model(graph, **producer, **versions)
        helper.set_model_props(model, metadata)
        onnx.checker.check_model(model, full_check=True)
        return model

    # The methods below are for the rules.

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        names = [self.name(x) for x in inputs]
        if (key := (operator, *names, repr(attributes))) not in self._written:
            name = self._written[key] = f"{operator}_{next(self._numbers)}"
            self._nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return self._written[key]

    def inline(self, model: Any, inputs: Mapping[str, Value]) -> str:
        """Add the nodes of another model of the same opset. Returns its one output."""
        names = {name: self.name(value) for name, value in inputs.items()}
        if (key := (model.SerializeToString(), *names.values())) not in self._written:
            prefix = f"module_{next(self._numbers)}/"
            other = onnx.compose.add_prefix_graph(model.graph, prefix)
            self._nodes += (helper.make_node("Identity", [names[x]], [prefix + x]) for x in names)
            self._nodes += other.node
            self._constants += other.initializer
            self._written[key] = other.output[0].name
        return self._written[key]

    def name(self, value: Any) -> str:
        """The ONNX name of a tensor. Any other value is first added as a constant."""
        if isinstance(value, str | Tensor):
            return value if isinstance(value, str) else value.name
        array = np.asarray(value, onnx_dtype(np.asarray(value).dtype))
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._written:
            name = self._written[key] = f"constant_{next(self._numbers)}"
            self._constants.append(numpy_helper.from_array(array, name))
        return self._written[key]

    def cast(self, value: Any, dtype: Any) -> str:
        if getattr(value, "dtype", None) == dtype:
            return self.name(value)
        return self.node("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, value: Any, shape: Sequence[int]) -> str:
        if getattr(value, "shape", None) == tuple(shape):
            return self.name(value)
        if sum(map(depends_on_batch, shape)) > 1:
            raise NotImplementedError
        sizes = [-1 if depends_on_batch(n) else n for n in shape]
        return self.node("Reshape", value, np.array(sizes, int))

    def shape(self, shape: Sequence[int]) -> Any:
        """`shape` as a constant, or as nodes that compute it from the batch size."""
        sizes, is_batch = np.array(shape), np.array([depends_on_batch(n) for n in shape])
        if not is_batch.any():
            return sizes
        rows = self.node("Gather", self.node("Shape", self._inputs[0].name), [0], axis=0)
        scaled = self.node("Mul", rows, sizes // BATCH * is_batch)
        return self.node("Add", scaled, sizes * ~is_batch)

    def _apply(self, equation: Any, inputs: list[Value]) -> list[Value]:
        name, parameters = equation.primitive.name, equation.params
        kinds = [variable.aval for variable in equation.outvars]
        if problems := [x for x in inputs if isinstance(x, Unsupported)]:
            return [problems[0]] * len(kinds)
        is_fixed = not any(depends_on_batch(n) for kind in kinds for n in kind.shape)
        if is_fixed and all(isinstance(x, np.ndarray) for x in inputs) and name != "scan":
            # Constant folding.
            results = equation.primitive.bind(*map(jax.numpy.asarray, inputs), **parameters)
            return [np.asarray(x) for x in jax.tree.leaves(results)]
        try:
            if name not in self._rules:
                raise NotImplementedError
            names = self._rules[name](self, kinds[0], *inputs, **parameters)
        except NotImplementedError:
            return [Unsupported(name)] * len(kinds)
        pairs = zip([names] if isinstance(names, str) else names, kinds, strict=True)
        return [
            Tensor(x, kind.shape, kind.dtype) if kind.size else np.zeros(kind.shape, kind.dtype)
            for x, kind in pairs
        ]


def depends_on_batch(size: int) -> bool:
    return size > 0 and size % BATCH == 0


def _names_read(node: Any) -> list[str]:
    """Its inputs, and those of the nodes inside it, as in the branches of an If."""
    inner = (x for attribute in node.attribute for x in attribute.g.node)
    return [*node.input, *itertools.chain.from_iterable(map(_names_read, inner))]


def _declaration(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    sizes = ["batch" if depends_on_batch(size) else size for size in shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), sizes)

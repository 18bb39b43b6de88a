"""From a traced policy to the NumPy calls of a `worker_rollouts.numpy_policy.Program`."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from paceline.core.policy import Decision
from paceline.core.rows import observations
from paceline.core.specs import Spec
from paceline.nets.policy import CompiledPolicy, Parts, decide, noise_columns, state_width
from paceline.nets.tracing import eval_jaxpr
from paceline.worker_rollouts.numpy_policy import OPERATIONS, NumpyCall, NumpyPolicy, Program

# NumPy is the quicker way for no more weights than this, and no more multiplications in a round.
_MAX_WEIGHTS, _MAX_PRODUCTS = 100_000, 400_000
_MAX_ROWS = 256
_MAX_STEPS = 150  # With more, a compiled call and a trip to the worker are quicker.
_UNKNOWN = "unknown"
_PLAIN_TYPES = np.float32, np.int32, np.uint8, np.bool_


def to_numpy_policy(policy: CompiledPolicy, rows: int) -> NumpyPolicy | None:
    """The same policy for batches of `rows`, if it is small and simple enough."""
    leaves, structure = jax.tree.flatten(policy.parts)
    size = sum(x.size for x in leaves)
    if size > min(_MAX_WEIGHTS, _MAX_PRODUCTS // rows) or rows > _MAX_ROWS:
        return None
    program = _program(structure, tuple(x.shape for x in leaves), policy.spec, rows)
    weights = [np.asarray(leaf, np.float32) for leaf in leaves]
    return program and NumpyPolicy(program, weights, policy.noise_steps)


@functools.lru_cache(maxsize=64)
def _program(
    structure: Any, shapes: tuple[tuple[int, ...], ...], spec: Spec, rows: int
) -> Program | None:
    def act(obs: Any, mask: Any, memory: Any, noise: Any, parts: Parts) -> Decision:
        return decide(parts, obs, mask, memory, noise)

    parts = jax.tree.unflatten(structure, [np.zeros(shape, np.float32) for shape in shapes])
    blank, columns = np.zeros(rows, spec.row_dtype), noise_columns(parts.trunk)
    floats = (np.zeros((rows, width), np.float32) for width in (state_width(parts.trunk), columns))
    traced = jax.make_jaxpr(act)(observations(blank), blank["mask"], *floats, parts)
    try:
        return transcribe(traced, sorted(spec.inputs), columns)
    except TypeError:  # A user's encoder holds something that NumPy cannot, such as a random key.
        return None


def transcribe(traced: Any, observations: Sequence[str], noise_columns: int) -> Program | None:
    """None if it is too long, or needs an operation that is not in `OPERATIONS`.

    `traced` takes its arguments in the order that `Program` describes, and returns a `Decision`.
    """
    writer = _Writer(arguments := len(traced.in_avals))
    results = Decision._make(map(writer.number, eval_jaxpr(traced, range(arguments), writer.apply)))
    needed, used = set(results), list[NumpyCall]()
    for step in reversed(writer.steps):
        if step.result in needed:
            needed.update(step.inputs)
            used.insert(0, step)
    varying = set(range(len(observations) + 3))
    for step in used:
        if varying.intersection(step.inputs):
            varying.add(step.result)
    setup = tuple(step for step in used if step.result not in varying)
    steps = tuple(step for step in used if step.result in varying)
    if len(steps) > _MAX_STEPS or any(step.operation == _UNKNOWN for step in used):
        return None
    constants = {number: x for number, x in writer.constants.items() if number in needed}
    return Program(tuple(observations), noise_columns, constants, setup, steps, results)


class _Writer:
    """Turns JAX equations into NumPy calls. A value is a number, or an unnumbered constant."""

    def __init__(self, arguments: int) -> None:
        self._numbers = itertools.count(arguments)
        self.constants: dict[int, Any] = {}
        self.steps: list[NumpyCall] = []

    def number(self, value: Any) -> int:
        if isinstance(value, int):
            return value
        self.constants[number := next(self._numbers)] = value
        return number

    def apply(self, equation: Any, inputs: list[Any]) -> list[Any]:
        given = [variable.aval for variable in equation.invars]
        if equation.primitive.name != "split":
            result = equation.outvars[0].aval
            value = self._one(equation.primitive.name, equation.params, inputs, given, result)
            return [value] * len(equation.outvars)
        before, sizes = (slice(None),) * equation.params["axis"], equation.params["sizes"]
        spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [
            self._index((*before, slice(*span)), inputs[0], given[0], variable.aval)
            for span, variable in zip(spans, equation.outvars, strict=True)
        ]

    def _one(self, name: str, options: Any, inputs: list[Any], given: Any, result: Any) -> Any:
        if not all(kind.dtype in _PLAIN_TYPES for kind in (*given, result)):
            name = _UNKNOWN
        match name:
            case "stop_gradient" | "copy":
                return inputs[0]
            case "convert_element_type" if given[0].dtype == result.dtype:
                return inputs[0]
            case "convert_element_type" if given[0].dtype.kind != "f":  # Else NumPy's differs.
                return self._step("cast", inputs, result.dtype)
            case "reshape" if options["dimensions"] is not None:
                pass
            case "reshape" | "squeeze" | "broadcast_in_dim" | "stack" if (
                given[0].size == result.size
            ):
                is_same = given[0].shape == result.shape
                return inputs[0] if is_same else self._step("reshape", inputs, result.shape)
            case "broadcast_in_dim":
                sizes = dict(zip(options["broadcast_dimensions"], given[0].shape, strict=True))
                spread = tuple(sizes.get(axis, 1) for axis in range(result.ndim))
                return self._step("broadcast", inputs, spread, result.shape)
            case "concatenate":
                parts = [x for x, kind in zip(inputs, given, strict=True) if kind.size]
                return self._step(name, parts, options["dimension"]) if parts[1:] else parts[0]
            case "stack":
                shape = tuple(np.insert(given[0].shape, options["axis"], 1))
                parts = [self._step("reshape", [x], shape) for x in inputs]
                return self._step("concatenate", parts, options["axis"])
            case "slice":
                ends = options["start_indices"], options["limit_indices"]
                index = map(slice, *ends, options["strides"] or itertools.repeat(None))
                return self._index(tuple(index), inputs[0], given[0], result)
            case "iota":
                return np.indices(result.shape, result.dtype)[options["dimension"]]
            case "dot_general":
                (left, right), _ = options["dimension_numbers"]
                are_matrices = all(x.ndim == 2 and x.dtype.kind == "f" for x in (*given, result))
                if are_matrices and len(left) == 1:
                    subscripts = f"{('in', 'ni')[left[0]]},{('io', 'oi')[right[0]]}->no"
                    return self._step("einsum", inputs, subscripts)
            case "transpose":
                return self._step(name, inputs, options["permutation"])
            case "select_n" if given[0].dtype == np.bool_:
                return self._step("select", inputs)
            case "integer_pow":
                return self._step("power", inputs, options["y"])
            case "argmax":
                return self._step(name, inputs, *options["axes"])
            case "reduce_max" | "reduce_sum":
                return self._step(name, inputs, options["axes"])
            case "div" if result.dtype.kind != "f":
                pass
            case "erf_inv" | "erfc" | "logistic":
                return self._step(name, inputs)
            case _ if isinstance(OPERATIONS.get(name), np.ufunc):
                return self._step(name, inputs)
        return self._step(_UNKNOWN, inputs)

    def _index(self, index: tuple[slice, ...], value: Any, given: Any, result: Any) -> Any:
        if not result.size:
            return np.zeros(result.shape, result.dtype)
        return value if given.shape == result.shape else self._step("index", [value], index)

    def _step(self, operation: str, inputs: list[Any], *options: Any) -> int:
        numbers = tuple(map(self.number, inputs))
        self.steps.append(NumpyCall(operation, options, numbers, next(self._numbers)))
        return self.steps[-1].result

"""A small policy as a list of NumPy calls, which a worker can run without JAX.

`transcribe` writes the list by tracing the policy, so algorithms need no code for it. Nothing here
uses BLAS, whose rounding depends on its number of threads.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from paceline.core.noise import hold_keys, uniform_noise
from paceline.core.policy import AlwaysValidPolicy, Decision
from paceline.core.rows import Array, Observations

_NORMAL = statistics.NormalDist()


def _elementwise(function: Callable[[float], float]) -> Callable[[Array], Array]:
    """For what NumPy lacks. The arrays are tiny."""
    return lambda x: np.array([*map(function, x.ravel().tolist())], x.dtype).reshape(x.shape)


def _inverse_erf(x: float) -> float:
    return _NORMAL.inv_cdf((x + 1) / 2) / math.sqrt(2) if abs(x) < 1 else x * math.inf


_SAME_NAME = "abs", "add", "einsum", "exp", "expm1", "log", "square", "tanh"
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_NAME},
    "and": np.bitwise_and,
    "argmax": lambda axis, x: x.argmax(axis).astype(np.int32),
    "broadcast": lambda spread, shape, x: np.broadcast_to(x.reshape(spread), shape),
    "cast": lambda dtype, x: x.astype(dtype),
    "concatenate": lambda axis, *parts: np.concatenate(parts, axis),
    "div": np.divide,
    "eq": np.equal,
    "erf_inv": _elementwise(_inverse_erf),
    "erfc": _elementwise(math.erfc),
    "ge": np.greater_equal,
    "gt": np.greater,
    "index": lambda index, x: x[index],
    "le": np.less_equal,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "or": np.bitwise_or,
    "power": lambda exponent, x: x**exponent,
    "reduce_max": lambda axes, x: np.maximum.reduce(x, axes),
    "reduce_sum": lambda axes, x: np.add.reduce(x, axes, x.dtype),
    "reshape": lambda shape, x: x.reshape(shape),
    "select": lambda condition, if_false, if_true: np.where(condition, if_true, if_false),
    "sub": np.subtract,
    "transpose": lambda axes, x: x.transpose(axes),
}


class NumpyCall(NamedTuple):
    """values[result] = OPERATIONS[operation](*options, *values[inputs])"""

    operation: str
    options: tuple[Any, ...]
    inputs: tuple[int, ...]
    result: int


class Program(NamedTuple):
    """Values are numbered: observations, mask, memory, noise, weights, then all computed ones."""

    observations: tuple[str, ...]
    noise_columns: int
    constants: dict[int, Array]
    setup: tuple[NumpyCall, ...]
    """The calls that depend on the weights alone, and so run only once."""
    steps: tuple[NumpyCall, ...]
    results: Decision
    """For each of its fields, the number of a value."""


class NumpyPolicy(AlwaysValidPolicy):
    """A `Policy` for one number of rows, which always samples."""

    def __init__(self, program: Program, weights: Sequence[Array], noise_steps: int) -> None:
        self._program, self._weights, self._noise_steps = program, weights, noise_steps

    def __reduce__(self) -> tuple[Any, ...]:
        return NumpyPolicy, (self._program, self._weights, self._noise_steps)

    def __call__(
        self, obs: Observations, mask: Array, memory: Array, keys: Array, deterministic: bool
    ) -> Decision:
        assert not deterministic
        return self.with_noise(obs, mask, memory, self.noise(keys))

    def noise(self, keys: Array) -> Array:
        """For any number of rows, so that it can be drawn for many rounds at once."""
        keys = hold_keys(keys, self._noise_steps)
        return np.asarray(uniform_noise(keys, self._program.noise_columns))

    def with_noise(self, obs: Observations, mask: Array, memory: Array, noise: Array) -> Decision:
        program, (values, steps) = self._program, self._prepared
        given = *(obs[name] for name in program.observations), mask, memory, noise
        values = values | dict(enumerate(map(np.ascontiguousarray, given)))
        _run(steps, values)
        return Decision._make(map(values.get, program.results))

    @cached_property
    def _prepared(self) -> tuple[dict[int, Array], list[Any]]:
        program = self._program
        values = dict(enumerate(self._weights, len(program.observations) + 3)) | program.constants
        _run(_bound(program.setup), values)
        return values, _bound(program.steps)


def _bound(steps: Sequence[NumpyCall]) -> list[Any]:
    """(function, inputs, result) for each."""
    return [(partial(OPERATIONS[x.operation], *x.options), x.inputs, x.result) for x in steps]


@np.errstate(all="ignore")  # As compiled code does, whatever an env has told NumPy.
def _run(steps: list[Any], values: dict[int, Array]) -> None:
    for function, inputs, result in steps:
        values[result] = function(*map(values.get, inputs))

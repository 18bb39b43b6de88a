"""A jaxpr interpreter, for translating a traced function into ONNX or NumPy calls."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend import core

_CALLS = {"jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call"}
_CALLS |= {"remat2", "checkpoint"}


def eval_jaxpr(
    traced: Any, arguments: Sequence[Any], apply: Callable[[Any, list[Any]], list[Any]]
) -> list[Any]:
    """Evaluate `traced`, where `apply(equation, inputs)` gives each operation's results.

    Nested calls are inlined. Constants and empty results are NumPy arrays.
    """
    jaxpr = getattr(traced, "jaxpr", traced)
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    values |= zip(jaxpr.constvars, map(np.asarray, getattr(traced, "consts", ())), strict=True)

    def read(variable: Any) -> Any:
        if isinstance(variable, core.Literal):
            return np.asarray(variable.val, getattr(variable.aval, "dtype", None))
        return values[variable]

    for equation in jaxpr.eqns:
        inputs, kinds = list(map(read, equation.invars)), [x.aval for x in equation.outvars]
        if equation.primitive.name in _CALLS:
            inner = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            results = eval_jaxpr(inner, inputs, apply)
        elif any(kind.size for kind in kinds):
            results = apply(equation, inputs)
        else:
            results = [np.zeros(kind.shape, kind.dtype) for kind in kinds]
        values |= zip(equation.outvars, results, strict=True)
    return list(map(read, jaxpr.outvars))

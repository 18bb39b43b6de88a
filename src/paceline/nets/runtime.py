"""Starting JAX so that the machine's size cannot change the result."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax._src import xla_bridge

from paceline.nets import cache

T = TypeVar("T")

DEFAULT_THREADS = 4

_started_with: int | None = None


def start(threads: int = DEFAULT_THREADS) -> bool:
    """Start JAX with a pool of `threads`, unless it is running. Returns whether it has that pool.

    XLA splits large sums by the size of its pool, which by default follows the cores. Left alone,
    that would give different bits on different machines.
    """
    global _started_with
    if not xla_bridge.backends_are_initialized():
        # Run each call on the thread that makes it. Paceline has its own threads for overlap.
        options: dict[str, object] = {"jax_cpu_enable_async_dispatch": False}
        if "JAX_COMPILATION_CACHE_DIR" not in os.environ and (folder := cache.prepare(threads)):
            options["jax_compilation_cache_dir"] = str(folder)
            options["jax_persistent_cache_min_compile_time_secs"] = 0
        for name, value in options.items():
            jax.config.update(name, value)  # type: ignore[no-untyped-call]
        previous = os.environ.get("PJRT_NPROC")
        os.environ["PJRT_NPROC"] = str(threads)
        try:
            jax.devices()
        finally:
            del os.environ["PJRT_NPROC"]
            os.environ.update({} if previous is None else {"PJRT_NPROC": previous})
        _started_with = threads
    return _started_with == threads or os.environ.get("PJRT_NPROC") == str(threads)


def jit(function: Callable[..., T], **options: Any) -> Callable[..., T]:
    """`jax.jit`, without the pass that splits loops by the number of cores.

    The elements at the edge of each piece round differently, whatever the size of the pool.
    """
    passes = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    return jax.jit(function, compiler_options=passes, **options)

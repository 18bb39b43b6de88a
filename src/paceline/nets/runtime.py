"""Starting JAX so that the machine's size cannot change the result."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
from jax._src import xla_bridge

from paceline.core import allocator
from paceline.errors import InputError, install_command
from paceline.nets import cache

T = TypeVar("T")

DEFAULT_THREADS = 2

_COMPILER_OPTIONS = {
    # This pass splits loops by the number of cores, and the pieces' edges round differently.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    # Independent parts, such as twin critics, get their own buffers and so can run side by side.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_CONCURRENCY_OPTIMIZED",
    # Convolutions are left out: YNNPACK's copy every patch first, and are slower than Eigen's.
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
    ),
    "xla_gpu_deterministic_ops": True,
}

_started_with: int | None = None
_has_chosen_device = False


def start(threads: int = DEFAULT_THREADS, device: str | None = None) -> bool:
    """Start JAX with a pool of `threads`, unless it is running. Returns whether it has that pool.

    XLA splits large sums by the size of its pool, which by default follows the cores. Left alone,
    that would give different bits on different machines. `device` is as in `RunSettings`.
    """
    global _started_with
    allocator.keep_freed_memory()
    if not xla_bridge.backends_are_initialized():
        # Run each call on the thread that makes it. Paceline has its own threads for overlap.
        _configure(jax_cpu_enable_async_dispatch=False)
        if "JAX_COMPILATION_CACHE_DIR" not in os.environ and (folder := cache.prepare(threads)):
            _configure(jax_compilation_cache_dir=str(folder))
            _configure(jax_persistent_cache_min_compile_time_secs=0)
        # JAX would reserve most of a GPU's memory, which a game or another run may need.
        reserves = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        with _environment(PJRT_NPROC=str(threads), XLA_PYTHON_CLIENT_PREALLOCATE=reserves):
            jax.devices()
        _started_with = threads
    if device is not None:
        _choose(device)
    return _started_with == threads or os.environ.get("PJRT_NPROC") == str(threads)


def threads() -> int:
    """The size of the pool that `start` was given."""
    return _started_with or DEFAULT_THREADS


def device_in_use() -> str:
    """Such as "cpu:0" or "gpu:1"."""
    (device,) = jax.device_put(0).devices()
    return f"{device.platform}:{device.id}"


def is_on_cpu() -> bool:
    """Whether code traced now will run on the CPU. JAX traces again if the device changes."""
    device = jax.config.jax_default_device or jax.default_backend()  # type: ignore[attr-defined]
    return bool(getattr(device, "platform", device) == "cpu")


def jit(function: Callable[..., T], **options: Any) -> Callable[..., T]:
    """`jax.jit`, as every compiled function in Paceline should have it."""
    return jax.jit(function, compiler_options=_COMPILER_OPTIONS, **options)


def _choose(device: str) -> None:
    """JAX's own default is left alone, unless a run has asked for something else."""
    global _has_chosen_device
    if device == "auto" and not _has_chosen_device:
        return
    platform, _, number = device.partition(":")
    try:
        found = [None] if device == "auto" else jax.local_devices(backend=platform)
    except RuntimeError:
        raise InputError(
            f"device is {device}, but JAX finds no GPU. Pass --device cpu, or "
            f"install the extra cuda. {install_command('cuda')}"
        ) from None
    if int(number or 0) >= len(found):
        raise InputError(f"device is {device}, but the last is {platform}:{len(found) - 1}.")
    _configure(jax_default_device=found[int(number or 0)])
    _has_chosen_device = device != "auto"


def _configure(**options: object) -> None:
    for name, value in options.items():
        jax.config.update(name, value)  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def _environment(**values: str) -> Iterator[None]:
    """Set environment variables temporarily, so that workers do not inherit them."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)

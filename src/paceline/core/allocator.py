"""Settings for glibc's allocator. With any other C library, these functions do nothing."""

import contextlib
import ctypes
import functools

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # From malloc.h.


@functools.cache
def keep_freed_memory() -> None:
    """Reuse large blocks, rather than give them back to the kernel and fault them in again.

    XLA allocates its scratch memory anew for every call. With large networks or images, the page
    faults take a third to a half of an update. Call this before starting the threads that learn.
    """
    with contextlib.suppress(AttributeError, OSError, TypeError):
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(_MMAP_THRESHOLD, 2**30):  # Before 2.35, glibc refuses one so large.
            mallopt(_TRIM_THRESHOLD, 2**31 - 1)
            mallopt(_ARENA_MAX, 1)  # A thread's own arena holds no block over 64 MB.


def return_freed_memory() -> None:
    """For the end of a run, so that runs in a loop do not seem to grow."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)

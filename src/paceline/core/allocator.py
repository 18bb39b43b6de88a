"""Settings for glibc's allocator. With any other C library, these functions do nothing."""

import contextlib
import ctypes
import functools

import numpy as np

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # From malloc.h.
_LARGEST_KEPT = 2**30


class _HeapStatistics(ctypes.Structure):
    """`struct mallinfo2`. `fordblks` is the number of free bytes."""

    _names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in _names.split()]


@functools.cache
def keep_freed_memory() -> None:
    """Reuse large blocks, rather than give them back to the kernel and fault them in again.

    XLA allocates its scratch memory anew for every call. With large networks or images, the page
    faults take a third to a half of an update. Call this before starting the threads that learn.
    """
    with contextlib.suppress(AttributeError, OSError, TypeError):
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(_MMAP_THRESHOLD, _LARGEST_KEPT):  # Before 2.35, glibc refuses one so large.
            mallopt(_TRIM_THRESHOLD, 2**31 - 1)
            share_one_arena()  # A thread's own arena holds no block over 64 MB.


def share_one_arena() -> None:
    """Let each thread reuse what the others have freed. Call this before starting them."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).mallopt(_ARENA_MAX, 1)


def touch_spare_memory() -> None:
    """Call after a trial update, whose scratch memory is then the heap's free space.

    Later allocations split that space, so a real update needs as much again. Faulting it in then
    would make that update several times as slow as the pacer expects, and so keep the envs waiting.
    """
    with contextlib.suppress(AttributeError, OSError, TypeError):
        (mallinfo := ctypes.CDLL(None).mallinfo2).restype = _HeapStatistics
        np.ones(min(mallinfo().fordblks, _LARGEST_KEPT - 2**20), np.uint8)


def return_freed_memory() -> None:
    """For the end of a run, so that runs in a loop do not seem to grow."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)

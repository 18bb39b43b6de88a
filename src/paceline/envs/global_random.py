"""Gives each env its own state of the global `np.random` and `random`, so that it repeats.

The state is swapped before every call, since an env may start to draw at any time. `getstate` and
`setstate` would cost more than a quick env's step, so NumPy's bit generator is swapped by
reference, and the rest is copied as raw bytes.
"""

import contextlib
import ctypes
import os
import random
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from paceline.core import seeds
from paceline.errors import RunError

# Seconds that one thread's envs wait for another thread's to finish their call: long if either
# has been seen to draw numbers, else short. Then they go on, since a stuck env never finishes.
_WAIT_IF_DRAWING, _WAIT_OTHERWISE = 10.0, 0.2


def _view(target: object, probe: object, pattern: bytes) -> memoryview:
    """The bytes of `target` at the place where `probe`, of the same type, holds `pattern`."""
    offset = ctypes.string_at(id(probe), type(probe).__basicsize__).find(pattern)
    if offset < 0 or type(target) is not type(probe):
        raise RunError(f"Cannot find the state of {type(target)}. Use CPython and a stock NumPy.")
    return memoryview((ctypes.c_char * len(pattern)).from_address(id(target) + offset)).cast("B")


def _python_state_bytes(generator: random.Random) -> bytes:
    """Its state, as CPython lays it out in memory."""
    *words, position = generator.getstate()[1]
    return struct.pack(f"i{len(words)}I", position, *words)


def _numpy_gaussian_view() -> memoryview:
    """NumPy draws Gaussians in pairs and caches the second, outside the bit generator."""
    probe = np.random.RandomState(0)
    probe.standard_normal()
    return _view(np.random.mtrand._rand, probe, struct.pack("id", *tuple(probe.get_state())[3:]))


_python: Any = random._inst
_python_state = _view(_python, random.Random(0), _python_state_bytes(random.Random(0)))
_numpy_gaussian = _numpy_gaussian_view()
_get_bits: Callable[[], Any] = np.random.mtrand.get_bit_generator
_set_bits: Callable[[Any], None] = np.random.mtrand.set_bit_generator


class _State:
    """A saved state of both generators."""

    __slots__ = "bits", "numpy_gaussian", "python", "python_gaussian"

    def __init__(self, seed: int = 0, purpose: str = "") -> None:
        self.bits = np.random.MT19937(seeds.derive(seed, "np.random", purpose))
        self.numpy_gaussian, self.python_gaussian = bytes(len(_numpy_gaussian)), None
        self.python = _python_state_bytes(random.Random(seeds.derive(seed, "random", purpose)))

    def save(self) -> None:
        self.bits, self.numpy_gaussian = _get_bits(), _numpy_gaussian.tobytes()
        self.python, self.python_gaussian = _python_state.tobytes(), _python.gauss_next

    def load(self) -> None:
        _set_bits(self.bits)
        _numpy_gaussian[:], _python_state[:] = self.numpy_gaussian, self.python
        _python.gauss_next = self.python_gaussian

    def fingerprint(self) -> tuple[bytes, bytes]:
        return self.python, np.asarray(self.bits.state["state"].get("key", 0)).tobytes()


class GlobalRandom:
    """The states of the envs that one thread runs. Inside `with`, call `use` before each call.

    On leaving, the process has its own state back. With `workers=0` several threads may run envs,
    as training and evaluation do, and then they take turns.
    """

    _lock: ClassVar = threading.Lock()  # Held only while `_holder` changes.
    _changed: ClassVar = threading.Condition(_lock)
    _holder: ClassVar["GlobalRandom | None"] = None
    _outside: ClassVar = _State()
    _outside_seeders: ClassVar[tuple[Any, Any]] = np.random.seed, random.seed

    def __init__(self) -> None:
        self._states: dict[int, _State] = {}
        self._as_seeded: dict[int, tuple[bytes, bytes]] = {}
        self._current: _State | None = None
        self._has_drawn, self._thread = False, 0

    def __enter__(self) -> None:
        cls = GlobalRandom
        with cls._lock:
            if (other := cls._holder) is not None:
                wait = _WAIT_IF_DRAWING if self._draws() or other._draws() else _WAIT_OTHERWISE
                cls._changed.wait_for(lambda: cls._holder is None, wait)
            if cls._holder is None:
                cls._outside.save()
                cls._outside_seeders = np.random.seed, random.seed
                np.random.seed, random.seed = _seed_numpy, _seed_python
            else:
                cls._holder._put_away()
            cls._holder, self._thread = self, threading.get_ident()

    def __exit__(self, *exception: object) -> None:
        cls = GlobalRandom
        with cls._lock:
            if cls._holder is self:
                self._put_away()
                cls._outside.load()
                np.random.seed, random.seed = cls._outside_seeders
                cls._holder = None
                cls._changed.notify()

    def use(self, env: int) -> None:
        state, current = self._states[env], self._current
        if state is not current and GlobalRandom._holder is self:
            if current is not None:
                current.save()
            state.load()
            self._current = state

    def start(self, env: int, seed: int, purpose: str) -> None:
        """As `use`, from a new state."""
        self._put_away()
        self._has_drawn = self._has_drawn or (env in self._states and self._has_moved(env))
        self._states[env] = _State(seed, purpose)
        self._as_seeded[env] = self._states[env].fingerprint()
        self.use(env)

    def _put_away(self) -> None:
        if (current := self._current) is not None:
            current.save()
        self._current = None

    def _draws(self) -> bool:
        self._has_drawn = self._has_drawn or any(map(self._has_moved, list(self._as_seeded)))
        return self._has_drawn

    def _has_moved(self, env: int) -> bool:
        return self._states[env].fingerprint() != self._as_seeded[env]


def reseed(seed: int, purpose: str) -> None:
    """Give a new state to the env that is being called on this thread."""
    if _is_in_env():
        _State(seed, purpose).load()


@contextlib.contextmanager
def fixed_state() -> Iterator[None]:
    """For work that a process does only once, such as importing an env's module.

    Its draws are then the same in every worker, and do not move the state of the first env there.
    """
    if _is_taken():
        yield
        return
    before = _State()
    before.save()
    _State(0, "once").load()
    try:
        yield
    finally:
        if not _is_taken():
            before.load()


def _is_taken() -> bool:
    """Whether the state belongs to an env of another thread."""
    return GlobalRandom._holder is not None and not _is_in_env()


def _is_in_env() -> bool:
    holder = GlobalRandom._holder
    return holder is not None and holder._thread == threading.get_ident()


# Envs often pass the seed of `reset` straight on. It is None after the first episode, which would
# reseed from the operating system, so inside an env's call None leaves the state as it is.


def _seed_numpy(seed: Any = None) -> None:
    if seed is not None or not _is_in_env():
        GlobalRandom._outside_seeders[0](seed)


def _seed_python(a: Any = None, version: int = 2) -> None:
    if a is not None or not _is_in_env():
        GlobalRandom._outside_seeders[1](a, version)


def _after_fork() -> None:
    """A process that an env forks owns its generators, and often calls `seed()` to differ."""
    np.random.seed, random.seed = GlobalRandom._outside_seeders
    GlobalRandom._holder, GlobalRandom._lock = None, threading.Lock()
    GlobalRandom._changed = threading.Condition(GlobalRandom._lock)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

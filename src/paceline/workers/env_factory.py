"""Sends an env source to another process, without running the user's script again there."""

import copy
import functools
import inspect
import pickle
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import cloudpickle

from paceline.envs import global_random, instances
from paceline.envs.source import EnvSource
from paceline.errors import InputError


class PickledEnvFactory(NamedTuple):
    source: bytes
    registrations: list[bytes]
    """The envs that this process has registered with Gymnasium."""
    instance_size: int

    @classmethod
    def pack(cls, source: EnvSource) -> "PickledEnvFactory":
        try:
            pickled = instances.dumps(source)
        except InputError:
            raise
        except Exception as error:
            raise InputError(_explain(source.name, source.target, source.kwargs, error)) from None
        return cls(pickled, list(_pack_registrations()), source.instance_size)

    def open(self) -> EnvSource:
        source: EnvSource = pickle.loads(self.source)
        # A package that the trainer has imported registers its ids again when an env imports it.
        warnings.filterwarnings("ignore", ".*Overriding environment")
        for spec in map(pickle.loads, self.registrations):
            import gymnasium

            gymnasium.registry.setdefault(spec.id, spec)
        return source


def _pack_registrations() -> Iterator[bytes]:
    registry = getattr(sys.modules.get("gymnasium"), "registry", {})
    for spec in list(registry.values()):
        entry = spec.entry_point
        if isinstance(entry, str) and entry.startswith("__main__:"):
            entry = getattr(sys.modules["__main__"], entry.partition(":")[2], entry)
        spec = copy.copy(spec)
        try:
            # Unpickled only on use: most registered envs are not wanted, and may import anything.
            if callable(entry):
                spec.entry_point = functools.partial(_call_pickled, cloudpickle.dumps(entry))
            yield cloudpickle.dumps(spec)
        except Exception as error:
            message = _explain(spec.id, entry, spec.kwargs, error)
            spec.entry_point = functools.partial(_refuse, message)
            spec.kwargs = {}
            yield cloudpickle.dumps(spec)


def _call_pickled(pickled: bytes, /, **kwargs: Any) -> Any:
    with global_random.fixed_state():
        make = pickle.loads(pickled)
    return make(**kwargs)


def _refuse(message: str, /, **kwargs: Any) -> None:
    raise InputError(message)


def _explain(name: str, target: Any, kwargs: Mapping[str, Any], error: Exception) -> str:
    culprit = _find_unpicklable({**_contents(target), **kwargs})
    return (
        f"Cannot send the env {name} to a worker process: "
        f"{repr(culprit) if culprit else 'it'} cannot be pickled ({error}). "
        "Create that object inside the env's constructor, or set workers=0."
    )


def _find_unpicklable(values: Mapping[str, Any], depth: int = 4) -> str | None:
    """The name of the innermost variable or attribute that cannot be pickled."""
    for name, value in values.items():
        try:
            cloudpickle.dumps(value)
        except Exception:
            return (_find_unpicklable(_contents(value), depth - 1) if depth else None) or name
    return None


def _contents(value: Any) -> dict[str, Any]:
    if isinstance(value, functools.partial):
        first = value.args[0] if value.args else None
        return {"function": value.func, "arguments": first} | value.keywords
    if inspect.isfunction(value):
        used = inspect.getclosurevars(value)
        return {k: v for k, v in {**used.globals, **used.nonlocals}.items() if k != "__class__"}
    machinery = ("__dict__", "__weakref__", "_abc_impl")
    return {k: v for k, v in getattr(value, "__dict__", {}).items() if k not in machinery}

"""Action masks from an env's `action_masks()` method, which is sb3-contrib's convention."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from paceline.core.codecs import ObservationCodec
from paceline.core.rows import Array, Status
from paceline.core.spaces import describe
from paceline.core.specs import Spec
from paceline.errors import InputError

_METHOD = "action_masks"


class MaskMethod:
    """The outermost `action_masks()` among an env and its wrappers."""

    def __init__(self, layers: list[Any], spec: Spec) -> None:
        """`layers` go from the outermost wrapper to the one that has the method."""
        self._method, self._codec = getattr(layers[-1], _METHOD), ObservationCodec.of(spec)
        self._all_allowed = np.ones(sum(spec.branches), np.bool_)
        self._own_branches = _branches(layers[-1], spec)
        wrappers = layers[-2::-1]  # The innermost first.
        changing = (x for x in wrappers if _changes_actions(x, spec, self._own_branches))
        self._changing_wrapper = next((type(x).__name__ for x in changing), None)

    @classmethod
    def find(cls, env: Any, spec: Spec) -> "MaskMethod | None":
        layers = [env]
        while (inner := getattr(layers[-1], "env", None)) is not None and hasattr(inner, "step"):
            if any(inner is layer for layer in layers):
                break
            layers.append(inner)
        # Old gym's wrappers forward every attribute, so look first for the layer that defines it.
        for lookup in (inspect.getattr_static, getattr):
            for depth, layer in enumerate(layers):
                if lookup(layer, _METHOD, None) is not None and callable(getattr(layer, _METHOD)):
                    has_choices = spec.branches or _branches(layer, spec)
                    return cls(layers[: depth + 1], spec) if has_choices else None
        return None

    def added_to(self, info: Mapping[str, Any], obs: Any, status: int) -> dict[str, Any]:
        """`info` with an "action_mask" of the choices that all of the env's masks allow."""
        other = info.get("action_mask")
        if other is None and isinstance(obs, Mapping):
            other = obs.get("action_mask")
        mask = self._all_allowed
        if status <= Status.MIDDLE:
            mask = self._combined(other, is_final=False)
        elif status == Status.TRUNCATED:  # Targets bootstrap from the choices allowed here.
            try:
                mask = self._combined(other, is_final=True)
            except Exception:  # sb3-contrib never asks after an episode's end, so it may not work.
                mask = self._codec.mask(None, other, is_final=True)
        return {**info, "action_mask": mask.astype(np.int8)}  # The type that `Space.sample` takes.

    def _combined(self, other: Any, is_final: bool) -> Array:
        """[sum(branches)] booleans."""
        given = self._method()
        if given is None:
            raise InputError("action_masks() returned None. Give one 0 or 1 for each choice.")
        if self._changing_wrapper and not self._is_for_outer_space(given):
            if other is None:
                raise InputError(
                    f"The wrapper {self._changing_wrapper} changes the actions, so the "
                    "action_masks() of the env inside it does not describe them. Define "
                    "action_masks() on that wrapper, or on one around it."
                )
            return self._codec.mask(None, other, is_final)
        mask = self._codec.mask(None, given, is_final, "action_masks()")
        if other is None:
            return mask
        both = mask & self._codec.mask(None, other, is_final)
        return self._codec.mask(None, both, is_final, "action_masks() together with action_mask")

    def _is_for_outer_space(self, given: Any) -> bool:
        """An env may have been written with its wrapper in mind. Only the length can show that."""
        size = np.asarray(given, object).size
        return size == self._all_allowed.size != sum(self._own_branches)


def _branches(layer: Any, spec: Spec) -> tuple[int, ...]:
    try:
        return Spec(spec.observations, describe(layer.action_space, "action")).branches
    except (AttributeError, InputError):  # Only the outermost space has to be a supported one.
        return ()


def _changes_actions(wrapper: Any, spec: Spec, inner_branches: tuple[int, ...]) -> bool:
    is_action_wrapper = any(cls.__name__ == "ActionWrapper" for cls in type(wrapper).__mro__)
    return is_action_wrapper or _branches(wrapper, spec) != inner_branches

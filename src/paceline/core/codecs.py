"""Conversions between an env's own observations and actions, and Paceline's flat forms."""

import functools
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from paceline.core import trees
from paceline.core.rows import Array, Observations, Records
from paceline.core.spaces import Path, Space
from paceline.core.specs import Spec, leaf_name
from paceline.errors import InputError


class ShapeError(InputError):
    """An array's shape differs from the one that its space declares."""


class ObservationCodec:
    """Flattens observations and masks, and refuses those that contradict the declared spaces."""

    def __init__(self, spec: Spec) -> None:
        leaves = {leaf_name(path): (path, leaf) for path, leaf in spec.observations.leaves()}
        self._readers = [_reader(name, *leaf) for name, leaf in leaves.items()]
        self._dtypes = {name: spec.row_dtype[name].base for name in leaves}
        state = spec.state.leaves() if spec.state else ()
        self._state_readers = [_reader(leaf_name(path, "state"), path, x) for path, x in state]
        self._actions = spec.actions
        self._branch_starts = spec.branch_starts
        self._all_allowed = np.ones(sum(spec.branches), np.bool_)

    @staticmethod
    @functools.lru_cache(maxsize=32)
    def of(spec: Spec) -> "ObservationCodec":
        return ObservationCodec(spec)

    def encode(self, obs: Any) -> list[Array]:
        """The arrays of `obs` in the order of `Spec.inputs`. They may alias `obs`."""
        return [read(obs) for read in self._readers]

    def encode_state(self, state: Any) -> list[Array]:
        """The rest of `Spec.inputs`, from the env's `state()`."""
        return [read(state) for read in self._state_readers]

    def encode_batch(self, obs: Any, count: int) -> list[Array]:
        """`encode`, where every array has a first axis of `count` envs."""
        return [read(obs, count) for read in self._readers]

    def stack(self, observations: Sequence[Any]) -> Observations:
        """A batch for a policy. It checks for NaN, since no worker has checked these."""
        batch = {}
        for (name, dtype), read in zip(self._dtypes.items(), self._readers, strict=True):
            batch[name] = np.array(list(map(read, observations)), dtype)
            if dtype == np.float32 and b"\0" in np.isfinite(batch[name]).tobytes():
                raise InputError(f"{name} holds NaN or infinity. Give finite observations.")
        return batch

    def mask(
        self, obs: Any, given: Any, is_final: bool = False, name: str = "action_mask"
    ) -> Array:
        """The `given` mask, else the one inside `obs`, as [sum(branches)] booleans.

        `name` says where it came from, for messages.
        """
        if given is None and type(obs) is not np.ndarray and isinstance(obs, Mapping):
            given = obs.get("action_mask")
        if given is None or not self._all_allowed.size:
            return self._all_allowed
        values = _mask_values(given, self._actions, name)
        mask = values.astype(np.bool_)
        if values.dtype.kind in "if" and not (values >= 0).all():
            found = "negative numbers" if (values < 0).any() else "NaN"
            raise InputError(f"{name} holds {found}. Give 1 for allowed, else 0.")
        if mask.shape != self._all_allowed.shape:
            raise InputError(
                f"{name} has {mask.size} entries, but the action space has "
                f"{self._all_allowed.size} choices. Give one 0 or 1 for each choice."
            )
        if np.logical_or.reduceat(mask, self._branch_starts).all():
            return mask
        if is_final:
            return self._all_allowed
        raise InputError(
            f"{name} forbids every action (1 means allowed). "
            "Allow at least one, or end the episode."
        )

    def masks(self, obs: Any, given: Any, count: int) -> Array:
        """`mask` for `count` envs, [count, sum(branches)]. A row may forbid every action."""
        if given is None and isinstance(obs, Mapping):
            given = obs.get("action_mask")
        if given is None or not self._all_allowed.size:
            return np.ones((count, self._all_allowed.size), np.bool_)
        if not isinstance(given, np.ndarray) or given.dtype == object:  # Structured, or a list.
            rows = given if len(given) == count and not isinstance(given, Mapping) else None
            rows = trees.unbatch(given, "action_mask", count) if rows is None else rows
            parts = [_mask_values(row, self._actions, "action_mask") for row in rows]
            given = np.concatenate(parts)
        if given.size != count * self._all_allowed.size or not (given >= 0).all():
            raise InputError(
                f"action_mask is {reprlib.repr(given)}. Give a 0 or 1 for each of the "
                f"{self._all_allowed.size} choices, in each of the {count} envs."
            )
        return np.asarray(given.reshape(count, -1) != 0)


class ActionCodec:
    """Maps Paceline's actions into the env's space.

    Continuous elements are rescaled so that each finite bound lies at -1 or 1. `low` and
    `high` are the bounds on that scale, infinite where the env's are. Choices count from zero.
    """

    def __init__(self, spec: Spec) -> None:
        self._space = spec.actions
        leaves = [leaf for _, leaf in spec.actions.leaves()]
        boxes = [leaf for leaf in leaves if leaf.kind == "Box"]
        self._leaves: list[tuple[Space, slice]] = []  # With its continuous or discrete columns.
        for leaf in leaves:
            alike = (x for x, _ in self._leaves if (x.kind == "Box") == (leaf.kind == "Box"))
            start = sum(x.size for x in alike)
            self._leaves.append((leaf, slice(start, start + leaf.size)))
        self._env_low = np.array([x for leaf in boxes for x in leaf.low], np.float64)
        self._env_high = np.array([x for leaf in boxes for x in leaf.high], np.float64)
        starts = [x for leaf in leaves if leaf.kind != "Box" for x in leaf.low]
        self._starts = np.array(starts, np.int64)
        has_low, has_high = np.isfinite(self._env_low), np.isfinite(self._env_high)
        low = np.where(has_low, self._env_low, np.where(has_high, self._env_high - 2, -1))
        high = np.where(has_high, self._env_high, low + 2)
        self._centre, self._radius = (high + low) / 2, (high - low) / 2
        self.low = np.where(has_low, -1, -np.inf).astype(np.float32)
        self.high = np.where(has_high, 1, np.inf).astype(np.float32)
        self._readers = [_reader(action_name(p), p, leaf) for p, leaf in spec.actions.leaves()]
        self._branch_starts = spec.branch_starts

    @staticmethod
    @functools.lru_cache(maxsize=32)
    def of(spec: Spec) -> "ActionCodec":
        return ActionCodec(spec)

    def require_bounds(self, algorithm: str) -> None:
        if not np.isfinite([self.low, self.high]).all():
            raise InputError(
                f"{algorithm} squashes actions between their bounds, and {self._space} has "
                "infinite ones. Give the action space finite bounds, or use ppo."
            )

    def encode(self, action: Any, mask: Array) -> tuple[Array, Array]:
        """The continuous and discrete parts of an env's action, which `mask` must allow."""
        continuous, discrete = self.from_leaves([read(action)[None] for read in self._readers])
        if not mask[self._branch_starts + discrete[0]].all():
            raise InputError(f"The action {reprlib.repr(action)} is one that its mask forbids.")
        return continuous[0], discrete[0]

    def from_leaves(self, arrays: Sequence[Array]) -> tuple[Array, Array]:
        """The inverse of `leaves`. Continuous values are clipped to their bounds."""
        count = len(arrays[0])
        boxes, others = [np.zeros((count, 0))], [np.zeros((count, 0), np.int64)]
        for array, (leaf, _) in zip(arrays, self._leaves, strict=True):
            (boxes if leaf.kind == "Box" else others).append(array.reshape(count, -1))
        continuous, discrete = np.concatenate(boxes, 1), np.concatenate(others, 1) - self._starts
        if continuous.size:
            if not np.isfinite(continuous).all():
                raise InputError("The action holds NaN or infinity. Give a finite one.")
            scaled = (continuous - self._centre) / np.where(self._radius, self._radius, 1)
            continuous = np.clip(scaled, self.low, self.high)
        return continuous, discrete.astype(np.int32)

    def leaves(self, continuous: Any, discrete: Any, xp: Any = np) -> list[Any]:
        """Each array of the env's action, [N, *shape]. `xp` is `numpy` or `jax.numpy`."""
        if self._centre.size:
            continuous = self._centre + self._radius * continuous
            continuous = xp.minimum(xp.maximum(continuous, self._env_low), self._env_high)
        arrays = []
        for leaf, columns in self._leaves:
            if leaf.kind != "Box":
                part = discrete[:, columns] + self._starts[columns]
            elif leaf.dtype.startswith("float"):
                part = continuous[:, columns]
            else:
                part = xp.rint(continuous[:, columns]).astype(int)
            arrays.append(part.reshape(len(part), *leaf.shape))
        return arrays

    def decode(self, actions: Records) -> list[Any]:
        """One env action for each record. Each is inside the space and aliases no other."""
        if self._space.kind == "Discrete":  # The usual case is quickest as plain Python.
            start = int(self._space.low[0])
            return [start + row[0] for row in actions["discrete"].tolist()]
        arrays = self.leaves(actions["continuous"], actions["discrete"])
        batches = [
            x.tolist() if leaf.kind == "Discrete" else list(x.astype(leaf.dtype))
            for (leaf, _), x in zip(self._leaves, arrays, strict=True)
        ]
        if not self._space.children:
            return batches[0]
        return [self._space.assemble(iter(leaves)) for leaves in zip(*batches, strict=True)]


def _mask_values(mask: Any, space: Space, name: str) -> Array:
    try:
        values = _flatten(mask, space)
        if values.dtype.kind == "O":
            values = values.astype(np.float64)
        if values.dtype.kind in "fiub":
            return values
    except InputError:
        raise
    except (TypeError, ValueError):  # Ragged, or not numbers.
        pass
    raise InputError(f"{name} is {reprlib.repr(mask)}. Give one 0 or 1 for each choice.")


def _flatten(mask: Any, space: Space) -> Array:
    """A mask is either flat or structured like the action space. Dicts are matched by key."""
    if space.kind == "Box":
        return np.zeros(0)
    if mask is None:
        return np.ones(sum(n for _, x in space.leaves() if x.kind != "Box" for n in x.choices))
    if isinstance(mask, Mapping):
        children = dict(space.children)
        for key in mask.keys() - children.keys():
            raise InputError(f"action_mask has the key {key!r}, which {space} has not. Remove it.")
        return np.concatenate([_flatten(mask.get(key), child) for key, child in children.items()])
    if not isinstance(mask, list | tuple) or not mask or np.isscalar(mask[0]):
        return np.ravel(mask)
    if len(mask) == len(space.children):
        return _flatten(dict(zip(dict(space.children), mask, strict=True)), space)
    return np.concatenate([_flatten(part, space) for part in mask])


def action_name(path: Path) -> str:
    return "action" + leaf_name(path).removeprefix("obs")


def _reader(name: str, path: Path, leaf: Space) -> Callable[..., Array]:
    """A function that finds one array in an observation or an action, and checks it."""
    limits = _whole_number_limits(leaf)
    root = name.partition(".")[0]
    space = "observation_space" if root == "obs" else f"{root}_space"

    def read(obs: Any, count: int = 0) -> Array:
        shape = (count, *leaf.shape) if count else leaf.shape
        try:
            for key in path:
                obs = obs[key]
            array = np.asarray(obs)
            if leaf.kind == "Sequence":
                array = _padded(name, array.reshape(len(array), shape[1] - 1), shape[0])
        except InputError:
            raise
        except (LookupError, TypeError, ValueError):
            raise InputError(
                f"Cannot read {name} from {reprlib.repr(obs)}. "
                f"Give it the structure that {space} declares."
            ) from None
        if array.dtype.kind not in "fiub":
            raise InputError(f"{name} is {reprlib.repr(obs)}. Use numbers, as {leaf} declares.")
        if array.shape != shape:
            if array.squeeze().shape != tuple(n for n in shape if n != 1):
                raise ShapeError(
                    f"{name} has shape {array.shape}, but {space} declares {leaf.shape}"
                    f"{f' for each of {count} envs' if count else ''}. "
                    "Change one to match the other."
                )
            array = array.reshape(shape)
        if limits is not None and not (leaf.kind == "Box" and array.dtype == leaf.dtype):
            fits = (array >= limits[0]) & (array <= limits[1]) & (array == np.floor(array))
            if not fits.all():
                raise InputError(
                    f"{name} holds {array[~fits].flat[0]}, which does not fit the declared "
                    f"{leaf}. Use whole numbers in that range, or declare a float32 Box."
                )
        return array

    return read


def _padded(name: str, members: Array, most: int) -> Array:
    if len(members) > most:
        raise InputError(
            f"{name} has {len(members)} members, and there is room for {most}. Give its Sequence "
            "space a larger max_length attribute."
        )
    array = np.zeros((most, members.shape[1] + 1), np.float32)
    array[: len(members), :-1], array[: len(members), -1] = members, 1
    return array


def _whole_number_limits(leaf: Space) -> tuple[Any, Any] | None:
    if leaf.kind not in ("Box", "Sequence"):
        return np.reshape(leaf.low, leaf.shape), np.reshape(leaf.high, leaf.shape)
    if leaf.dtype.startswith("float"):
        return None
    if leaf.dtype == "bool":
        return 0, 1
    return np.iinfo(leaf.dtype).min, np.iinfo(leaf.dtype).max

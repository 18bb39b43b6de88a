"""The observation and action spaces of one kind of agent, and the record layouts that follow."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from paceline.core.spaces import Path, Space, describe
from paceline.errors import InputError, suggestion

_COUNTS = "max_agents", "streams", "max_group"
_IMPLIED_FORMS = {False: "plain", True: "unity"}  # What the stored key "open_ended" stands for.


def leaf_name(path: Path, root: str = "obs") -> str:
    """The name of one array of an observation: "obs", "obs.position", "obs.0"."""
    return ".".join([root, *map(str, path)])


@dataclass(frozen=True)
class Spec:
    """One behaviour: the agents of an env that share observation and action spaces.

    Inside Paceline every action is a continuous vector plus one choice per discrete branch,
    and every observation is a flat dict of arrays. `core.codecs` converts at the edges.
    """

    observations: Space
    actions: Space
    max_agents: int = 1
    """The most agents of this behaviour that one env holds at a time."""
    streams: int = 1
    """How many kinds of reward arrive with each step."""
    max_group: int = field(default=0, compare=False)
    """The most agents in one group, or 0 if that is not known."""
    has_sparse_slots: bool = False
    """`max_agents` is only a generous limit, so most slots are empty. Stored as "open_ended"."""
    export_form: str = "plain"
    """The form of ONNX file that the env's engine runs, and so the default for `export`."""
    engine_package: str = field(default="", compare=False)
    """The version of the engine's RL package, which the game's recordings do not state."""
    state: Space | None = None
    """The space of the env's `state()`, if rows hold that for a critic."""
    is_partial: bool = False
    """`observations` has only some of the env's keys."""

    @classmethod
    def from_spaces(cls, observation_space: Any, action_space: Any, max_agents: int = 1) -> "Spec":
        """From Gymnasium spaces. `max_agents` is the most such agents in one env at a time."""
        if not isinstance(max_agents, int | np.integer) or max_agents < 1:
            raise InputError(f"max_agents is {max_agents!r}. Give a whole number from 1.")
        spaces = describe(observation_space, "observation"), describe(action_space, "action")
        return cls(*spaces, int(max_agents))

    def has_spaces_of(self, other: "Spec") -> bool:
        """Whether a policy for this one fits `other`, whatever their numbers of agents."""
        observations = self.own_part_of(other.observations)
        return self.observations.is_like(observations) and self.actions.is_like(other.actions)

    def own_part_of(self, observations: Space) -> Space:
        """`observations`, without the keys that a partial spec does not have."""
        part = observations.filtered(lambda path: leaf_name(path) in self.inputs)
        return part if part and self.is_partial else observations

    def with_inputs(self, names: Collection[str]) -> "Spec":
        """With only these arrays of the observation, of which there must be at least one."""
        observations = self.observations.filtered(lambda path: leaf_name(path) in names)
        assert observations is not None
        return replace(self, observations=observations, is_partial=True)

    def inputs_under(self, keys: Collection[str], setting: str) -> set[str]:
        """The names of the arrays under these keys, such as "image" or "arm.position"."""
        paths = [path for path, _ in self.observations.leaves()]
        by_key: dict[str, set[str]] = {}
        for path in paths:
            for depth in range(1, len(path) + 1):
                by_key.setdefault(".".join(map(str, path[:depth])), set()).add(leaf_name(path))
        for key in (key for key in keys if key not in by_key):
            if not by_key:
                problem = f"the observation, {self.observations}, has no keys"
                raise InputError(f"{setting} names {key!r}, and {problem}. Leave it out.")
            is_unread = any(key == x.key for x in self.observations.unread)
            problem = "no network can read" if is_unread else "the observation does not have"
            raise InputError(f"{setting} names {key!r}, which {problem}. {suggestion(key, by_key)}")
        return {name for key in keys for name in by_key[key]}

    def stacked(self, frames: int) -> "Spec":
        """With a first axis of `frames` on every input."""
        if frames == 1:
            return self
        state = self.state and self.state.stacked(frames)
        return replace(self, observations=self.observations.stacked(frames), state=state)

    @cached_property
    def frames(self) -> int:
        return next(iter(self.inputs.values())).frames

    @cached_property
    def inputs(self) -> dict[str, Space]:
        """The arrays of an observation, and then those of any `state`, by name."""
        inputs = {leaf_name(path): leaf for path, leaf in self.observations.leaves()}
        state = self.state.leaves() if self.state else ()
        return inputs | {leaf_name(path, "obs_state"): leaf for path, leaf in state}

    @cached_property
    def continuous(self) -> int:
        """The length of an action's continuous part."""
        return sum(leaf.size for _, leaf in self.actions.leaves() if leaf.kind == "Box")

    @cached_property
    def branches(self) -> tuple[int, ...]:
        """The number of choices in each of an action's discrete branches."""
        leaves = [leaf for _, leaf in self.actions.leaves() if leaf.kind != "Box"]
        return tuple(n for leaf in leaves for n in leaf.choices)

    @cached_property
    def branch_starts(self) -> np.ndarray[Any, Any]:
        """Where each branch begins in a mask."""
        return np.cumsum([0, *self.branches])[:-1]

    @cached_property
    def row_dtype(self) -> np.dtype[np.void]:
        """An observation, with the reward that came with it. `core.rows` explains the fields."""
        fields: list[Any] = [
            *((name, np.int32) for name in ("env", "agent", "group", "team")),
            ("reward", np.float32, (self.streams,)),
            ("group_reward", np.float32),
            ("status", np.uint8),
            ("mask", np.bool_, (sum(self.branches),)),
            *((name, _stored_dtype(leaf), leaf.shape) for name, leaf in self.inputs.items()),
        ]
        return np.dtype(fields, align=True)

    @cached_property
    def action_dtype(self) -> np.dtype[np.void]:
        discrete = ("discrete", np.int32, (len(self.branches),))
        return np.dtype([("continuous", np.float32, (self.continuous,)), discrete])

    def decision_dtype(self, memory: int) -> np.dtype[np.void]:
        """An action, with what the policy knew when it chose: see `core.rows`."""
        return _decision_dtype(self.action_dtype, memory)

    def to_json(self) -> dict[str, Any]:
        data = {"observations": self.observations.to_json(), "actions": self.actions.to_json()}
        own: dict[str, Any] = {key: getattr(self, key) for key in _COUNTS}
        own["open_ended"] = self.has_sparse_slots
        if self.export_form != _IMPLIED_FORMS[self.has_sparse_slots]:
            own["export_form"] = self.export_form
        if self.state:
            own["state"] = self.state.to_json()
        if self.is_partial:
            own["is_partial"] = True
        return data | own

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Spec":
        spaces = Space.from_json(data["observations"]), Space.from_json(data["actions"])
        counts, is_sparse = {key: data[key] for key in _COUNTS}, bool(data["open_ended"])
        form = data.get("export_form", _IMPLIED_FORMS[is_sparse])
        spec = cls(*spaces, **counts, has_sparse_slots=is_sparse, export_form=form)
        state = Space.from_json(data["state"]) if "state" in data else None
        return replace(spec, state=state, is_partial=bool(data.get("is_partial")))

    def __str__(self) -> str:
        return f"observations {self.observations} and actions {self.actions}"


@cache
def _decision_dtype(action: np.dtype[np.void], memory: int) -> np.dtype[np.void]:
    extras: list[Any] = [("log_prob", np.float32), ("memory", np.float32, (memory,))]
    return np.dtype([("action", action), *extras, ("round", np.int64)])


def _stored_dtype(leaf: Space) -> type[np.generic]:
    if leaf.is_categorical:
        return np.int32
    is_small = leaf.kind == "MultiBinary" or leaf.dtype in ("uint8", "bool")
    return np.uint8 if is_small else np.float32

"""The observation and action spaces of one kind of agent, and the record layouts that follow."""

from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import numpy as np

from paceline.core.spaces import Path, Space, describe
from paceline.errors import InputError

_COUNTS = "max_agents", "streams", "max_group"
_IMPLIED_FORMS = {False: "plain", True: "unity"}  # What the stored key "open_ended" stands for.


def leaf_name(path: Path) -> str:
    """The name of one array of an observation: "obs", "obs.position", "obs.0"."""
    return ".".join(["obs", *map(str, path)])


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

    @classmethod
    def from_spaces(cls, observation_space: Any, action_space: Any, max_agents: int = 1) -> "Spec":
        """From Gymnasium spaces. `max_agents` is the most such agents in one env at a time."""
        if not isinstance(max_agents, int | np.integer) or max_agents < 1:
            raise InputError(f"max_agents is {max_agents!r}. Give a whole number from 1.")
        spaces = describe(observation_space, "observation"), describe(action_space, "action")
        return cls(*spaces, int(max_agents))

    def has_spaces_of(self, other: "Spec") -> bool:
        """Whether a policy for one fits the other, whatever their numbers of agents."""
        return self.observations.is_like(other.observations) and self.actions.is_like(other.actions)

    @cached_property
    def inputs(self) -> dict[str, Space]:
        """The arrays of an observation, by name."""
        return {leaf_name(path): leaf for path, leaf in self.observations.leaves()}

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
        return data | own

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Spec":
        spaces = Space.from_json(data["observations"]), Space.from_json(data["actions"])
        counts, is_sparse = {key: data[key] for key in _COUNTS}, bool(data["open_ended"])
        form = data.get("export_form", _IMPLIED_FORMS[is_sparse])
        return cls(*spaces, **counts, has_sparse_slots=is_sparse, export_form=form)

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

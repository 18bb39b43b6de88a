"""Gymnasium's spaces as plain values that can be compared, hashed and stored as JSON."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, cast, get_args

import numpy as np

from paceline.errors import InputError

Kind = Literal["Box", "Discrete", "MultiDiscrete", "MultiBinary", "Sequence", "Dict", "Tuple"]
Path = tuple[str | int, ...]


_USUAL_MAX_LENGTH = 32
_TEXT_SPACES = {"Text", "MissionSpace"}  # Gymnasium's, and MiniGrid's.
_REPLACEMENTS = {
    "Text": "Turn the text into numbers, such as a Discrete index or a MultiDiscrete of tokens.",
    "Graph": "Pad it to a fixed number of nodes, as a Dict of Boxes for the nodes and the edges.",
    "OneOf": "Use a Dict, with a Discrete for the choice and a key for each of the alternatives.",
    "Sequence": "Pad it to a Box or a MultiDiscrete of a fixed size.",
}
_AS_GOOD_AS_INFINITE = 1e30  # Envs often write float32's largest value to mean "no bound".


class UnreadKey(NamedTuple):
    """A key of a Dict observation whose space no network can read."""

    key: str
    space: str
    is_text: bool


class UnsupportedSpace(InputError):
    pass


@dataclass(frozen=True)
class Space:
    """A tree of arrays. `low` and `high` are inclusive, with one entry for each element."""

    kind: Kind
    shape: tuple[int, ...] = ()
    dtype: str = ""
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    children: tuple[tuple[str | int, "Space"], ...] = ()
    frames: int = 1
    """If above 1, the first axis is a stack of this many successive observations."""
    has_channels_first: bool = False
    """The env says that this is [channels, height, width]. Otherwise the axes are guessed."""
    unread: tuple[UnreadKey, ...] = field(default=(), compare=False)
    """The keys that are left out of `children`, at any depth."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_categorical(self) -> bool:
        return self.kind in ("Discrete", "MultiDiscrete")

    @property
    def choices(self) -> tuple[int, ...]:
        """How many values each element can take, for the discrete kinds."""
        return tuple(int(high - low) + 1 for low, high in zip(self.low, self.high, strict=True))

    def leaves(self, path: Path = ()) -> Iterator[tuple[Path, "Space"]]:
        if not self.children:
            yield path, self
        for key, child in self.children:
            yield from child.leaves((*path, key))

    def filtered(self, keep: Callable[[Path], bool], path: Path = ()) -> "Space | None":
        """With only the leaves whose path `keep` accepts. None if there are none."""
        if not self.children:
            return self if keep(path) else None
        kept = ((key, child.filtered(keep, (*path, key))) for key, child in self.children)
        children = tuple((key, child) for key, child in kept if child is not None)
        return Space(self.kind, children=children) if children else None

    def stacked(self, frames: int) -> "Space":
        """Each leaf with a new first axis of `frames`."""
        if self.children:
            return replace(self, children=tuple((k, x.stacked(frames)) for k, x in self.children))
        kind: Kind = "MultiDiscrete" if self.is_categorical else self.kind
        shape, bounds = (frames, *self.shape), (self.low * frames, self.high * frames)
        return Space(kind, shape, self.dtype, *bounds, (), frames, self.has_channels_first)

    def assemble(self, leaves: Iterator[Any]) -> Any:
        """Put values, in the order of `leaves()`, back into dicts and tuples."""
        if not self.children:
            return next(leaves)
        parts = {key: child.assemble(leaves) for key, child in self.children}
        return parts if self.kind == "Dict" else tuple(parts.values())

    def arrays(self, value: Any) -> list[Any]:
        """The inverse of `assemble`."""
        if not self.children:
            return [value]
        return [array for key, child in self.children for array in child.arrays(value[key])]

    def is_like(self, other: "Space") -> bool:
        """Whether kinds, shapes and bounds match. Float precision is ignored."""
        return self._outline() == other._outline()

    def _outline(self) -> list[tuple[Any, ...]]:
        return [
            (path, x.kind, x.shape, x.low, x.high, x.kind == "Box" and x.dtype in ("uint8", "bool"))
            for path, x in self.leaves()
        ]

    def to_json(self) -> dict[str, Any]:
        if self.children:
            return {"kind": self.kind, "children": [[k, v.to_json()] for k, v in self.children]}
        # Bounds are strings because JSON has no infinity.
        bounds = {"low": [repr(x) for x in self.low], "high": [repr(x) for x in self.high]}
        layout = {"has_channels_first": True} if self.has_channels_first else {}
        return {"kind": self.kind, "shape": [*self.shape], "dtype": self.dtype, **bounds, **layout}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Space":
        if "children" in data:
            children = tuple((key, cls.from_json(child)) for key, child in data["children"])
            return cls(data["kind"], children=children)
        low, high = (tuple(map(float, data[bound])) for bound in ("low", "high"))
        leaf = cls(data["kind"], tuple(data["shape"]), data["dtype"], low, high)
        return replace(leaf, has_channels_first=bool(data.get("has_channels_first")))

    def __str__(self) -> str:
        if self.children:
            return f"{self.kind}({', '.join(f'{k}: {child}' for k, child in self.children)})"
        if self.kind == "Discrete":
            start = f", start={self.low[0]:.0f}" if self.low[0] else ""
            return f"Discrete({self.choices[0]}{start})"
        if self.kind == "MultiDiscrete":
            return f"MultiDiscrete({list(self.choices)})"
        bounds = f"{min(self.low):g}, {max(self.high):g}, " if self.low else ""
        return f"{self.kind}({bounds}{self.shape}, {self.dtype})"


def image_axes(leaf: Space) -> tuple[int, int] | None:
    """The axes of height and width, if `leaf` is an image. All the others are channels."""
    if leaf.frames > 1:
        axes = image_axes(replace(leaf, shape=leaf.shape[1:], frames=1))
        return axes and (axes[0] + 1, axes[1] + 1)
    shape = leaf.shape
    if leaf.is_categorical or leaf.kind == "Sequence" or not 2 <= len(shape) <= 4:
        return None
    if len(shape) == 2:  # A table of floats is more likely a list of things than an image.
        return (0, 1) if leaf.dtype in ("uint8", "bool") and min(shape) >= 8 else None
    possible = [1] if leaf.has_channels_first else [len(shape) - 3, len(shape) - 2]
    starts = [at for at in possible if min(shape[at : at + 2]) >= 5]
    squarest = min(starts, key=lambda at: abs(np.log(shape[at] / shape[at + 1])), default=None)
    return None if squarest is None else (squarest, squarest + 1)


def describe(space: Any, role: Literal["observation", "action"], path: Path = ()) -> Space:
    """Convert a Gymnasium space. Classes are matched by name, so old `gym`'s work too."""
    if isinstance(space, Space):
        return space
    names = [cls.__name__ for cls in type(space).__mro__]
    kind = cast("Kind | None", next((name for name in names if name in get_args(Kind)), None))
    if kind == "Sequence" and role == "observation" and hasattr(space.feature_space, "low"):
        # Padded with rows of zeros. A last column of ones tells the real rows from those.
        padded = getattr(space, "max_length", _USUAL_MAX_LENGTH), space.feature_space.low.size + 1
        return Space(kind, padded, "float32")
    if kind is None or kind == "Sequence":
        raise UnsupportedSpace(
            f"{_title(space, role, path)} is not supported. {advice(names[0], role)}"
        )
    if kind == "Dict" and role == "observation" and space.spaces:
        return _describe_observation_keys(space, path)
    if kind in ("Dict", "Tuple"):
        items = space.spaces.items() if kind == "Dict" else enumerate(space.spaces)
        described = Space(
            kind, children=tuple((k, describe(v, role, (*path, k))) for k, v in items)
        )
        is_empty = not described.children
    else:
        shape = tuple(int(n) for n in space.shape)
        described = Space(kind, shape, np.dtype(space.dtype).name, *_bounds(space, kind, role))
        is_empty = described.size == 0
    if is_empty:
        raise InputError(f"{_title(space, role, path)} is empty. Give it at least one element.")
    return described


def advice(kind: str, role: str) -> str:
    """What to use in place of an unsupported kind of space."""
    if kind == "Sequence" and role == "observation":
        return "Make it a Sequence of a Box, or pad it to a Box of a fixed size."
    usual = "Use Box, Discrete, MultiDiscrete or MultiBinary, alone or inside a Dict or Tuple."
    return _REPLACEMENTS.get(kind, usual)


def _title(space: Any, role: str, path: Path) -> str:
    place = "".join(f"[{key!r}]" for key in path)
    return f"{role}_space{place}, which is {space!r},"


def _describe_observation_keys(space: Any, path: Path) -> Space:
    """Unsupported keys are set aside. The agent's settings decide whether it can do without."""
    children, unread, errors = [], [], []
    for key, child in space.spaces.items():
        try:
            children.append((key, described := describe(child, "observation", (*path, key))))
            unread += [x._replace(key=f"{key}.{x.key}") for x in described.unread]
        except UnsupportedSpace as error:
            kinds = [cls.__name__ for cls in type(child).__mro__]
            unread.append(UnreadKey(str(key), kinds[0], not _TEXT_SPACES.isdisjoint(kinds)))
            errors.append(error)
    if not children:
        raise errors[0]
    return Space("Dict", children=tuple(children), unread=tuple(unread))


def _bounds(space: Any, kind: Kind, role: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
    if kind == "Box":
        if role == "observation":
            return (), ()  # Often loose or wrong, and never needed: normalisers measure instead.
        bounds = np.array([space.low, space.high], np.float64)
        is_finite = abs(bounds) < _AS_GOOD_AS_INFINITE
        low, high = np.where(is_finite, bounds, np.copysign(np.inf, bounds))
    elif kind == "MultiBinary":
        low, high = np.zeros(space.shape), np.ones(space.shape)
    else:
        count = np.asarray(space.n if kind == "Discrete" else space.nvec, np.float64)
        low = np.zeros_like(count) + getattr(space, "start", 0)
        high = low + count - 1
    return tuple(np.ravel(low).tolist()), tuple(np.ravel(high).tolist())

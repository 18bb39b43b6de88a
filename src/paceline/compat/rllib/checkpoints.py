"""The folder that `Algorithm.save` writes: the agent, the config and the counters."""

import contextlib
import json
import shutil
import time
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from paceline.agents.agent import Agent
from paceline.compat.rllib.config import AlgorithmConfig
from paceline.compat.rllib.results import Totals
from paceline.core.archive import write_atomically
from paceline.errors import InputError
from paceline.runs.folder import FORMAT_VERSION, RunFolder, StrPath, check_version
from paceline.settings import names

_AGENT, _STATE = "agent.safetensors", "algorithm.json"
_TAGS: dict[str, Any] = {"!tuple": tuple, "!dict": dict, "!path": Path}


class Checkpoint(str):
    """A folder's path. It also has the attributes of what RLlib's current `save` returns."""

    __slots__ = ()

    @property
    def checkpoint(self) -> Self:
        return self

    @property
    def path(self) -> str:
        return str(self)

    def to_directory(self, path: StrPath | None = None) -> str:
        """A copy at `path`, or else this folder itself."""
        if path is None or Path(path).expanduser().resolve() == Path(self).resolve():
            return self.path
        return str(shutil.copytree(self, Path(path).expanduser(), dirs_exist_ok=True))

    @contextlib.contextmanager
    def as_directory(self) -> Iterator[str]:
        yield self.path


class SavedAlgorithm(NamedTuple):
    weights: Path
    algorithm: str
    totals: Totals
    options: dict[str, Any]
    saved_at: float

    def config(self) -> AlgorithmConfig:
        for key, value in self.options.items():
            if names.UNSTORED in str(value):
                raise InputError(
                    f"{self.weights.parent} could not store its {key}, which holds an object of "
                    "your own. Build the config again, and call restore."
                )
        return AlgorithmConfig.named(self.algorithm).from_dict(self.options)


def name_at(iteration: int) -> str:
    return f"checkpoint_{iteration:06}"


def inside(folder: StrPath) -> list[Checkpoint]:
    """The complete checkpoints in `folder`, in order of iteration."""
    states = Path(folder).glob(f"checkpoint_*/{_STATE}")
    return sorted((Checkpoint(path.parent) for path in states), key=lambda x: (len(x), x))


def write(path: StrPath, agent: Agent, config: AlgorithmConfig, totals: Totals) -> Checkpoint:
    folder = Path(path).expanduser().absolute()
    options = config.to_dict()
    if callable(env := options["env"]) and names.UNSTORED not in (name := names.name_of(env)):
        options["env"] = name.replace(":", ".")  # RLlib accepts a class's dotted name as an env.
    state = {
        "version": FORMAT_VERSION,
        "algorithm": config.name,
        "saved_at": time.time(),
        "totals": totals._asdict(),
        "config": _encoded(options),
    }
    agent.save(folder / _AGENT)
    write_atomically(folder / _STATE, json.dumps(state, indent=1).encode())
    return Checkpoint(folder)


def read(path: StrPath) -> SavedAlgorithm:
    """`path` is a checkpoint, or a folder of them, in which case the last one saved is read."""
    if not (folder := Path(path).expanduser()).exists():
        raise InputError(f"There is no checkpoint at {path}. Give the path that save() returned.")
    if (folder / _STATE).exists():
        return _read_one(folder)
    if found := [_read_one(Path(x)) for x in inside(folder)]:
        return max(found, key=lambda stored: stored.saved_at)
    if runs := [x for x in (folder, folder.parent) if RunFolder(x).config.exists()]:
        raise InputError(f"{path} has nothing from save(). paceline.load reads {runs[0]}.")
    raise InputError(
        f"{path} is not a checkpoint from this save(). RLlib's own are pickles, which are not read."
    )


def _read_one(folder: Path) -> SavedAlgorithm:
    path = folder / _STATE
    try:
        state = dict(json.loads(path.read_bytes(), object_hook=_decoded))
        check_version(state.get("version"), path)
        totals, saved_at = Totals(**state["totals"]), float(state.get("saved_at", 0))
        options = dict(state["config"])
        return SavedAlgorithm(folder / _AGENT, state["algorithm"], totals, options, saved_at)
    except InputError:
        raise
    except (OSError, ValueError, TypeError, KeyError):
        fix = f"Give another checkpoint. paceline.load still reads its {_AGENT}."
        raise InputError(f"{path} is damaged. {fix}") from None


def _encoded(value: Any) -> Any:
    """For JSON. Tags keep the types of tuples, paths and dict keys. Objects become a marker."""
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) in (dict, OrderedDict):
        if all(type(key) is str and key not in _TAGS for key in value):
            return {key: _encoded(item) for key, item in value.items()}
        return {"!dict": [[_encoded(key), _encoded(item)] for key, item in value.items()]}
    if type(value) in (list, tuple):
        items = [_encoded(item) for item in value]
        return items if type(value) is list else {"!tuple": items}
    if isinstance(value, Path):
        return {"!path": str(value)}
    is_plain = type(value) in (str, int, float, bool, type(None))
    return value if is_plain else f"{names.UNSTORED}{type(value).__name__}>"


def _decoded(value: dict[str, Any]) -> Any:
    tag = next(iter(value), "")
    return _TAGS[tag](value[tag]) if tag in _TAGS else value

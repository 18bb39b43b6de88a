"""The folder that `Algorithm.save` writes: the agents, the config and the counters."""

import contextlib
import json
import math
import shutil
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from paceline.agents.agent import Agent
from paceline.compat.rllib import encoding
from paceline.compat.rllib.config import AlgorithmConfig
from paceline.compat.rllib.envs.layout import Layout
from paceline.compat.rllib.names.stand_ins import FlattenObservations
from paceline.compat.rllib.options import note
from paceline.compat.rllib.results import Totals
from paceline.compat.rllib.translating import custom_models
from paceline.compat.rllib.translating.policies import PolicySpec, read_policies
from paceline.core import archive
from paceline.core.files import write_atomically
from paceline.core.specs import Spec
from paceline.display import console
from paceline.errors import InputError
from paceline.runs import loading
from paceline.runs.folder import FORMAT_VERSION, RunFolder, StrPath, check_version

AGENTS, STATE = "agent.safetensors", "algorithm.json"
_CALLBACKS = "callbacks_class", "callback_functions"


class Checkpoint(str):
    """A folder's path. It also has the attributes of what RLlib's current `save` returns."""

    __slots__ = ()

    @property
    def checkpoint(self) -> Self:
        return self

    @property
    def path(self) -> str:
        return str(self)

    @classmethod
    def from_directory(cls, path: StrPath) -> Self:
        return cls(path)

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
    config_key: str
    """From `encoding.remember`."""
    scripted: dict[str, Spec]
    """As in `Layout`."""

    def config(self, needed: Any = None, **given: Any) -> AlgorithmConfig:
        """With the options that are `given`. Of the rest, only those `needed` must be there."""
        options, lost = encoding.revived(self.options, self.config_key)
        for key in (key for key in lost if key not in given and (not needed or key in needed)):
            if key not in _CALLBACKS:
                raise InputError(
                    f"{self.weights.parent} could not store its {key}, which holds an object of "
                    "your own. Build the config again, and call restore."
                )
            note("The checkpoint's callbacks are not defined in this program, so they are off.")
        return AlgorithmConfig.named(self.algorithm).from_dict(options | given)


def name_at(iteration: int) -> str:
    return f"checkpoint_{iteration:06}"


def inside(folder: StrPath) -> list[Checkpoint]:
    """The complete checkpoints in `folder`, in order of iteration."""
    states = Path(folder).glob(f"checkpoint_*/{STATE}")
    return sorted((Checkpoint(path.parent) for path in states), key=lambda x: (len(x), x))


def write(
    path: StrPath,
    agents: Mapping[str, Agent],
    config: AlgorithmConfig,
    totals: Totals,
    layout: Layout = Layout(),  # noqa: B008
    config_key: str = "",
) -> Checkpoint:
    folder = Path(path).expanduser().absolute()
    state = {
        "version": FORMAT_VERSION,
        "algorithm": config.name,
        "saved_at": time.time(),
        "totals": totals._asdict(),
        "config": encoding.encoded(_storable(config.to_dict(), layout)),
        "config_key": config_key,
        "scripted": {policy: spec.to_json() for policy, spec in layout.scripted.items()},
    }
    write_agents(folder / AGENTS, agents, is_multi_agent=bool(layout.shares))
    write_atomically(folder / STATE, json.dumps(state, indent=1).encode())
    return Checkpoint(folder)


def write_agents(path: Path, agents: Mapping[str, Agent], is_multi_agent: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    saved = {policy: agent.to_archive() for policy, agent in agents.items()}
    archive.write(path, loading.pack(saved) if is_multi_agent else saved.popitem()[1])


def _storable(options: dict[str, Any], layout: Layout) -> dict[str, Any]:
    """With data in place of the usual lambdas, and without the spaces that the env can give."""
    if len(read_policies(options)) == 1:
        options["policy_mapping_fn"] = None
    elif layout.fixed_mapping:
        options["policy_mapping_fn"] = dict(layout.fixed_mapping)
    if callable(options["policies_to_train"]):
        options["policies_to_train"] = [k for k, x in read_policies(options).items() if x.learns]
    options["env_to_module_connector"] = (
        FlattenObservations if custom_models.flattens(options) else None
    )
    if isinstance(policies := options["policies"], Mapping):
        specs = {
            k: x if isinstance(x, PolicySpec) else PolicySpec(*x or ()) for k, x in policies.items()
        }
        blank = {"observation_space": None, "action_space": None}
        options["policies"] = {name: replace(spec, **blank) for name, spec in specs.items()}
    return options


def read(path: StrPath) -> SavedAlgorithm:
    """`path` is a checkpoint, or a folder of them, from which the last undamaged one is read."""
    if not (folder := Path(path).expanduser()).exists():
        raise InputError(f"There is no checkpoint at {path}. Give the path that save() returned.")
    if (folder / STATE).exists():
        return _read_one(folder)
    if found := inside(folder):
        return _last_undamaged(found)
    if runs := [x for x in (folder, folder.parent) if RunFolder(x).config.exists()]:
        raise InputError(f"{path} has nothing from save(). paceline.load reads {runs[0]}.")
    raise InputError(
        f"{path} is not a checkpoint from this save(). RLlib's own are pickles, which are not read."
    )


def _last_undamaged(found: list[Checkpoint]) -> SavedAlgorithm:
    readable, problems = list[SavedAlgorithm](), list[InputError]()
    for checkpoint in found:
        try:
            readable.append(_read_one(Path(checkpoint)))
        except InputError as error:
            problems.append(error)
    for stored in sorted(readable, key=lambda stored: stored.saved_at, reverse=True):
        try:
            archive.read(stored.weights)
        except InputError as error:
            problems.append(error)
        else:
            for problem in problems:
                console.warn(
                    f"Warning: {str(problem).partition('. ')[0]}. Using {stored.weights.parent}."
                )
            return stored
    raise problems[0]


def _first_target_entropy(weights: Path) -> dict[str, float]:
    """What "auto" came to for a discrete SAC of the first release, in RLlib's units."""
    agent = archive.read_header(weights)["agent"]
    spec = Spec.from_json(agent["spec"])
    if agent["algo"] != "sac" or spec.continuous:
        return {}
    most = sum(map(math.log, spec.branches))
    return {"target_entropy": agent["settings"]["target_entropy_share"] * most}


def _read_one(folder: Path) -> SavedAlgorithm:
    path = folder / STATE
    try:
        state = dict(encoding.loads(path.read_bytes()))
        check_version(state.get("version"), path)
        totals, saved_at = Totals(**state["totals"]), float(state.get("saved_at", 0))
        scripted = {k: Spec.from_json(x) for k, x in state.get("scripted", {}).items()}
        options = dict(state["config"])
        if "config_key" not in state:  # The first release did not write it.
            options |= _first_target_entropy(folder / AGENTS)
        config = options, saved_at, state.get("config_key", ""), scripted
        return SavedAlgorithm(folder / AGENTS, state["algorithm"], totals, *config)
    except InputError:
        raise
    except (OSError, ValueError, TypeError, KeyError):
        fix = f"Give another checkpoint. paceline.load still reads its {AGENTS}."
        raise InputError(f"{path} is damaged. {fix}") from None

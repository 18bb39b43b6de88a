"""`initialize_from`: a new agent takes a saved one's weights, or those of them that fit."""

import re
from collections.abc import Callable, Mapping

import numpy as np

from paceline.agents.agent import Agent
from paceline.core.archive import Archive
from paceline.core.rows import Array
from paceline.core.specs import Spec
from paceline.errors import InputError

_NOT_LAYERS = "optimizer/", "target/", "normalizer/"
_MOST_ROWS = 1000
"""What a grown normaliser counts as seen, so that it soon learns the scale of a new sensor."""


def initialize(agent: Agent, state: Archive, partly: bool, warn: Callable[[str], None]) -> None:
    saved, own = state.header["agent"], agent.algorithm.model_dump(mode="json")
    if not agent.can_start_from(saved["algo"], state.arrays):
        raise InputError(f"{_misfit('algo', saved['algo'], agent.algorithm.name)} Use the same.")
    spec, theirs = Spec.from_json(saved["spec"]), own | saved["settings"]
    keys = agent.algorithm.structural_keys
    misfits = [_misfit(key, theirs[key], own[key]) for key in keys if theirs[key] != own[key]]
    if not agent.spec.has_spaces_of(spec):
        wrappers = ", ".join(saved.get("wrappers", ()))
        hint = f" That agent's env had the wrappers {wrappers}." if wrappers else ""
        misfits.insert(0, _misfit("env", spec, agent.spec) + hint)
    if misfits and not partly:
        raise InputError(f"{misfits[0]} Use the same, or take what fits with --initialize-partly.")
    if not partly:
        agent.start_from(state.arrays)
        return
    fresh = agent.arrays()
    grown = with_new_sensors(state.arrays, spec, fresh, agent.spec)
    arrays = {**state.arrays, **grown}
    fitting = {k: x for k, x in arrays.items() if k in fresh and x.shape == fresh[k].shape}
    is_same_algorithm = saved["algo"] == agent.algorithm.name
    wanted = [key for key in fresh if is_same_algorithm or key in arrays]
    if not _layers(fitting):
        raise InputError("None of the saved weights fit this agent. Leave out initialize_from.")
    agent.start_from({key: fitting.get(key, fresh[key]) for key in wanted})
    message = "Took the saved weights that fit."
    if grown:
        message += " Each new sensor starts with no effect."
    left = _layers({key: fresh[key] for key in wanted if key not in fitting})
    warn(f"{message} {'These start anew: ' + ', '.join(left) if left else 'None was left out'}.")


def with_new_sensors(
    saved: Mapping[str, Array], saved_spec: Spec, fresh: Mapping[str, Array], spec: Spec
) -> dict[str, Array]:
    """The saved input layers and normalisers, widened for vectors that are new, or have grown.

    A layer's first rows read the vectors, in order. Its other rows read whatever follows them, such
    as a CNN's output or a critic's action. A vector is taken to grow at its end.
    """
    before, after = _sensors(saved_spec), _sensors(spec)
    if not (before and {*before} < {*after}):
        return {}
    place = {sensor: row for row, sensor in enumerate(after)}
    rows, added = [place[sensor] for sensor in before], len(after) - len(before)
    grown = {}
    for key in saved.keys() & fresh.keys():
        old, new = saved[key], np.zeros_like(fresh[key])
        is_layer = key.endswith("/weight") and old.ndim == 2
        if is_layer and new.shape == (len(old) + added, old.shape[1]):
            new[rows], new[len(after) :] = old[: len(before)], old[len(before) :]
            grown[key] = new
        elif key.startswith("normalizer/obs") and old.ndim == 1 and len(new) > len(old):
            new[: len(old)], count = old, f"{key.rpartition('/')[0]}/rows"
            grown |= {key: new, count: np.asarray(np.minimum(saved[count], _MOST_ROWS))}
    return grown


def _sensors(spec: Spec) -> list[tuple[str, int]]:
    """The columns of a network's input. Nothing, unless all but its images are plain vectors."""
    flat = {name: leaf for name, leaf in spec.inputs.items() if len(leaf.shape) < 3}
    if any(leaf.kind != "Box" or len(leaf.shape) != 1 for leaf in flat.values()):
        return []
    return [(name, index) for name, leaf in flat.items() for index in range(leaf.size)]


def _layers(arrays: Mapping[str, Array]) -> list[str]:
    """Their names as a person would list them. An agent of the user's own has no "weights/"."""
    names = (key for key, x in arrays.items() if x.size and not key.startswith(_NOT_LAYERS))
    return list(dict.fromkeys(re.sub(r"^weights/|/(weight|bias)$", "", key) for key in names))


def _misfit(key: str, theirs: object, ours: object) -> str:
    return (
        f"The saved weights do not fit: that agent's {key} is {theirs}, and this run's is {ours}."
    )

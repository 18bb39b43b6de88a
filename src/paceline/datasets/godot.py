"""The Godot plugin's demonstrations: a JSON list of episodes, each [observations, actions].

An episode has one more observation than actions. The file has no rewards, and states no spaces.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

from paceline.core.rows import Array, Status
from paceline.core.specs import Spec
from paceline.datasets import json_files
from paceline.datasets.options import ReadOptions
from paceline.errors import InputError
from paceline.replay import recording
from paceline.replay.recording import Recording

_CLIPPED = (
    "Some continuous actions lie outside -1 to 1, and are clipped. Have get_action return them on "
    "the scale that set_action takes."
)


def read(path: Path, spec: Spec | None, options: ReadOptions) -> Recording | None:
    if spec is None:
        raise InputError(
            f"{path} is a Godot recording, which does not say which actions are discrete. Give the "
            "game as the env, or give its spaces."
        )
    if len(spec.inputs) > 1:
        raise InputError(
            f'{path} holds only the observation "obs", and the env has {spec.observations}. Put '
            "all its values under that key."
        )
    episodes, (name,) = _episodes(path), spec.inputs
    rows, actions = recording.blank(spec, sum(len(obs) for obs, _ in episodes), str(path))
    leaves = [leaf for _, leaf in spec.actions.leaves()]
    is_continuous = np.repeat([x.kind == "Box" for x in leaves], [x.size for x in leaves])
    rows["status"], stop = Status.MIDDLE, 0
    for number, (obs, taken) in enumerate(episodes, 1):
        start, stop, where = stop, stop + len(obs), f"{path}, in episode {number:,}"
        values = _table(obs, spec.inputs[name].size, f"{where}: an observation")
        rows[name][start:stop] = values.reshape(rows[name][start:stop].shape)
        rows["status"][[stop - 1, start]] = Status.TERMINATED, Status.FIRST
        values = _table(taken, len(is_continuous), f"{where}: an action")
        if (choices := values[:, ~is_continuous]).size and (choices % 1 != 0).any():
            raise InputError(
                f"{where}: a discrete action is not a whole number. Have get_action return the "
                f"values in the order of {spec.actions}."
            )
        actions["continuous"][start + 1 : stop] = values[:, is_continuous]
        actions["discrete"][start + 1 : stop] = np.clip(choices, -1, 2**30)
    continuous = actions["continuous"]
    if (np.abs(continuous) > 1.001).any():
        options.warn(str(path), _CLIPPED)
    np.clip(continuous, -1, 1, out=continuous, where=np.isfinite(continuous))
    return Recording.of(spec, rows, actions, str(path))


def _episodes(path: Path) -> list[Any]:
    text = json_files.read_text(path)
    try:
        episodes: list[Any] = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is cut short, or damaged ({error}). Record it again.") from None
    for number, episode in enumerate(episodes, 1):
        match episode:
            case [list(obs), list(actions)] if len(obs) == len(actions) + 1:
                pass
            case _:
                raise InputError(
                    f"{path}: episode {number:,} should be [observations, actions], with one more "
                    "observation than actions. Record it with the Godot RL Agents plugin."
                )
    return episodes


def _table(values: list[Any], width: int, what: str) -> Array:
    """[len(values), width]. What is not finite is refused later, with its step."""
    try:
        with np.errstate(over="ignore"):
            return np.array(values, np.float32).reshape(len(values), width)
    except (TypeError, ValueError, OverflowError):
        raise InputError(
            f"{what} is not a list of {width} numbers, as the env's is. Use a recording of the "
            "same game."
        ) from None

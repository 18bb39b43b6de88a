"""Reads a Minari dataset that is on disk, in either of its formats, with Minari's own reader."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from paceline.core.codecs import ActionCodec
from paceline.core.rows import Records, Status
from paceline.core.specs import Spec
from paceline.datasets import columns
from paceline.datasets.options import ReadOptions
from paceline.errors import InputError, install_command, require_extra
from paceline.replay import recording
from paceline.replay.recording import Recording

_METADATA = "metadata.json"


def data_folder(path: Path) -> Path | None:
    """If `path` is a dataset's folder, the `data` folder in it, or a file in that."""
    places = (path / "data", path) if path.is_dir() else (path.parent,)
    if path.is_file() and path.name not in (_METADATA, "main_data.hdf5"):
        return None
    found = (x for x in places if (x / _METADATA).is_file())
    return next((x for x in found if (x / "main_data.hdf5").exists() or (x / "0").is_dir()), None)


def refuse_incomplete(path: Path) -> None:
    """For a folder in which nothing could be read."""
    if any((path / "data" / name).exists() for name in (_METADATA, "main_data.hdf5")):
        raise InputError(
            f"The Minari dataset {path} is incomplete: its folder data needs both {_METADATA} and "
            "the episodes. Copy it again."
        )


def refuse_id_or_namespace(path: Path) -> None:
    is_id = not path.exists() and re.fullmatch(r".+-v\d+", path.name)
    if is_id or (path / "namespace_metadata.json").exists():
        raise InputError(
            f"{path} {'does not exist' if is_id else 'holds several datasets'}. Give the folder of "
            "one Minari dataset, which is usually ~/.minari/datasets/ID. Paceline downloads none."
        )


def read(folder: Path, spec: Spec | None, options: ReadOptions) -> Recording:
    require_extra("minari", "minari")
    from minari.dataset.minari_storage import MinariStorage

    try:
        # Without the spaces, Minari would import and build whichever env the file names.
        if {"observation_space", "action_space"} - MinariStorage.read_raw_metadata(folder).keys():
            raise InputError(
                f"{folder / _METADATA} lacks the observation_space or the action_space. Save the "
                "dataset again with a newer Minari, which stores both."
            )
        storage = MinariStorage.read(folder)
        spec = Spec.from_spaces(storage.observation_space, storage.action_space)
        count = int(storage.total_steps + storage.total_episodes)
        (rows, actions), start = recording.blank(spec, count, str(folder)), 0
        for episode in storage.get_episodes(range(storage.total_episodes)):
            if (stop := start + len(episode["rewards"]) + 1) > count:
                raise ValueError(f"it has more steps than {_METADATA} says")
            _fill(rows[start:stop], actions[start:stop], spec, episode)
            start = stop
    except InputError:
        raise
    except ImportError as error:  # For its format.
        raise InputError(f"Cannot read {folder}: {error}. {install_command('minari')}") from None
    except Exception as error:
        cause = error if isinstance(error, ValueError) else repr(error)
        raise InputError(
            f"Cannot read the Minari dataset {folder}: {cause}. Copy it again."
        ) from None
    return Recording.of(spec, rows[:start], actions[:start], str(folder))


def _fill(rows: Records, actions: Records, spec: Spec, episode: dict[str, Any]) -> None:
    """An episode of T steps has T + 1 observations, and so as many rows."""
    steps, name = len(rows) - 1, f"episode {episode['id']}'s"
    if not steps:
        return
    arrays = zip(
        spec.inputs.items(), spec.observations.arrays(episode["observations"]), strict=True
    )
    for (key, leaf), values in arrays:
        (rows[key],) = columns.leaves(f"{name} {key}", values, leaf, steps + 1)
    chosen = zip(spec.actions.leaves(), spec.actions.arrays(episode["actions"]), strict=True)
    leaves = [columns.shaped(f"{name} actions", x, steps, leaf.shape) for (_, leaf), x in chosen]
    actions["continuous"][1:], actions["discrete"][1:] = ActionCodec.of(spec).from_leaves(leaves)
    rows["reward"][1:, 0], rows["status"][1:] = episode["rewards"], Status.MIDDLE
    rows["status"][-1] = Status.after(np.ravel(episode["terminations"])[-1], truncated=True)
    if "obs.action_mask" in spec.inputs and spec.inputs["obs.action_mask"].size == sum(
        spec.branches
    ):
        rows["mask"] = rows["obs.action_mask"].reshape(len(rows), -1) != 0

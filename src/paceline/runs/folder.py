"""A run folder: the names in it, and the rules for taking one over."""

import itertools
import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paceline.data.archive import write_atomically
from paceline.errors import InputError
from paceline.runs import lock
from paceline.settings import text

FORMAT_VERSION = 1
"""Of every text file that Paceline stores. It stands in config.yaml and in each .json file."""

HAND_WRITTEN = "hand_written"
"""The key in config.yaml that marks the folder of a `RunLog`."""

StrPath = str | os.PathLike[str]


class RunFolder:
    def __init__(self, path: StrPath) -> None:
        self.path = Path(path).expanduser()
        root = self.path.absolute()  # The user's code may change directory during the run.
        self.root, self.checkpoints = root, root / "checkpoints"
        self.config, self.summary = root / "config.yaml", root / "summary.json"
        self.metrics, self.events = root / "metrics.jsonl", root / "events.jsonl"
        self.status, self.log = root / "status.json", root / "output.log"
        self.game_logs, self.pictures = root / "run_logs", root / "pictures"
        self.identity, self.edits = root / "run.json", root / "edits"

    @classmethod
    def existing(cls, path: StrPath) -> "RunFolder":
        folder = cls(path)
        if not folder.config.is_file():
            found = "has no config.yaml" if folder.root.exists() else "does not exist"
            raise InputError(f"{folder.path} {found}. Give the folder that training wrote (--out).")
        return folder

    def read_config(self) -> dict[str, Any]:
        values = text.read_file(self.config).values
        if "version" not in values:
            raise InputError(f"{self.config} was not written by a run. Choose another folder.")
        check_version(values.pop("version"), self.config)
        return values

    def write_config(self, values: Mapping[str, Any]) -> None:
        write_atomically(self.config, text.to_yaml({"version": FORMAT_VERSION, **values}).encode())

    def run_id(self) -> str:
        """Made on first use, by the holder of the folder's lock."""
        found = (self.read_json(self.identity) or {}).get("id")
        if not isinstance(found, str):
            found = uuid.uuid4().hex
            write_atomically(
                self.identity, to_json({"version": FORMAT_VERSION, "id": found}).encode()
            )
        return found

    def read_json(self, path: Path) -> dict[str, Any] | None:
        try:
            values = json.loads(path.read_bytes())
        except (OSError, ValueError):
            return None
        return values if isinstance(values, dict) else None


class Claim:
    """The right to write a run folder, and the means to undo having taken it."""

    def __init__(self, folder: RunFolder, resume: bool, force: bool) -> None:
        self.folder = folder
        self.moved_aside: Path | None = None
        if resume and force:
            raise InputError("--resume continues a run and --force replaces it. Give only one.")
        try:
            if folder.root.exists() and not folder.root.is_dir():
                raise InputError(f"{folder.path} is a file. Give a folder as --out.")
            is_used = folder.root.is_dir() and any(folder.root.iterdir())
            if is_used and not resume:
                lock.refuse_if_held(folder.root)
                if not force:
                    raise InputError(
                        f"{folder.path} is already in use. Pass --resume to continue that run, "
                        "--force to move it aside and start again, or choose another --out."
                    )
                self.moved_aside = _move_aside(folder.root)
            self._was_empty = not (is_used and resume)
            self._created = [p for p in (folder.root, *folder.root.parents) if not p.exists()]
            folder.root.resolve().mkdir(parents=True, exist_ok=True)
            self.lock = lock.Lock(folder.root)
        except OSError as error:
            raise InputError(
                f"Cannot write to {folder.path}: {error.strerror}. Choose another --out."
            ) from None

    def undo(self) -> None:
        """After bad input: leave the disk as it was, so that the corrected command can run."""
        if not self._was_empty:
            return
        folder = self.folder
        for made in (folder.checkpoints, folder.game_logs):
            shutil.rmtree(made, ignore_errors=True)
        own = (
            folder.config,
            folder.summary,
            folder.metrics,
            folder.events,
            folder.status,
            folder.log,
            folder.identity,
        )
        for path in (*own, *folder.root.glob("events.out.tfevents.*")):
            path.unlink(missing_ok=True)
        for path in [folder.root.resolve()] if self.moved_aside else self._created:
            if any(path.iterdir()):
                return
            path.rmdir()
        if self.moved_aside:
            self.moved_aside.rename(folder.root.resolve())


def unused_path(env_name: str, algo: str) -> Path:
    """runs/ENV-ALGO, or the same with the first number that is free."""
    stem = re.sub(r"[^\w.-]+", "_", env_name.rpartition(":")[2]).strip("_")
    names = (f"{stem}-{algo}" + (f"-{n}" if n > 1 else "") for n in itertools.count(1))
    return next(path for name in names if not (path := Path("runs", name)).exists())


def check_version(version: Any, path: Path) -> None:
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version!r}, and this Paceline reads {FORMAT_VERSION}. "
            "Upgrade Paceline."
        )


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: NaN and infinity become null."""

    def strict(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {key: strict(part) for key, part in item.items()}
        if isinstance(item, list | tuple):
            return [strict(part) for part in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(strict(value), indent=indent) + "\n"


def _move_aside(path: Path) -> Path:
    path = path.resolve()
    if Path.cwd().is_relative_to(path):
        raise InputError(f"--force cannot move {path}, since you are in it. Choose another --out.")
    names = (path.with_name(f"{path.name}.old-{n}") for n in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))

"""A run folder: the names in it, and the rules for using one that exists."""

import contextlib
import itertools
import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from paceline.core import files
from paceline.errors import InputError
from paceline.runs import lock
from paceline.settings import text
from paceline.settings.yaml_format import to_yaml

FORMAT_VERSION = 1
"""Of every text file that Paceline stores. It stands in config.yaml and in each .json file."""

HAND_WRITTEN = "hand_written"
"""The key in config.yaml that marks the folder of a `RunLog`."""

StrPath = str | os.PathLike[str]


def entry(name: str) -> Any:
    """An attribute for the path of `name` in a `RunFolder`, wherever that is now."""
    return property(lambda folder: folder.root / name)


class RunFolder:
    config: Path = entry("config.yaml")
    summary: Path = entry("summary.json")
    metrics: Path = entry("metrics.jsonl")
    events: Path = entry("events.jsonl")
    status: Path = entry("status.json")
    log: Path = entry("output.log")
    identity: Path = entry("run.json")
    sweep_index: Path = entry("sweep.json")
    checkpoints: Path = entry("checkpoints")
    edits: Path = entry("edits")
    pictures: Path = entry("pictures")
    videos: Path = entry("videos")
    game_logs: Path = entry("run_logs")

    def __init__(self, path: StrPath) -> None:
        self._given = Path(path).expanduser()
        self._first_root = self._given.absolute()  # The user's code may change directory.
        self.lock: lock.Lock | None = None
        """Once it is claimed."""

    @property
    def root(self) -> Path:
        """Absolute. A claimed folder is followed if it is renamed."""
        return self._first_root if self.lock is None else self.lock.folder()

    @property
    def path(self) -> Path:
        """As the user knows it."""
        return self._given if (root := self.root) == self._first_root else root

    @classmethod
    def existing(cls, path: StrPath) -> "RunFolder":
        folder = cls(path)
        if not folder.config.is_file():
            found = "has no config.yaml" if folder.root.exists() else "does not exist"
            raise InputError(f"{folder.path} {found}. Give the folder that training wrote (--out).")
        return folder

    def read_config(self) -> dict[str, Any]:
        values = text.read_file(self.config, is_typed=False).values
        if "version" not in values:
            raise InputError(f"{self.config} was not written by a run. Choose another folder.")
        check_version(values.pop("version"), self.config)
        return values

    def write_config(self, values: Mapping[str, Any]) -> None:
        with self.refusing_if_unwritable():
            files.write_even_if_open(
                self.config, to_yaml({"version": FORMAT_VERSION, **values}).encode()
            )

    @contextlib.contextmanager
    def refusing_if_unwritable(self) -> Iterator[None]:
        """For the writes that come before any work."""
        try:
            yield
        except OSError as error:
            fix = f"{files.remedy(error)}, or choose another --out."
            message = f"Cannot write to {self.path}: {error.strerror}. {fix}"
            raise InputError(message) from None

    def is_unstarted(self) -> bool:
        """Whether it holds a run that ended before its first step, and so has nothing to lose."""
        summary = self.read_json(self.summary) or {}
        saved = {path.name for path in self.checkpoints.glob("*")}
        return (
            summary.get("steps") == 0
            and "policies" in summary  # A `RunLog` has none.
            and saved <= {f"step-{0:012}.safetensors", "replay"}
        )

    def clear(self) -> None:
        """Remove what a run has written, and leave any other file."""
        for made in (self.checkpoints, self.game_logs):
            shutil.rmtree(made, ignore_errors=True)
        own = self.config, self.metrics, self.events, self.status, self.log, self.identity
        for path in (*own, *self.root.glob("events.out.tfevents.*"), self.summary):
            files.remove_unless_in_use(path)

    def run_id(self) -> str:
        """Made on first use, by the holder of the folder's lock."""
        found = (self.read_json(self.identity) or {}).get("id")
        if not isinstance(found, str):
            found = uuid.uuid4().hex
            with self.refusing_if_unwritable():
                identity = to_json({"version": FORMAT_VERSION, "id": found})
                files.write_atomically(self.identity, identity.encode())
        return found

    def read_json(self, path: Path) -> dict[str, Any] | None:
        try:
            values = json.loads(path.read_bytes())
        except (OSError, ValueError):
            return None
        return values if isinstance(values, dict) else None


class Claim:
    """Creates or reuses a run folder, and takes its lock."""

    def __init__(self, folder: RunFolder, resume: bool, force: bool) -> None:
        self.folder, self.last_root = folder, folder.root
        self.moved_aside: Path | None = None
        if resume and force:
            raise InputError("--resume continues a run and --force replaces it. Give only one.")
        with folder.refusing_if_unwritable():
            if folder.root.exists() and not folder.root.is_dir():
                raise InputError(f"{folder.path} is a file. Give a folder as --out.")
            is_unstarted = folder.is_unstarted()
            is_used = not is_unstarted and folder.root.is_dir() and any(folder.root.iterdir())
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
            try:
                folder.root.resolve().mkdir(parents=True, exist_ok=True)
                self.lock = folder.lock = lock.Lock(folder.root)
            except OSError:
                self._put_back()
                raise
            if is_unstarted:
                folder.clear()
            if is_unstarted and not resume:
                shutil.rmtree(folder.edits, ignore_errors=True)

    def undo(self) -> None:
        """After bad input: leave the disk as it was, so that the corrected command can run."""
        if self._was_empty:
            self.folder.clear()
            self._put_back()

    def _put_back(self) -> None:
        root = self.folder.root.resolve()
        for path in filter(Path.exists, [root] if self.moved_aside else self._created):
            if any(path.iterdir()):
                return
            path.rmdir()
        if self.moved_aside:
            self.moved_aside.rename(root)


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
    files.move(path, aside := next(name for name in names if not name.exists()))
    return aside

"""Reads any kind of episode file. The kind is detected from the file's first bytes."""

import functools
import os
import stat
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from paceline.core.specs import Spec
from paceline.datasets import godot, json_files, minari, native, rllib
from paceline.datasets.options import ReadOptions
from paceline.errors import InputError, refusing_os_errors, require_extra
from paceline.replay import recording
from paceline.replay.recording import Recording

PathLike = str | os.PathLike[str]
_SUFFIXES = ".episodes", ".demo", ".json", ".jsonl"
_UNSUPPORTED = {b"PK\3\4": "a zip archive", b"\x1f\x8b": "compressed by gzip", b"PAR1": "Parquet"}
_KINDS = "Give a file from 'paceline record', Unity, Godot or RLlib, or Minari's data."


def read_episodes(
    path: PathLike | Iterable[PathLike],
    observation_space: Any = None,
    action_space: Any = None,
    *,
    policy: str | None = None,
    actions_in_input_normalized: bool | None = None,
) -> Recording:
    """The episodes in a file, in a folder's files, or in several of either.

    Args:
        observation_space, action_space: The env's. A file that does not fit them is refused.
            RLlib's files state no spaces, so without these they are guessed from the values.
        policy: Whose steps to take from an RLlib file that has several.
        actions_in_input_normalized: Whether an RLlib file's continuous actions are scaled to
            [-1, 1]. By default they are in the env's units, with a warning if that is in doubt.
    """
    if (observation_space is None) != (action_space is None):
        raise InputError("Give both observation_space and action_space, or neither.")
    if actions_in_input_normalized not in (True, False, None):
        raise InputError("actions_in_input_normalized should be True, False or None.")
    spec = None if action_space is None else Spec.from_spaces(observation_space, action_space)
    paths = [path] if isinstance(path, str | os.PathLike) else path
    warn = functools.partial(warnings.warn, stacklevel=3)
    return read(paths, spec, policy, actions_in_input_normalized, warn)


def read(
    paths: Iterable[PathLike],
    spec: Spec | None,
    policy: str | None,
    actions_normalized: bool | None,
    warn: Callable[[str], None],
    on_file: Callable[[], None] = lambda: None,
) -> Recording:
    paths = [Path(path).expanduser() for path in paths]
    name, parts, size = ", ".join(map(str, paths)), list[Recording](), 0
    files = list({file.resolve(): file for path in paths for file in _files(path)}.values())
    ambiguous: dict[str, list[str]] = {}  # The files that each warning applies to.
    options = ReadOptions(
        policy, actions_normalized, lambda file, text: ambiguous.setdefault(text, []).append(file)
    )
    if spec is None and files and all(_reader(file) is rllib.read for file in files):
        # Guessed bounds are in the files' own units, so there is nothing to warn of.
        options = options._replace(actions_normalized=bool(actions_normalized))
        spec = rllib.guess_spec(files, options)
    for file in files:
        on_file()
        if (part := _read_file(file, spec, options)) is not None:
            parts.append(part)
            spec, size = spec or part.spec, size + part.rows.nbytes
        if size > recording.MAX_BYTES:
            raise recording.too_large(name)
    if not any(part.steps for part in parts):
        raise InputError(f"{name or 'The list of files'} holds no step. {_KINDS}")
    for text, (first, *others) in ambiguous.items():
        warn(f"{first} (and {len(others):,} more): {text}" if others else f"{first}: {text}")
    return Recording.join(parts, name)


def _reading(path: Path) -> Any:
    return refusing_os_errors(f"read {path}", "Check the path.")


def _files(path: Path) -> list[Path]:
    """Other files in a folder, such as Unity's .meta files, are skipped."""
    with _reading(path):
        if folder := minari.data_folder(path):
            return [folder]
        minari.refuse_id_or_namespace(path)
        if not path.is_dir():
            if not stat.S_ISREG(path.stat().st_mode):
                raise InputError(f"{path} is not a plain file. {_KINDS}")
            return [path]
        if (path / "run.json").exists():
            raise InputError(f"{path} is a run. Make episodes of its agent with 'paceline record'.")
        found = [x for x in sorted(path.iterdir()) if x.is_file() and not x.name.startswith(".")]
    found = [
        x for x in found if x.suffix.lower() in _SUFFIXES or native.has_header(_first_bytes(x))
    ]
    if not found:
        minari.refuse_incomplete(path)
        raise InputError(f"{path} holds no episode file, and its subfolders are not read.")
    return found


def _read_file(path: Path, spec: Spec | None, options: ReadOptions) -> Recording | None:
    with _reading(path):
        found: Recording | None = _reader(path)(path, spec, options)
    if found is None:
        return None
    if spec is not None:
        found.require_same_spaces(spec, "the env, or the file before it,")
    if flaw := found.first_invalid_row():
        raise InputError(f"{path}, at {found.place(flaw[0])}: {flaw[1]}. Record it again.")
    found.unmask_recorded_actions()
    return found


def _first_bytes(path: Path) -> bytes:
    with _reading(path), path.open("rb") as file:
        return file.read(64)


def _reader(path: Path) -> Callable[..., Any]:
    if path.is_dir():
        return minari.read
    start, suffix = _first_bytes(path), path.suffix.lower()
    if path.stat().st_size > recording.MAX_BYTES:
        raise recording.too_large(str(path))
    for magic, kind in _UNSUPPORTED.items():
        if start.startswith(magic) and suffix != ".demo":
            raise InputError(f"{path} is {kind}, which is not read. {_KINDS}")
    if native.has_header(start):
        return native.read
    # A .demo file starts with its header's length, and the protobuf tag of its version or name.
    if suffix == ".demo" or (start[1:2] in (b"\x08", b"\x12") and start[0] <= 32):
        require_extra("unity", "google.protobuf")
        from paceline.datasets import unity

        return unity.read
    if (opening := json_files.first_characters(start)).startswith("[["):
        return godot.read
    if opening[:1] in ("{", "[", "") or (suffix in (".json", ".jsonl") and start.isascii()):
        return rllib.read
    raise InputError(f"{path} is not an episode file, to judge by its first bytes. {_KINDS}")

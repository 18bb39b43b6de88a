"""One reader for every kind of episode file. A file's contents tell its kind, and not its name."""

import os
import stat
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from paceline.core.specs import Spec
from paceline.datasets import own, rllib
from paceline.datasets.options import ReadOptions
from paceline.errors import InputError, require_extra
from paceline.replay import recording
from paceline.replay.recording import Recording

PathLike = str | os.PathLike[str]
_SUFFIXES = ".episodes", ".demo", ".json", ".jsonl"
_FOREIGN = {b"PK\x03\x04": "a zip archive", b"\x1f\x8b": "compressed by gzip", b"PAR1": "Parquet"}
_KINDS = "Give a file from 'paceline record', a Unity .demo file or RLlib's JSON."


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
            RLlib's files state none, so without these theirs are guessed from the values.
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
    return read(
        paths, spec, policy, actions_in_input_normalized, lambda x: warnings.warn(x, stacklevel=4)
    )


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


def _files(path: Path) -> Iterator[Path]:
    """Whatever else a folder holds, such as Unity's .meta files, is passed over."""
    try:
        if not path.is_dir():
            if not stat.S_ISREG(path.stat().st_mode):
                raise InputError(f"{path} is not a plain file. {_KINDS}")
            yield path
            return
        if (path / "run.json").exists():
            raise InputError(f"{path} is a run. Make episodes of its agent with 'paceline record'.")
        found = [x for x in sorted(path.iterdir()) if x.is_file() and not x.name.startswith(".")]
        found = [
            x for x in found if x.suffix.lower() in _SUFFIXES or own.begins_like_one(_start(x))
        ]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if not found:
        raise InputError(f"{path} holds no episode file, and its subfolders are not read.")
    yield from found


def _read_file(path: Path, spec: Spec | None, options: ReadOptions) -> Recording | None:
    try:
        found: Recording | None = _reader(path)(path, spec, options)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if found is None:
        return None
    if spec is not None:
        found.require_fit(spec, "the env, or the file before it,")
    if flaw := found.first_flaw():
        raise InputError(f"{path}, at {found.place(flaw[0])}: {flaw[1]}. Record it again.")
    found.allow_chosen()
    return found


def _start(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(64)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def _reader(path: Path) -> Callable[..., Any]:
    start = _start(path)
    if path.stat().st_size > recording.MAX_BYTES:
        raise recording.too_large(str(path))
    for mark, kind in _FOREIGN.items():
        if start.startswith(mark) and path.suffix.lower() != ".demo":
            raise InputError(f"{path} is {kind}, which is not read. {_KINDS}")
    if own.begins_like_one(start):
        return own.read
    # The length of its first message, and that message's version or name.
    if path.suffix.lower() == ".demo" or (start[1:2] in (b"\x08", b"\x12") and start[0] <= 32):
        require_extra("unity", "google.protobuf")
        from paceline.datasets import unity

        return unity.read
    if rllib.looks_like_json(start) or (
        path.suffix.lower() in (".json", ".jsonl") and start.isascii()
    ):
        return rllib.read
    raise InputError(f"{path} is not an episode file, to judge by its first bytes. {_KINDS}")

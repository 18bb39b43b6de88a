"""Paceline's own episode file (see docs/files.md): an archive with one array for each column."""

from pathlib import Path

from paceline.core import archive
from paceline.core.archive import Archive, DamagedError
from paceline.core.rows import Array, Records, Status
from paceline.core.specs import Spec
from paceline.datasets.options import ReadOptions
from paceline.errors import InputError, refusing_os_errors
from paceline.replay import recording
from paceline.replay.recording import Recording

FORMAT_VERSION = 1


def write(path: Path, episodes: Recording) -> None:
    header = {"episodes": {"version": FORMAT_VERSION, "spec": episodes.spec.to_json()}}
    columns = _columns(episodes.spec, episodes.rows, episodes.actions)
    with refusing_os_errors(f"write {path}", "Choose another path."):
        path.parent.mkdir(parents=True, exist_ok=True)
        archive.write(path, Archive(header, columns))


def require_unused(path: Path, force: bool) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file, such as {path / 'play.episodes'}.")
    if path.exists() and not force:
        raise InputError(f"{path} exists. Choose another name, or replace it with --force.")


def has_header(start: bytes) -> bool:
    """An archive starts with the length of its index in 8 bytes, and then that index as JSON."""
    return start[8:].startswith(b'{"') and not any(start[4:8])


def read(path: Path, spec: Spec | None, options: ReadOptions) -> Recording:
    try:
        header, arrays = archive.read(path)
    except DamagedError as error:
        raise InputError(f"{error} {_describe_length(path)} Copy or record it again.") from None
    if "episodes" not in header:
        raise InputError(f"{path} holds an agent or a replay, not episodes. See 'paceline record'.")
    try:
        if (version := header["episodes"]["version"]) > FORMAT_VERSION:
            raise InputError(f"{path} has format version {version}. Upgrade Paceline.")
        spec = Spec.from_json(header["episodes"]["spec"])
        rows, actions = recording.blank(spec, len(arrays["status"]), str(path))
        for name, column in _columns(spec, rows, actions).items():
            if (arrays[name].shape, arrays[name].dtype) != (column.shape, column.dtype):
                raise ValueError(f"{name} should be {column.dtype} of shape {column.shape}")
            column[...] = arrays[name]
        if rows["status"].max(initial=0) > Status.TRUNCATED:
            raise ValueError("status should be from 0 to 3")
    except InputError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is malformed: {error!r}. Record it again.") from None
    return Recording.of(spec, rows, actions, str(path))


def _columns(spec: Spec, rows: Records, actions: Records) -> dict[str, Array]:
    """Views into `rows` and `actions`, by their names in the file."""
    columns = {name: rows[name] for name in ("status", "mask", *spec.inputs)}
    columns["reward"] = rows["reward"][:, 0]
    return columns | {name: actions[name] for name in ("continuous", "discrete")}


def _describe_length(path: Path) -> str:
    size, stated = path.stat().st_size, archive.stated_size(path)
    if stated is None:
        return f"Its index, at the start of its {size:,} bytes, cannot be read."
    return f"It ends at byte {size:,} of {stated:,}." if size != stated else "Its length is right."

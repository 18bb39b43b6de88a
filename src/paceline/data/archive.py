"""The one file format for arrays: safetensors, with a JSON header, a version and a checksum."""

import contextlib
import hashlib
import json
import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from paceline.data.rows import Array
from paceline.errors import InputError

FORMAT_VERSION = 1


class DamagedError(InputError):
    """A file is missing, cut short, altered, or was never one of Paceline's."""


class Archive(NamedTuple):
    header: dict[str, Any]
    arrays: Mapping[str, Array]

    def within(self, prefix: str) -> dict[str, Array]:
        """The arrays whose names begin with `prefix`, by the rest of their names."""
        return {k.removeprefix(prefix): x for k, x in self.arrays.items() if k.startswith(prefix)}

    def joined(self, other: "Archive") -> "Archive":
        return Archive(self.header | other.header, {**self.arrays, **other.arrays})


def write(path: Path, archive: Archive) -> None:
    """Straight from the arrays. The library's writer would copy them all, holding the GIL."""
    header = json.dumps({"version": FORMAT_VERSION, **archive.header}, allow_nan=False)
    # Widest first, so that every array is aligned.
    arrays = dict(sorted(archive.arrays.items(), key=lambda item: -item[1].itemsize))
    index: dict[str, Any] = {"__metadata__": {"paceline": header, "sha256": digest(arrays, header)}}
    offset = 0
    for name, array in arrays.items():
        kind = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        span = [offset, offset := offset + array.nbytes]
        index[name] = {"dtype": kind, "shape": array.shape, "data_offsets": span}
    text = json.dumps(index).encode()
    text += b" " * (-len(text) % 8)
    write_atomically(path, len(text).to_bytes(8, "little"), text, *map(_bytes, arrays.values()))


def read(path: Path) -> Archive:
    with _opened(path) as (file, text, checksum):
        header = json.loads(text)
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if digest(arrays, text) != checksum:
        raise DamagedError(f"{path} is damaged: its checksum does not match.")
    if header["version"] > FORMAT_VERSION:
        raise InputError(f"{path} has format version {header['version']}. Upgrade Paceline.")
    return Archive(header, arrays)


def read_header(path: Path) -> dict[str, Any]:
    """Quick, but not checked against the checksum."""
    with _opened(path) as (_, text, _):
        return dict(json.loads(text))


def stated_size(path: Path) -> int | None:
    """How long its index says that the file is, if that much can be read."""
    with (
        contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError),
        path.open("rb") as file,
    ):
        length = int.from_bytes(file.read(8), "little")
        index = json.loads(file.read(min(length, 2**24)))
        ends = (entry["data_offsets"][1] for name, entry in index.items() if name != "__metadata__")
        return 8 + length + int(max(ends, default=0))
    return None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, str, str]]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            yield file, metadata["paceline"], metadata["sha256"]
    except FileNotFoundError:
        raise DamagedError(f"{path} is missing.") from None
    except (safetensors.SafetensorError, OSError, LookupError, TypeError, ValueError):
        raise DamagedError(f"{path} is damaged, or is not a file that Paceline wrote.") from None


def digest(arrays: Mapping[str, Array], text: str = "") -> str:
    """The SHA-256 of `text` and of each array's name, type, shape and contents."""
    sha = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        sha.update(f"{name} {array.dtype.name} {list(array.shape)}".encode())
        sha.update(_bytes(array))
    return sha.hexdigest()


def write_atomically(path: Path, *parts: bytes | memoryview, durable: bool = True) -> None:
    """After a kill or a full disk, `path` holds all of the old contents or all of the new."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines(parts)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data

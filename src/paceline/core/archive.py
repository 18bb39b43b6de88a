"""The one file format for arrays: safetensors, with a JSON header, a version and a checksum."""

import ast
import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from paceline.core.files import write_atomically
from paceline.core.rows import Array
from paceline.errors import InputError

FORMAT_VERSION = 1

_NATIVE_DTYPES = {np.dtype(f"<{code}") for code in "?bBhHiIqQefd"}
"""An array of any other is stored as bytes, [..., itemsize], with its dtype in the header."""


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
    """Write a safetensors file, atomically and durably."""
    write_atomically(path, *_parts(archive))


def to_bytes(archive: Archive) -> bytes:
    return b"".join(_parts(archive))


def _parts(archive: Archive) -> list[bytes | memoryview]:
    # Not `safetensors.numpy.save_file`. For 200 MB, version 0.5 takes 190 MB more memory and holds
    # the GIL for 0.4 to 0.7 s. Version 0.8 is as fast as this, but its I/O errors have no errno,
    # its files have mode 0600, and it writes to a temporary file that our clean-up would miss.
    arrays, own = checked(archive.arrays), {"version": FORMAT_VERSION, **archive.header}
    dtypes = {k: _describe(x.dtype) for k, x in arrays.items() if x.dtype not in _NATIVE_DTYPES}
    if dtypes:
        own["dtypes"] = dtypes
    header = json.dumps(own)
    index: dict[str, Any] = {"__metadata__": {"paceline": header, "sha256": digest(arrays, header)}}
    arrays |= {k: _bytes(arrays[k]).reshape(*arrays[k].shape, arrays[k].itemsize) for k in dtypes}
    # Widest first, so that every array is aligned.
    arrays = dict(sorted(arrays.items(), key=lambda item: -item[1].itemsize))
    offset = 0
    for name, array in arrays.items():
        kind = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        span = [offset, offset := offset + array.nbytes]
        index[name] = {"dtype": kind, "shape": array.shape, "data_offsets": span}
    text = json.dumps(index).encode()
    text += b" " * (-len(text) % 8)
    contents = (_bytes(array).data for array in arrays.values())
    return [len(text).to_bytes(8, "little"), text, *contents]


def checked(arrays: Mapping[str, Any]) -> dict[str, Array]:
    """As NumPy arrays, or an InputError if one would not come back from a file as it is."""
    for name, array in arrays.items():
        if not isinstance(name, str) or name == "__metadata__":
            raise InputError(f"An array cannot be saved under the name {name!r}. Rename it.")
        dtype = getattr(array, "dtype", None)
        if not isinstance(dtype, np.dtype) or hasattr(array, "mask"):
            raise InputError(f"{name} is a {type(array).__name__}. Save it as a NumPy array.")
        if dtype not in _NATIVE_DTYPES and not _can_describe(dtype):
            raise InputError(f"{name} has dtype {dtype}, which cannot be saved. Use numbers.")
    return {name: np.asarray(array) for name, array in arrays.items()}


def read(path: Path) -> Archive:
    with _opened(path) as (file, text, checksum):
        header = json.loads(text)
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        for name, description in header.pop("dtypes", {}).items():
            arrays[name] = arrays[name].view(_dtype(description))[..., 0]
    if digest(arrays, text) != checksum:
        raise DamagedError(f"{path} is damaged: its checksum does not match.")
    if header["version"] > FORMAT_VERSION:
        raise InputError(f"{path} has format version {header['version']}. Upgrade Paceline.")
    return Archive(header, arrays)


def read_header(path: Path) -> dict[str, Any]:
    """The header alone. Fast, but not verified against the checksum."""
    with _opened(path) as (_, text, _):
        return dict(json.loads(text))


def stated_size(path: Path) -> int | None:
    """The file's size in bytes according to its index, or None if the index is unreadable."""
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
    except (safetensors.SafetensorError, OSError, LookupError, TypeError, ValueError, SyntaxError):
        raise DamagedError(f"{path} is damaged, or is not a file that Paceline wrote.") from None


def digest(arrays: Mapping[str, Array], text: str = "") -> str:
    """The SHA-256 of `text` and of each array's name, type, shape and contents."""
    sha = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        sha.update(f"{name} {array.dtype.name} {list(array.shape)}".encode())
        sha.update(_bytes(array).data)
    return sha.hexdigest()


def _bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _describe(dtype: np.dtype[Any]) -> str:
    """As in a .npy file, or by name for a type from outside NumPy, such as bfloat16."""
    return repr(dtype.name if dtype.isbuiltin == 2 else np.lib.format.dtype_to_descr(dtype))


def _dtype(description: str) -> np.dtype[Any]:
    import ml_dtypes  # noqa: F401  Registers JAX's dtypes, such as bfloat16, with NumPy.

    dtype: np.dtype[Any] = np.lib.format.descr_to_dtype(ast.literal_eval(description))
    if dtype.hasobject:
        raise TypeError("Python objects are never stored.")
    return dtype


def _can_describe(dtype: np.dtype[Any]) -> bool:
    try:
        return not dtype.hasobject and dtype.itemsize > 0 and _dtype(_describe(dtype)) == dtype
    except (TypeError, ValueError):
        return False

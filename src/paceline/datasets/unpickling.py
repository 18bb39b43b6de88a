"""Decodes RLlib's packed columns, which are pickles compressed with LZ4 and written as base64.

Python's unpickler is never used. The opcodes are interpreted here, with calls only recorded, so
nothing that the pickle names is imported or run, and only numeric arrays come out.
"""

import base64
import math
import pickletools
from dataclasses import dataclass
from typing import Any

import lz4.frame
import numpy as np

from paceline.core.rows import Array

MAX_BYTES = 2**30
"""The limit for one column, unpacked."""
_MAX_INSTRUCTIONS = 5_000_000
_MAX_DEPTH = 8
_TYPES = {f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)} | {"b1", "f2", "f4", "f8"}
_KNOWN = {"dtype", "ndarray", "_frombuffer", "_reconstruct", "scalar"}
_VALUES = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_NO_OPS = {"PROTO", "FRAME", "READONLY_BUFFER", "STOP"}


class PackingError(ValueError):
    """Says what is wrong with a packed value."""


@dataclass(eq=False)
class _Call:
    """A call that the pickle asks for, recorded instead of made."""

    name: str
    arguments: Any = None
    state: Any = None


def unpack(text: str) -> Any:
    """Returns an array, or dicts and lists of arrays."""
    try:
        data = _decompress(text)
        return _Builder(len(data)).build(_interpret(data), _MAX_DEPTH)
    except PackingError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        raise PackingError("is a pickle that does not hold plain arrays") from None


def _decompress(text: str) -> bytes:
    """In pieces of 1 MiB, so that the limit is checked before the memory is used."""
    unpacker, parts = lz4.frame.LZ4FrameDecompressor(), list[bytes]()
    try:
        data = base64.b64decode(text, validate=True)
        while not unpacker.eof and (not parts or parts[-1]) and len(parts) * 2**20 <= MAX_BYTES:
            parts.append(unpacker.decompress(b"" if parts else data, max_length=2**20))
    except (RuntimeError, ValueError):
        raise PackingError("is text, but not a valid packed array") from None
    if len(parts) * 2**20 > MAX_BYTES:
        raise PackingError("unpacks to over the limit of 1 GiB")
    if not unpacker.eof:
        raise PackingError("is cut short")
    return b"".join(parts)


def _interpret(data: bytes) -> Any:
    # Not a restricted pickle.Unpickler, as find_class cannot limit what its instructions cost. On
    # CPython 3.11 it takes 500 MiB for 9 bytes with a large memo index, runs for over 15 s on a
    # 207-byte dict key of shared tuples, and segfaults on a key nested a million deep.
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def take(count: int) -> list[Any]:
        if not 0 <= count <= len(stack):
            raise IndexError
        taken = stack[len(stack) - count :]
        del stack[len(stack) - count :]
        return taken

    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        name = opcode.name
        if count > _MAX_INSTRUCTIONS:
            raise PackingError("is a pickle of too many pieces")
        if name in _VALUES or name in _CONSTANTS:
            stack.append(_CONSTANTS.get(name, argument))
        elif name in ("EMPTY_LIST", "EMPTY_DICT"):
            stack.append([] if name == "EMPTY_LIST" else {})
        elif name == "MARK":
            marks.append(len(stack))
        elif name.startswith("TUPLE"):
            stack.append(tuple(take(int(name[5:]) if name[5:] else len(stack) - marks.pop())))
        elif name in ("APPEND", "APPENDS"):
            items = take(1 if name == "APPEND" else len(stack) - marks.pop())
            list.extend(stack[-1], items)
        elif name in ("SETITEM", "SETITEMS"):
            items = take(2 if name == "SETITEM" else len(stack) - marks.pop())
            dict.update(stack[-1], zip(map(_key, items[::2]), items[1::2], strict=True))
        elif name in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument or 0])
        elif name in ("GLOBAL", "STACK_GLOBAL"):
            stack.append(_named(*(str(argument).split(" ") if argument else map(_key, take(2)))))
        elif name == "REDUCE":
            function, arguments = take(2)
            stack.append({} if function.name == "OrderedDict" else _Call(function.name, arguments))
        elif name == "BUILD":
            stack[-2].state = stack[-1]
            stack.pop()
        elif name not in _NO_OPS:
            raise PackingError(f"is a pickle with the instruction {name}, which no array needs")
    return stack.pop()


def _key(value: Any) -> Any:
    if not isinstance(value, str | int):
        raise TypeError
    return value


def _named(module: str, name: str) -> _Call:
    is_numpy = module.partition(".")[0] == "numpy" and name in _KNOWN
    if not is_numpy and (module, name) != ("collections", "OrderedDict"):
        asked = f"{module}.{name}"[:80]
        raise PackingError(f"is a pickle that asks for {asked!r}, which is not run")
    return _Call(name)


class _Builder:
    """Builds the arrays. A pickle can repeat one value many times, so the output size is capped."""

    def __init__(self, size: int) -> None:
        self._allowance: float = 4 * size + 2**16

    def build(self, value: Any, depth: int) -> Any:
        self._spend(1 if depth else math.inf)
        if isinstance(value, dict):
            return {key: self.build(item, depth - 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            kind = list if isinstance(value, list) else tuple
            return kind(self.build(item, depth - 1) for item in value)
        return value if isinstance(value, int | float) else self._array(value)

    def _array(self, call: _Call) -> Array:
        if call.name == "_frombuffer":
            data, kind, shape, order, *axes = call.arguments
            if any(axes):
                raise PackingError("is an array with its axes out of order")
        elif call.name == "_reconstruct":
            _, shape, kind, is_fortran, data = call.state
            order = "F" if is_fortran is True else "C"
        else:
            (kind, data), shape, order = call.arguments, (), "C"
        code, byte_order = _key(kind.arguments[0]), _key(kind.state[1])
        if code not in _TYPES or byte_order not in ("<", ">", "|", "="):
            raise PackingError("holds objects or text, where plain numbers belong")
        self._spend(len(data))
        flat = np.frombuffer(data, byte_order + code)
        return flat.reshape(tuple(map(int.__index__, shape)), order="F" if order == "F" else "C")

    def _spend(self, amount: float) -> None:
        self._allowance -= amount
        if self._allowance < 0:
            raise PackingError("is a pickle that expands far beyond its size")

"""Side channels: engine settings and env parameters to the game, and its statistics back."""

import struct
import uuid
from collections.abc import Iterator, Mapping

import numpy as np

from paceline.core import seeds
from paceline.core.metrics import SUM_SUFFIX
from paceline.envs.unity.settings import UnityEnv
from paceline.errors import InputError
from paceline.settings.samplers import Sampler

ENGINE = uuid.UUID("e951342c-4f7e-11ea-b238-784f4387d1f7")
PARAMETERS = uuid.UUID("534c891e-810f-11ea-a9d0-822485860400")
STATISTICS = uuid.UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520")

_SAMPLERS = {"uniform": 0, "gaussian": 1, "ranges": 2}
_SUMMED = 2


def engine_frames(game: UnityEnv) -> bytes:
    payloads = [
        struct.pack("<iii", 0, game.width, game.height),
        struct.pack("<ii", 1, game.quality_level),
        struct.pack("<if", 2, game.time_scale),
        struct.pack("<ii", 3, game.target_frame_rate),
        struct.pack("<ii", 4, game.capture_frame_rate),
    ]
    return b"".join(_frame(ENGINE, payload) for payload in payloads)


def parameter_frames(samplers: Mapping[str, Sampler], seed: int) -> bytes:
    """The game draws the values itself."""
    each = (parameter_frame(k, x, seeds.derive(seed, k) % 2**31) for k, x in samplers.items())
    return b"".join(each)


def parameter_frame(name: str, sampler: Sampler, seed: int) -> bytes:
    kind, value = sampler
    if not name.isascii():
        raise InputError(f"Unity reads parameter names as ASCII, which {name!r} is not. Rename it.")
    if kind == "constant" and isinstance(value, int | float):
        body = struct.pack("<if", 0, value)
    elif kind in _SAMPLERS:
        numbers = np.array(value, "<f4").ravel()
        count = struct.pack("<i", len(numbers)) if kind == "ranges" else b""
        body = struct.pack("<iii", 1, seed, _SAMPLERS[kind]) + count + numbers.tobytes()
    else:
        raise InputError(f"Unity takes {name} only as a number, uniform, gaussian or ranges.")
    return _frame(PARAMETERS, struct.pack("<i", len(name)) + name.encode() + body)


def frames(data: bytes) -> Iterator[tuple[uuid.UUID, bytes]]:
    at = 0
    while at < len(data):
        length = int.from_bytes(data[at + 16 : at + 20], "little")
        if at + 20 + length > len(data):
            raise InputError("The game's side-channel data is cut short. Check its own channels.")
        yield uuid.UUID(bytes_le=data[at : at + 16]), data[at + 20 : at + 20 + length]
        at += 20 + length


def statistic(payload: bytes) -> dict[str, float]:
    """As an entry of `info`."""
    value, mode = struct.unpack("<fi", payload[-8:])
    name = payload[4:-8].decode(errors="replace")
    return {name + SUM_SUFFIX if mode == _SUMMED else name: value}


def _frame(channel: uuid.UUID, payload: bytes) -> bytes:
    return channel.bytes_le + struct.pack("<i", len(payload)) + payload

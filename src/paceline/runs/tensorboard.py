"""TensorBoard event files.

The few protocol-buffer fields are written out here. The libraries that have them bring threads of
their own, and import all of PyTorch if it is installed.
"""

import math
import secrets
import struct
import time
from collections.abc import Mapping

import google_crc32c

# The numbers of the fields, from TensorFlow's event.proto and summary.proto.
_TIME, _STEP, _FILE_VERSION, _SUMMARY, _SESSION = 1, 2, 3, 5, 7
_VALUE, _TAG, _NUMBER, _IMAGE = 1, 1, 2, 4
_HEIGHT, _WIDTH, _PNG = 1, 2, 4
_STATUS, _START = 1, 1
_LARGEST_FLOAT = 3.4e38


class EventFile:
    """Each method returns the bytes to append to the file called `name`."""

    def __init__(self, first_step: int) -> None:
        self.name = f"events.out.tfevents.{time.time():.0f}.{secrets.token_hex(4)}"
        self._first_step: int | None = first_step

    def scalars(self, step: int, values: Mapping[str, float]) -> bytes:
        finite = {tag: float(x) for tag, x in values.items() if math.isfinite(x)}
        return self._summary(step, {tag: _field(_NUMBER, x) for tag, x in finite.items()})

    def image(self, step: int, tag: str, png: bytes, shape: tuple[int, ...]) -> bytes:
        image = _field(_HEIGHT, shape[0]) + _field(_WIDTH, shape[1]) + _field(_PNG, png)
        return self._summary(step, {tag: _field(_IMAGE, image)})

    def _summary(self, step: int, contents: Mapping[str, bytes]) -> bytes:
        tagged = (_field(_TAG, tag.encode(errors="replace")) + x for tag, x in contents.items())
        summary = b"".join(_field(_VALUE, value) for value in tagged)
        return self._opening() + _record(_field(_STEP, step) + _field(_SUMMARY, summary))

    def _opening(self) -> bytes:
        first_step, self._first_step = self._first_step, None
        if first_step is None:
            return b""
        # A restart makes TensorBoard drop what an earlier attempt logged beyond its checkpoint.
        restart = _field(_STEP, first_step + 1) + _field(_SESSION, _field(_STATUS, _START))
        return _record(_field(_FILE_VERSION, b"brain.Event:2")) + _record(restart)


def _record(fields: bytes) -> bytes:
    event = _varint(_TIME << 3 | 1) + struct.pack("<d", time.time()) + fields
    return b"".join(part + _checksum(part) for part in (struct.pack("<Q", len(event)), event))


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def _field(number: int, value: bytes | float) -> bytes:
    if isinstance(value, bytes):
        return _varint(number << 3 | 2) + _varint(len(value)) + value
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    clipped = max(-_LARGEST_FLOAT, min(value, _LARGEST_FLOAT))
    return _varint(number << 3 | 5) + struct.pack("<f", clipped)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + _varint(number >> 7)

"""TensorBoard event files. `SummaryWriter` would bring threads and queues of its own."""

import importlib
import secrets
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class EventFile:
    def __init__(self, folder: Path, first_step: int) -> None:
        self.path = folder / f"events.out.tfevents.{time.time():.0f}.{secrets.token_hex(4)}"
        self._first_step: int | None = first_step

    def scalars(self, step: int, values: Mapping[str, float]) -> bytes:
        """The bytes to append."""
        summary = {"value": [{"tag": tag, "simple_value": x} for tag, x in values.items()]}
        return self._opening() + _record(step=step, summary=summary)

    def picture(self, step: int, tag: str, png: bytes, shape: tuple[int, ...]) -> bytes:
        image = {"height": shape[0], "width": shape[1], "encoded_image_string": png}
        return self._opening() + _record(
            step=step, summary={"value": [{"tag": tag, "image": image}]}
        )

    def _opening(self) -> bytes:
        first_step, self._first_step = self._first_step, None
        if first_step is None:
            return b""
        # A restart makes TensorBoard drop what an earlier attempt logged beyond its checkpoint.
        restart = _record(step=first_step + 1, session_log={"status": "START"})
        return _record(file_version="brain.Event:2") + restart


def load_library() -> None:
    """Ahead of the first record, since an import holds the GIL for long stretches."""
    importlib.import_module("tensorboardX")


def _record(**fields: Any) -> bytes:
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    data = Event(wall_time=time.time(), **fields).SerializeToString()
    parts = struct.pack("<Q", len(data)), data
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)

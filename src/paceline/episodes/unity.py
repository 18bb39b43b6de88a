"""Unity's .demo files: a header, the behaviour, and then one record for each row.

A record holds the action that led to it, since Unity writes it before the next is chosen.
"""

from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from paceline.data import recording
from paceline.data.codecs import ObservationCodec
from paceline.data.recording import Recording
from paceline.data.rows import Status
from paceline.data.specs import Spec
from paceline.envs.unity.behaviours import Behaviour
from paceline.envs.unity.messages import CLASSES
from paceline.errors import InputError

_HEADER_BYTES = 33
_SMALLEST_RECORD = 8
# Recordings whose sensors do not state their layout are older than pictures with channels first.
_PACKAGE_IF_UNSTATED = "2.0"


def read(path: Path, spec: Spec | None, policy: str | None) -> Recording | None:
    stream = _Stream(path.read_bytes())
    try:
        with np.errstate(all="ignore"):  # Values that are not finite are refused afterwards.
            return _read(stream, str(path))
    except (InputError, DecodeError, OSError, ValueError, LookupError, SyntaxError) as error:
        cause = str(error) if isinstance(error, InputError) else "It cannot be decoded."
        raise InputError(f"{path}, {stream.place}: {cause} Copy or record it again.") from None


class _Stream:
    """Messages that each follow their length."""

    def __init__(self, data: bytes) -> None:
        self.data, self.at, self.place = data, 0, ""

    def next(self, kind: str, what: str) -> Any:
        self.place, length = f"in {what} at byte {self.at:,}", 0
        for shift, byte in enumerate(self.data[self.at : self.at + 5]):
            length |= (byte & 0x7F) << (7 * shift)
            if byte < 0x80:
                start = self.at + shift + 1
                self.at = start + length
                if self.at <= len(self.data):
                    return CLASSES[kind].FromString(self.data[start : self.at])
                break
        raise InputError(f"The file is cut short, or damaged: it ends at byte {len(self.data):,}.")


def _read(stream: _Stream, source: str) -> Recording | None:
    meta = stream.next("DemoMeta", "the header")
    if meta.version not in (0, 1) or stream.at > _HEADER_BYTES or meta.records < 0:
        raise InputError("This is not a .demo file of version 0 or 1.")
    stream.at = _HEADER_BYTES
    brain = stream.next("Brain", "the behaviour")
    if not meta.records:
        if len(stream.data) - stream.at > _HEADER_BYTES:
            raise InputError("It counts no records, as when Unity was not stopped cleanly.")
        return None
    start, first = stream.at, stream.next("DemoRecord", "record 1")
    behaviour, stream.at = Behaviour(brain, first.info, _PACKAGE_IF_UNSTATED), start
    spec = Spec(behaviour.observations, behaviour.actions)
    # The count decides, since a stray copy of the header may follow the last record.
    room = min(meta.records, len(stream.data) // _SMALLEST_RECORD)
    recording.blank(spec, 1, "An observation")
    codec, has_ended = ObservationCodec(spec), True
    codec.encode(behaviour.observation(first.info))  # Before its shape is trusted with memory.
    rows, actions = recording.blank(spec, room, "The file")
    for at in range(meta.records):
        record = stream.next("DemoRecord", f"record {at + 1:,} of {meta.records:,}")
        info, arrays = record.info, codec.encode(behaviour.observation(record.info))
        status = Status.after(info.done and not info.max_step_reached, info.done)
        if has_ended and not info.done:
            status = Status.FIRST
        mask = codec.mask(None, behaviour.mask(info), is_final=True)
        reward = info.reward + info.group_reward
        rows[at] = 0, 0, 0, 0, reward, 0, status, mask, *arrays
        if not has_ended:
            continuous, discrete = behaviour.read_action(record.action)
            actions[at] = continuous, np.clip(np.nan_to_num(discrete, nan=-1), -1, 2**30)
        has_ended = info.done
    actions["continuous"] = np.clip(actions["continuous"], -1, 1)
    return Recording.of(spec, rows, actions, source)

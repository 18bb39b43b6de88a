"""Unity's .demo files: a header, the behaviour, and then one record for each observation.

The header is the same in every layout, so the records tell them apart:

| Written by | A record's action | A `done` record's observation | Evidence |
|---|---|---|---|
| The recorder | Led to it | The episode's last | Episodes begin with a zero action |
| The recorder, before 0.14 | Led to it | The next episode's first | A negative agent id |
| Conversion of older files | Was chosen from it | The next episode's first | No last action |

In all of them a record's reward and `done` are the result of the step before it, and its mask is
for the step after it.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from paceline.core.codecs import ObservationCodec
from paceline.core.rows import Array, Records, Status
from paceline.core.specs import Spec
from paceline.datasets.options import ReadOptions
from paceline.envs.unity.behaviours import Behaviour
from paceline.envs.unity.messages import CLASSES
from paceline.errors import InputError
from paceline.replay import recording
from paceline.replay.recording import Recording

_HEADER_BYTES = 33
_SMALLEST_RECORD = 8
# Sensors that state no layout are from before ML-Agents stored images channels-first.
_PACKAGE_IF_UNSTATED = "2.0"
_UNKNOWN_PACKAGE = (
    "It has uncompressed images, and does not say which version of ML-Agents' package wrote it. "
    "Versions 3.0.0 and 4.0.0 write them scrambled. Give the game as the env, so that they are "
    "read as that game writes them."
)
_ADVICE = "Copy or record it again."
_UNKNOWN_LAYOUT = (
    "An episode begins with an action that is not zero, so the file does not show whether a "
    "record's action led to it or was chosen from it. It is read as Unity's recorder writes it: "
    "the action led to the record. If a script of yours wrote it the other way, write the steps "
    "with paceline.EpisodeWriter instead."
)


class _Contents(NamedTuple):
    """Each array is [records], in the file's order."""

    spec: Spec
    rows: Records
    actions: Records
    has_action: Array
    ids: Array
    depends_on_package: bool


def read(path: Path, spec: Spec | None, options: ReadOptions) -> Recording | None:
    package = spec.engine_package if spec else ""
    if (contents := _decode(_Stream(path), package)) is None:
        return None
    spec, rows, actions, has_action, ids, depends_on_package = contents
    if depends_on_package and not package:
        options.warn(str(path), _UNKNOWN_PACKAGE)
    is_done = rows["status"] != Status.MIDDLE
    # Conversion moved each action back by one record, which left the last record without one.
    is_converted = has_action[:-1].all() and not has_action[-1]
    if is_converted:
        actions, has_action = np.roll(actions, 1), np.roll(has_action, 1)
    # The id was Unity's instance id, mostly negative, until it became a counter of episodes.
    resets_first = is_converted or ids[0] < 0
    # One version of the recorder writes no `done` record, so only a new id shows the end.
    is_first = np.append(True, (ids[1:] != ids[:-1]) | (is_done[:-1] & (not resets_first)))
    if (is_missing := ~has_action & ~is_first).any():
        raise InputError(f"{path}: record {is_missing.argmax() + 1:,} has no action. {_ADVICE}")
    rows["status"][is_first & ~is_done] = Status.FIRST
    if resets_first:
        rows, actions = _with_final_rows(spec, rows, actions, is_done)
    elif not _episodes_begin_with_no_action(actions, is_done, ids):
        options.warn(str(path), _UNKNOWN_LAYOUT)
    actions["continuous"] = np.clip(actions["continuous"], -1, 1)
    return Recording.of(spec, rows, actions, str(path))


def _episodes_begin_with_no_action(actions: Records, is_done: Array, ids: Array) -> bool:
    is_zero = actions == np.zeros((), actions.dtype)
    if not is_done[:-1].any():  # The first record is a last resort: it may be mid-episode.
        return bool(is_zero[0])
    # The recorder of early 2020 repeats the last action if a decision coincides with a reset.
    is_stale = (actions[1:] == actions[:-1]) & (ids[1:] != ids[:-1])
    return bool((is_zero[1:] | is_stale)[is_done[:-1]].all())


def _with_final_rows(
    spec: Spec, rows: Records, actions: Records, is_done: Array
) -> tuple[Records, Records]:
    """Split each `done` row into the end of one episode and the start of the next.

    The final observation was never recorded. The previous one is used, as in files of early 2020,
    so that a truncated episode does not bootstrap from the next episode.
    """
    source = np.repeat(np.arange(len(rows)), 1 + is_done)
    rows, actions = rows[source], actions[source]
    finals = np.flatnonzero(source[1:] == source[:-1])
    rows["status"][finals + 1] = Status.FIRST
    for name in spec.inputs:
        rows[name][finals] = rows[name][finals - 1]
    return rows, actions


class _Stream:
    """Reads protobuf messages, each prefixed by its length as a varint."""

    def __init__(self, path: Path) -> None:
        self.path, self.data, self.at, self._place = path, path.read_bytes(), 0, ""

    def next(self, kind: str, what: str) -> Any:
        self._place, length = f"in {what} at byte {self.at:,}", 0
        for shift, byte in enumerate(self.data[self.at : self.at + 5]):
            length |= (byte & 0x7F) << (7 * shift)
            if byte < 0x80:
                start = self.at + shift + 1
                self.at = start + length
                if self.at <= len(self.data):
                    return CLASSES[kind].FromString(self.data[start : self.at])
                break
        raise InputError(f"The file is cut short, or damaged: it ends at byte {len(self.data):,}.")

    @contextlib.contextmanager
    def locating_errors(self) -> Iterator[None]:
        try:
            with np.errstate(all="ignore"):  # Values that are not finite are refused afterwards.
                yield
        except (InputError, DecodeError, OSError, ValueError, LookupError, SyntaxError) as error:
            cause = str(error) if isinstance(error, InputError) else "It cannot be decoded."
            raise InputError(f"{self.path}, {self._place}: {cause} {_ADVICE}") from None


def _decode(stream: _Stream, package: str) -> _Contents | None:
    """`package` is the game's version of ML-Agents, if that is known."""
    with stream.locating_errors():
        meta = stream.next("DemoMeta", "the header")
        if meta.version not in (0, 1) or stream.at > _HEADER_BYTES or meta.records < 0:
            raise InputError("This is not a .demo file of version 0 or 1.")
        stream.at = _HEADER_BYTES
        brain = stream.next("Brain", "the behaviour")
        if not meta.records:
            if len(stream.data) - stream.at > _HEADER_BYTES:
                raise InputError("It counts no records, as when Unity was not stopped cleanly.")
            return None
        start, first = stream.at, stream.next("DemoRecord", "record 1").info
    if first.observations and not _without_empty_sensors(first).observations:
        raise InputError(
            f"{stream.path} holds no observations: every sensor in it has size 0. Record it "
            "again, with a sensor on the agent."
        )
    states_layout = any(sensor.dimension_properties for sensor in first.observations)
    stream.at, package = start, package if states_layout and package else _PACKAGE_IF_UNSTATED
    with stream.locating_errors():
        return _records(stream, meta.records, Behaviour(brain, first, package), first)


def _records(stream: _Stream, count: int, behaviour: Behaviour, sample: Any) -> _Contents:
    spec = Spec(behaviour.observations, behaviour.actions)
    # Read `count` records and no more, since a stray copy of the header may follow the last one.
    room = min(count, len(stream.data) // _SMALLEST_RECORD)
    # Before allocating for all records, check that the stated shapes are sane and match the data.
    recording.blank(spec, 1, "An observation")
    codec = ObservationCodec(spec)
    codec.encode(behaviour.observation(sample))
    rows, actions = recording.blank(spec, room, "The file")
    has_action, ids = np.zeros(room, np.bool_), np.zeros(room, np.int64)
    for at in range(count):
        record = stream.next("DemoRecord", f"record {at + 1:,} of {count:,}")
        info = _without_empty_sensors(record.info)
        arrays = codec.encode(behaviour.observation(info))
        status = Status.after(info.done and not info.max_step_reached, info.done)
        mask = codec.mask(None, behaviour.mask(info), is_final=True)
        rows[at] = 0, 0, 0, 0, info.reward + info.group_reward, 0, status, mask, *arrays
        has_action[at], ids[at] = bool(record.action.ListFields()), info.id
        if has_action[at]:
            continuous, discrete = behaviour.read_action(record.action)
            actions[at] = continuous, np.clip(np.nan_to_num(discrete, nan=-1), -1, 2**30)
    return _Contents(spec, rows, actions, has_action, ids, behaviour.depends_on_package)


def _without_empty_sensors(info: Any) -> Any:
    """Converted files give a camera-only agent a vector sensor of size 0, which its game lacks."""
    for at in reversed(range(len(info.observations))):
        if 0 in info.observations[at].shape:
            del info.observations[at]
    return info

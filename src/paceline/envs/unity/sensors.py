"""A game's observations as arrays. Images come out with their channels first."""

import io
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from paceline.core.rows import Array
from paceline.core.spaces import Space
from paceline.envs.unity.settings import PADDING
from paceline.errors import InputError

_NONE, _TRANSLATIONAL, _VARIABLE = 1, 2, 4
_PNG_SIGNATURE_BYTES = 8
_MAX_IMAGES = 256


def mislabels_images(package_version: str) -> bool:
    """Whether it declares an uncompressed image as [channels, height, width], which is what a model
    gets in the game, and yet sends it to a trainer as [height, width, channels]."""
    return package_version.partition("-")[0] in ("3.0.0", "4.0.0")


class Sensor:
    def __init__(self, sample: Any, package_version: str) -> None:
        self._shape, properties = tuple(sample.shape), tuple(sample.dimension_properties)
        self._is_png = bool(sample.compression)
        self._is_set = len(self._shape) == 2 and properties[:1] == (_VARIABLE,)
        is_marked_last = properties == (_TRANSLATIONAL, _TRANSLATIONAL, _NONE)
        is_marked_first = properties[:2] == (_NONE, _TRANSLATIONAL)
        is_old = package_version[:2] in ("0.", "1.", "2.")  # Unmarked images have channels last.
        is_last = is_marked_last or (is_old and not is_marked_first)
        is_image = len(self._shape) == 3
        shape = self._shape[2:] + self._shape[:2] if is_image and is_last else self._shape
        self.depends_on_package = is_image and not (is_last or self._is_png)
        self._channels_are_last = is_image and (is_last or mislabels_images(package_version))
        if self._is_set:
            self.space = Space("Sequence", (shape[0], shape[1] + 1), "float32")
        else:
            dtype = "uint8" if self._is_png else "float32"
            self.space = Space("Box", shape, dtype, has_channels_first=is_image)

    def read(self, observation: Any) -> Array:
        if self._is_png:
            return self._image(observation)
        values = np.frombuffer(_packed(observation.floats), np.float32)
        if values.size != math.prod(self._shape):
            raise self._mismatch(observation, f"{values.size} values")
        if self._channels_are_last:
            channels, *sides = self.space.shape
            return np.moveaxis(values.reshape(*sides, channels), 2, 0)
        values = values.reshape(self._shape)
        if self._is_set:
            return values.compress(~(np.square(values).sum(axis=1) < PADDING), axis=0)
        return values

    def _image(self, observation: Any) -> Array:
        channels, *size = self.space.shape
        pieces = list(itertools.islice(_split(observation.png), _MAX_IMAGES + 1))
        # Read from each header before any decoding, since a small PNG can unpack to gigabytes.
        found = {(int.from_bytes(x[20:24], "big"), int.from_bytes(x[16:20], "big")) for x in pieces}
        if found != {tuple(size)} or len(pieces) > _MAX_IMAGES:
            raise self._mismatch(observation, f"images of {sorted(found)[0]}")
        return decode_png(observation.png, channels, observation.channel_mapping)

    def _mismatch(self, observation: Any, sent: str) -> InputError:
        return InputError(
            f"The sensor {observation.name} sent {sent}, and began as {self._shape}. "
            "Give every agent of a behaviour the same sensors."
        )


def decode_png(data: bytes, channels: int, mapping: Sequence[int]) -> Array:
    """[channels, height, width] uint8, from RGB images back to back.

    `mapping` gives each plane's channel, or -1. Planes that share a channel are averaged.
    """
    images = [Image.open(io.BytesIO(png), formats=["PNG"]).convert("RGB") for png in _split(data)]
    planes = np.concatenate([np.moveaxis(np.asarray(image), 2, 0) for image in images])
    targets = np.array(mapping[:] or ([0, 0, 0] if channels == 1 else range(channels)))
    if len(targets) > len(planes) or set(targets[targets >= 0].tolist()) != set(range(channels)):
        raise InputError(
            f"An image has {len(planes)} planes, mapped as {targets.tolist()}, which does not "
            f"give its {channels} channels. Check the sensor."
        )
    groups = (planes[np.flatnonzero(targets == channel)] for channel in range(channels))
    return np.array([x[0] if len(x) == 1 else np.rint(x.mean(axis=0)) for x in groups], np.uint8)


def _packed(floats: Any) -> bytes:
    """The numbers are the end of their message's bytes, which is the quickest way to them."""
    data: bytes = floats.SerializeToString()
    return data[len(data) - 4 * len(floats.data) :]


def _split(data: bytes) -> Iterator[bytes]:
    """By walking each image's chunks, since its contents could look like a signature."""
    start, at = 0, _PNG_SIGNATURE_BYTES
    while at + 12 <= len(data):
        is_last = data[at + 4 : at + 8] == b"IEND"
        at += 12 + int.from_bytes(data[at : at + 4], "big")
        if is_last:
            yield data[start:at]
            start, at = at, at + _PNG_SIGNATURE_BYTES
    if not start:
        raise InputError("A compressed observation is not a whole PNG. Check the sensor.")

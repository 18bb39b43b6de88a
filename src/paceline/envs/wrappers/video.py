"""For videos: an env that sends the trainer a rendered frame after each call."""

import functools
import reprlib
import traceback
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from paceline.core.rows import Array
from paceline.envs.interface import SimulatorWrapper, StepWriter
from paceline.envs.source import EnvSource, UnknownEnvArgument
from paceline.errors import InputError, install_command

_USUAL_RATE = 30
_FIX = 'For a video, have it take render_mode="rgb_array", and return [height, width, 3] bytes.'


class Frame(NamedTuple):
    pixels: Array  # [height, width, 3] bytes
    rate: float
    """Frames a second."""


def with_frames(source: EnvSource, only_seed: int | None = None) -> EnvSource:
    """An env that sends frames: of every episode, or of the one that starts from `only_seed`."""
    if refusal := source.capabilities.video_refusal:
        raise InputError(refusal)
    return EnvSource(functools.partial(VideoWrapper, source, only_seed))


class VideoWrapper(SimulatorWrapper):
    def __init__(self, source: EnvSource, only_seed: int | None) -> None:
        try:
            env = replace(source, kwargs={**source.kwargs, "render_mode": "rgb_array"}).open()
        except UnknownEnvArgument:
            env = source.open()  # It may render without being asked to.
        super().__init__(env)
        self._own = env if hasattr(env, "render") else env.wrapped
        self._only_seed, self._is_recording = only_seed, False

    def reset(self, seed: int | None, out: StepWriter) -> None:
        self.inner.reset(seed, out)
        if seed is not None:  # Else it follows an episode's last step, whose frame must be kept.
            frame = self._frame()  # In any case, so that an env that cannot render fails at once.
            self._is_recording = self._only_seed in (None, seed)
            if self._is_recording:
                out.send_to_trainer(frame)

    def step(self, actions: Mapping[str, Any], out: StepWriter) -> bool:
        has_ended = self.inner.step(actions, out)
        if self._is_recording:
            out.send_to_trainer(self._frame())
        return has_ended

    def _frame(self) -> Frame:
        try:
            image = self._own.render() if hasattr(self._own, "render") else None
        except NotImplementedError:
            image = None
        except Exception as error:
            if isinstance(cause := error.__cause__, ImportError) and cause.name == "pygame":
                fix = install_command("video")
                raise InputError(f"This env draws with pygame. {fix}") from None
            trace = "".join(traceback.format_exception(error)[2:]).rstrip()
            raise InputError(f"render() failed. Fix it, or leave out the video.\n{trace}") from None
        rate = (getattr(self._own, "metadata", None) or {}).get("render_fps")
        return Frame(_as_rgb(image), float(rate) if rate and rate > 0 else _USUAL_RATE)


def _as_rgb(image: Any) -> Array:
    pixels = np.asarray(image)
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    is_image = pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4) and pixels.size
    if not is_image or pixels.dtype.kind not in "fiub":
        found = f"shape {pixels.shape}" if pixels.ndim else reprlib.repr(image)
        raise InputError(f"The env's render() gave {found}. {_FIX}")
    if pixels.dtype.kind in "fb" and pixels.max() <= 1:
        pixels = pixels * 255.0
    pixels = pixels.clip(0, 255).astype(np.uint8)
    return np.ascontiguousarray(np.broadcast_to(pixels[..., :3], (*pixels.shape[:2], 3)))

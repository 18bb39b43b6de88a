"""An env that posts a picture of itself after each call, for a video."""

import reprlib
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from paceline.core.rows import Array
from paceline.envs.interface import StepWriter
from paceline.envs.source import EnvSource
from paceline.errors import InputError, install_command

_USUAL_RATE = 30
_FIX = 'For a video, have it take render_mode="rgb_array", and return [height, width, 3] bytes.'


class Frame(NamedTuple):
    pixels: Array  # [height, width, 3] bytes
    rate: float
    """Frames a second."""


class VideoWrapper:
    def __init__(self, source: EnvSource) -> None:
        try:
            env = replace(source, kwargs={**source.kwargs, "render_mode": "rgb_array"}).open()
        except InputError as error:
            if "render_mode" not in str(error):
                raise
            env = source.open()  # It may draw without being asked to.
        self._env, self._own = env, getattr(env, "wrapped", env)
        self.specs, self.teams, self.episode_limit = env.specs, env.teams, env.episode_limit

    def reset(self, seed: int | None, out: StepWriter) -> None:
        self._env.reset(seed, out)
        if seed is not None:  # Else it follows an episode's last step, whose picture must stay.
            out.post(self._frame())

    def step(self, actions: Mapping[str, Sequence[Any]], out: StepWriter) -> bool:
        has_ended = self._env.step(actions, out)
        out.post(self._frame())
        return has_ended

    def receive(self, letter: Any) -> None:
        self._env.receive(letter)

    def close(self) -> None:
        self._env.close()

    def _frame(self) -> Frame:
        try:
            picture = self._own.render() if hasattr(self._own, "render") else None
        except NotImplementedError:
            picture = None
        except Exception as error:
            if "pygame is not installed" in str(error):
                raise InputError(
                    f"This env draws with pygame. {install_command('video')}"
                ) from None
            trace = "".join(traceback.format_exception(error)[2:]).rstrip()
            raise InputError(f"render() failed. Fix it, or leave out --video.\n{trace}") from None
        rate = (getattr(self._own, "metadata", None) or {}).get("render_fps")
        return Frame(_as_rgb(picture), float(rate) if rate and rate > 0 else _USUAL_RATE)


def _as_rgb(picture: Any) -> Array:
    pixels = np.asarray(picture)
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    is_picture = pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4) and pixels.size
    if not is_picture or pixels.dtype.kind not in "fiub":
        found = f"shape {pixels.shape}" if pixels.ndim else reprlib.repr(picture)
        raise InputError(f"The env's render() gave {found}. {_FIX}")
    if pixels.dtype.kind in "fb" and pixels.max() <= 1:
        pixels = pixels * 255.0
    pixels = pixels.clip(0, 255).astype(np.uint8)
    return np.ascontiguousarray(np.broadcast_to(pixels[..., :3], (*pixels.shape[:2], 3)))

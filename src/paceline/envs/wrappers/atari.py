"""The wrapper that is named `Atari`."""

import math
from typing import Any

from gymnasium.wrappers import AtariPreprocessing, TimeLimit

from paceline.errors import InputError, require_extra

_EPISODE_FRAMES = 108_000  # Half an hour.


def standard_preprocessing(
    env: Any, frame_skip: int = 4, screen_size: int = 84, noop_max: int = 30
) -> Any:
    if not hasattr(env.unwrapped, "ale"):
        raise InputError("The wrapper Atari is for a game of ale-py, such as ALE/Pong-v5.")
    if env.observation_space.shape != env.unwrapped.observation_space.shape:
        raise InputError(
            "The wrapper Atari needs the game's raw frames, and this env already changes them. "
            "Give the env without its preprocessing. To keep that, evaluate with wrappers=[], or "
            "train without the preset."
        )
    require_extra("atari", "cv2")
    # The wrapper skips frames itself, to see the last two. The game has no public setter for this.
    env.unwrapped._frameskip = 1
    limit = env.spec and env.spec.max_episode_steps
    if limit:  # The env's own TimeLimit would now count frames, so the one below takes its place.
        env.set_wrapper_attr("_max_episode_steps", math.inf)
    env = AtariPreprocessing(env, noop_max, frame_skip, screen_size)
    return TimeLimit(env, limit or _EPISODE_FRAMES // frame_skip)

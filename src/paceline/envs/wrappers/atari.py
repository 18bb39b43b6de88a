"""The wrapper that is named `Atari`."""

from typing import Any

from gymnasium.wrappers import AtariPreprocessing, TimeLimit

from paceline.errors import InputError, require_extra

_EPISODE_FRAMES = 108_000  # Half an hour.


def standard_preprocessing(env: Any, frame_skip: int = 4, screen_size: int = 84) -> Any:
    if not hasattr(env.unwrapped, "ale"):
        raise InputError("The wrapper Atari is for a game of ale-py, such as ALE/Pong-v5.")
    require_extra("atari", "cv2")
    # The wrapper skips frames itself, to see the last two. The game has no public setter for this.
    env.unwrapped._frameskip = 1
    env = AtariPreprocessing(env, frame_skip=frame_skip, screen_size=screen_size)
    return TimeLimit(env, _EPISODE_FRAMES // frame_skip)

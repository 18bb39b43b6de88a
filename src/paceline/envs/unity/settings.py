"""How to start a Unity game, or wait for the Editor."""

from typing import ClassVar

from paceline.envs.games.settings import AbsolutePath, GameSettings
from paceline.settings.values import Count, Positive, Whole

EDITOR_PORT = 5004
PADDING = 0.01
"""A row of a variable-length observation is empty if its squares sum to less."""


class UnityEnv(GameSettings):
    """A built game, or without a path the Editor. Pass it wherever an env is wanted."""

    env_prefix: ClassVar[str] = "unity:"

    host: str | None = None
    """The address to listen on, in place of loopback."""
    no_graphics: bool = False
    """Start a build without rendering."""
    no_graphics_monitor: bool = False
    """Only the first copy of a build renders."""
    num_areas: Count = 1
    """Training areas, for a game that replicates them."""
    log_folder: AbsolutePath = None
    """Where a build writes Player-N.log."""
    reorder_images: bool = True
    """Put in order the uncompressed images that packages 3.0.0 and 4.0.0 send scrambled."""
    width: Count = 84
    """The window's width."""
    height: Count = 84
    """The window's height."""
    quality_level: Whole = 5
    """Unity's graphics quality level."""
    time_scale: Positive = 20.0
    """How much faster than real time it runs."""
    target_frame_rate: int = -1
    """-1 is as fast as it can."""
    capture_frame_rate: int = 60
    """Frames in a second of game time."""

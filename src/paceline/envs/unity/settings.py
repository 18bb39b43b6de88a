"""How to start a Unity game, or wait for the Editor."""

import os
import shlex
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from paceline.settings.base import Settings
from paceline.settings.values import Count, Positive, Whole

EDITOR_PORT = 5004
PADDING = 0.01
"""A row of a variable-length observation is empty if its squares sum to less."""


def _words(value: Any) -> Any:
    words = shlex.split(value) if isinstance(value, str) else value
    return [str(word) for word in words] if isinstance(words, list | tuple) else words


def _path(value: Any) -> Any:
    is_editor = value is None or str(value).lower() in ("", "editor")
    return None if is_editor else os.path.abspath(os.path.expanduser(value))  # noqa: PTH100, PTH111


Port = Annotated[Count, Field(le=65_535)]


class UnityEnv(Settings):
    """A built game, or without a path the Editor. Pass it wherever an env is wanted."""

    env_prefix: ClassVar[str] = "unity:"

    path: Annotated[str | None, BeforeValidator(_path)] = None
    """The path of the built game."""
    args: Annotated[tuple[str, ...], BeforeValidator(_words)] = ()
    """Arguments for a build's command line."""
    port: Port | None = None
    """The first copy's port; the others count up. By default any, or 5004 for the Editor."""
    host: str | None = None
    """The address to listen on, in place of loopback."""
    no_graphics: bool = False
    """Start a build without rendering."""
    no_graphics_monitor: bool = False
    """Only the first copy of a build renders."""
    num_areas: Count = 1
    """Training areas, for a game that replicates them."""
    log_folder: Annotated[str | None, BeforeValidator(_path)] = None
    """Where a build writes Player-N.log."""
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

    def __init__(self, path: Any = None, **settings: Any) -> None:
        super().__init__(path=path, **settings)

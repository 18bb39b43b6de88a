"""How to start a Godot game, or wait for the Editor."""

from typing import ClassVar, Self

from pydantic import model_validator

from paceline.envs.games.settings import GameSettings
from paceline.settings.values import Count, Positive

EDITOR_PORT = 11008


class GodotEnv(GameSettings):
    """An exported game, a project's folder, or without a path the Editor. Pass it as the env."""

    env_prefix: ClassVar[str] = "godot:"

    engine: str | None = None
    """The Godot executable that runs a project. By default `$GODOT`, or `godot` on the PATH."""
    show_window: bool = False
    """Whether the game renders. Cameras draw nothing without it."""
    speedup: Positive | None = None
    """How much faster than real time it runs. By default, with no window, as fast as it can."""
    action_repeat: Count | None = None
    """Physics ticks for each decision. By default, as the game's Sync node has it."""

    @model_validator(mode="after")
    def _editor_takes_only_a_port(self) -> Self:
        if self.path is None:
            keys = "args", "engine", "show_window", "speedup", "action_repeat"
            self._refuse_changes("on the Editor, which Paceline does not start", *keys)
        return self

"""How to start a Godot game, or wait for the Editor."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, model_validator

from paceline.envs.games.settings import GameSettings
from paceline.settings.values import Count, Positive

EDITOR_PORT = 11008
LAUNCH_KEYS = "args", "engine", "show_window", "speedup", "action_repeat"


def _program(value: Any) -> Any:
    """A bare name is looked up on the PATH. Any other must work from another folder too."""
    is_path = isinstance(value, str | Path) and Path(value).name != value
    return str(Path(value).expanduser().absolute()) if is_path else value


class GodotEnv(GameSettings):
    """An exported game, a project's folder, or without a path the Editor. Pass it as the env."""

    env_prefix: ClassVar[str] = "godot:"

    engine: Annotated[str | None, BeforeValidator(_program)] = None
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
            self._refuse_changes("on the Editor, which Paceline does not start", *LAUNCH_KEYS)
        return self

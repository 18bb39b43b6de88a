"""`godot:PATH`, `godot:editor` and `GodotEnv`, as an env source."""

from collections.abc import Mapping
from typing import Any, Self

from paceline.envs.games.source import GameSource
from paceline.envs.godot import launching
from paceline.envs.godot.game import Game
from paceline.envs.godot.settings import LAUNCH_KEYS, GodotEnv
from paceline.envs.interface import Simulator, StartInfo
from paceline.envs.registry import Capabilities
from paceline.errors import InputError


class GodotSource(GameSource):
    settings_class = GodotEnv
    not_shared_with_editor = "port", *LAUNCH_KEYS
    capabilities = Capabilities(
        is_external=True,
        can_change_on_resume=True,  # From the Editor to many copies of an exported game.
        takes_wrappers=False,
        video_refusal="Paceline cannot record a video of a Godot game. Use Godot's Movie Maker.",
    )

    @classmethod
    def parse(cls, env: Any, kwargs: Mapping[str, Any]) -> Self:
        source = super().parse(env, kwargs)
        launching.import_new_project(source.settings)  # Here, or its copies would all do it.
        return source

    def require_env_params(self) -> None:
        raise InputError(
            "The Godot plugin cannot receive env_params. Give constants on the game's command "
            "line, as in --env-arg args=--gravity=5."
        )

    def open(self, start: StartInfo = StartInfo()) -> Simulator:  # noqa: B008
        return Game(self.settings, self.mapping_rules, start)

"""`unity:PATH`, `unity:editor` and `UnityEnv`, as an env source."""

from collections.abc import Mapping
from typing import Any, Self

from paceline.envs.games.source import GameSource
from paceline.envs.interface import Simulator, StartInfo
from paceline.envs.registry import Capabilities
from paceline.envs.unity.settings import UnityEnv
from paceline.errors import require_extra


class UnitySource(GameSource):
    settings_class = UnityEnv
    own_to_training = "port", "log_folder"
    capabilities = Capabilities(
        is_external=True,
        has_own_teams=True,
        allows_unused_policies=True,  # One config file often serves several scenes.
        can_change_on_resume=True,  # As in mlagents-learn: from the Editor to many builds.
        takes_wrappers=False,
        video_refusal="Paceline cannot record a video of a Unity game. Use Unity's own Recorder.",
    )

    @classmethod
    def parse(cls, env: Any, kwargs: Mapping[str, Any]) -> Self:
        require_extra("unity", "grpc")
        return super().parse(env, kwargs)

    def open(self, start: StartInfo = StartInfo()) -> Simulator:  # noqa: B008
        from paceline.envs.unity.game import Game  # Only workers need gRPC.

        return Game(self.settings, self.mapping_rules, start)

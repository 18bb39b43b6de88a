"""`unity:PATH`, `unity:editor` and `UnityEnv`, as an env source."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

from paceline.envs.games.source import GameSource
from paceline.envs.interface import Simulator, StartInfo
from paceline.envs.registry import Capabilities
from paceline.envs.unity.settings import UnityEnv
from paceline.errors import require_extra


class UnitySource(GameSource):
    settings_class = UnityEnv
    not_shared_with_evaluation = not_shared_with_editor = "port", "log_folder"
    earlier_kwargs: ClassVar = {"reorder_images": False}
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
        source = super().parse(env, kwargs)  # A new run must store that it has the new default.
        return replace(source, kwargs={"reorder_images": True, **source.kwargs})

    def open(self, start: StartInfo = StartInfo()) -> Simulator:  # noqa: B008
        from paceline.envs.unity.game import Game  # Only workers need gRPC.

        return Game(self.settings, self.mapping_rules, start)

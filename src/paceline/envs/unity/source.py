"""`unity:PATH`, `unity:editor` and `UnityEnv`, as an env source."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from paceline.envs.interface import Simulator, StartInfo
from paceline.envs.registry import Capabilities
from paceline.envs.source import EnvSource
from paceline.envs.unity.settings import UnityEnv
from paceline.errors import require_extra

_EDITOR = f"{UnityEnv.env_prefix}editor"


class UnitySource(EnvSource):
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
        if not isinstance(env, str):
            env, kwargs = _EDITOR, ({} if inspect.isclass(env) else env.chosen()) | dict(kwargs)
        chosen = _settings(env, kwargs).model_dump(mode="json", exclude_unset=True)
        return cls(UnityEnv.env_prefix + (chosen.pop("path") or "editor"), chosen)

    @property
    def single_env_refusal(self) -> str:
        if self.target != _EDITOR:
            return ""
        return "The Editor is a single env. Use a build for more, or for evaluation."

    def for_evaluation(self) -> EnvSource:
        if self.target == _EDITOR:
            return self
        return replace(self, kwargs={**self.kwargs, "port": None, "log_folder": None})

    def open(self, start: StartInfo = StartInfo()) -> Simulator:  # noqa: B008
        from paceline.envs.unity.game import Game  # Only workers need gRPC.

        return Game(_settings(str(self.target), self.kwargs), self.mapping_rules, start)


def _settings(name: str, kwargs: Mapping[str, Any]) -> UnityEnv:
    return UnityEnv(**{"path": name.removeprefix(UnityEnv.env_prefix), **kwargs})

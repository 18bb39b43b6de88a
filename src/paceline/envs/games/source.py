"""`PREFIX:PATH`, `PREFIX:editor` and a game's settings object, as an env source."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

from paceline.envs.games.settings import GameSettings
from paceline.envs.source import EnvSource


class GameSource(EnvSource):
    settings_class: ClassVar[type[GameSettings]]
    own_to_training: ClassVar[tuple[str, ...]] = ("port",)
    """The settings that an evaluation's copy of the game must not share."""

    @classmethod
    def parse(cls, env: Any, kwargs: Mapping[str, Any]) -> Self:
        prefix = cls.settings_class.env_prefix
        if not isinstance(env, str):
            env, kwargs = prefix, ({} if inspect.isclass(env) else env.chosen()) | dict(kwargs)
        chosen = cls(env, kwargs).settings.model_dump(mode="json", exclude_unset=True)
        return cls(prefix + (chosen.pop("path") or "editor"), chosen)

    @property
    def settings(self) -> Any:
        path = str(self.target).removeprefix(self.settings_class.env_prefix)
        return self.settings_class(**{"path": path, **self.kwargs})

    @property
    def single_env_refusal(self) -> str:
        if self.settings.path is not None:
            return ""
        return "The Editor is a single env. Use a build for more, or for evaluation."

    def for_evaluation(self) -> EnvSource:
        if self.settings.path is None:
            return self
        return replace(self, kwargs={**self.kwargs, **dict.fromkeys(self.own_to_training)})

"""`PREFIX:PATH`, `PREFIX:editor` and a game's settings object, as an env source."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

from paceline.envs.games.settings import GameSettings
from paceline.envs.source import EnvSource
from paceline.errors import InputError


class GameSource(EnvSource):
    settings_class: ClassVar[type[GameSettings]]
    not_shared_with_evaluation: ClassVar[tuple[str, ...]] = ("port",)
    not_shared_with_editor: ClassVar[tuple[str, ...]]
    """The settings that a resume drops if it goes from the Editor to a build, or back."""

    @classmethod
    def parse(cls, env: Any, kwargs: Mapping[str, Any]) -> Self:
        prefix = cls.settings_class.env_prefix
        if not isinstance(env, str):
            env, kwargs = prefix, ({} if inspect.isclass(env) else env.chosen()) | dict(kwargs)
        chosen = cls(env, kwargs).settings.model_dump(mode="json", exclude_unset=True)
        return cls(prefix + (chosen.pop("path") or "editor"), chosen)

    @classmethod
    def kept_on_resume(cls, config: Mapping[str, Any], env: Any) -> dict[str, Any]:
        kept = super().kept_on_resume(config, env)
        if cls.kind_of(env) is not cls or inspect.isclass(env):
            return kept
        new, old = cls(env).settings if isinstance(env, str) else env, cls(config["env"]).settings
        dropped = set(new.chosen())
        dropped.update(cls.not_shared_with_editor if bool(new.path) != bool(old.path) else ())
        return {key: value for key, value in kept.items() if key not in dropped}

    @property
    def settings(self) -> Any:
        path = str(self.target).removeprefix(self.settings_class.env_prefix)
        return self.settings_class(**{"path": path, **self.kwargs})

    @property
    def single_env_refusal(self) -> str:
        if self.settings.path is not None:
            return ""
        return "The Editor is a single env. Use a build for more, or for evaluation."

    def require_unattended(self, is_alone: bool) -> None:
        if self.settings.path is None:
            raise InputError("A sweep cannot press Play in the Editor. Give the path of a build.")
        for key in () if is_alone else self.not_shared_with_evaluation:
            if getattr(self.settings, key) is not None:
                raise InputError(
                    f"A sweep's runs cannot share a {key}. Remove it, or set parallel: 1."
                )

    def for_evaluation(self) -> EnvSource:
        if self.settings.path is None:
            return self
        unset = dict.fromkeys(self.not_shared_with_evaluation)
        return replace(self, kwargs={**self.kwargs, **unset})

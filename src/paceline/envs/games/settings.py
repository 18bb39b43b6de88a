"""The settings that every kind of game has."""

import os
import re
import shlex
import sys
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from paceline.settings.base import Settings
from paceline.settings.values import Count


def _words(value: Any) -> Any:
    if isinstance(value, str):
        words = shlex.shlex(value, posix=True)
        words.whitespace_split, words.commenters = True, ""
        if sys.platform == "win32" or not re.search(r"\\[ \"']", value):
            words.escape = ""  # The backslashes are those of a Windows path.
        try:
            value = list(words)
        except ValueError:
            raise ValueError("should close each of its quotes, or be a list") from None
    return [str(word) for word in value] if isinstance(value, list | tuple) else value


def _path(value: Any) -> Any:
    is_editor = value is None or str(value).lower() in ("", "editor")
    return None if is_editor else os.path.abspath(os.path.expanduser(value))  # noqa: PTH100, PTH111


AbsolutePath = Annotated[str | None, BeforeValidator(_path)]
Port = Annotated[Count, Field(le=65_535)]


class GameSettings(Settings):
    env_prefix: ClassVar[str]

    path: AbsolutePath = None
    """The path of the game. Without it, Paceline waits for the Editor."""
    args: Annotated[tuple[str, ...], BeforeValidator(_words)] = ()
    """Arguments for the game's command line."""
    port: Port | None = None
    """The first copy's port; the others count up. By default any, or the Editor's usual one."""

    def __init__(self, path: Any = None, **settings: Any) -> None:
        super().__init__(path=path, **settings)

    def port_for(self, index: int, editor_port: int) -> int:
        """For the copy with this index. 0 stands for any free port."""
        if self.path is None:
            return self.port or editor_port
        return self.port + index if self.port else 0

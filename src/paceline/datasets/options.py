"""The options that every reader of episode files takes."""

from collections.abc import Callable
from typing import NamedTuple


class ReadOptions(NamedTuple):
    policy: str | None
    """Whose steps to take from a file that has several policies."""
    actions_normalized: bool | None
    """Whether RLlib's continuous actions are scaled to [-1, 1]. None if the user has not said."""
    warn: Callable[[str, str], None]
    """Takes the name of an ambiguous file, and a sentence on how it was read and the fix."""

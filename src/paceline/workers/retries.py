"""When to try a failed env again, and when to give up on it."""

import time
from collections.abc import Iterable

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0


class Retries:
    """Counts each env's failures since it last made progress."""

    def __init__(self, retry_time: float) -> None:
        self._retry_time = retry_time
        self._streaks: dict[int, tuple[int, float]] = {}  # How many, and when the first was.
        self.has_seen_progress = False
        self.not_before = 0.0

    def progressed(self, envs: Iterable[int]) -> None:
        for env in envs:
            self.clear(env)
            self.has_seen_progress = True

    def clear(self, env: int) -> None:
        self._streaks.pop(env, None)

    def failed(self, env: int) -> int | None:
        """Schedule the next try. If there is to be none, returns the number of failures."""
        now = time.monotonic()
        failures, since = self._streaks.get(env, (0, now))
        self._streaks[env] = failures + 1, since
        if failures >= 2 and now - since >= self._retry_time:
            return failures + 1
        if failures:  # The first retry is immediate.
            pause = min(_FIRST_PAUSE * 2 ** min(failures - 1, 10), _LONGEST_PAUSE)
            self.not_before = max(self.not_before, now + pause)
        return None

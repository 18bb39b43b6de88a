"""A clock for deadlines that does not run while the machine or the process is suspended."""

import time

_LONGEST_GAP = 1.0  # Seconds. Deadlines are polled far more often, so a longer gap is a suspend.


class AwakeClock:
    def __init__(self) -> None:
        self.polled_at = time.monotonic()

    def poll(self) -> float:
        """Seconds since the last poll, capped at `_LONGEST_GAP`."""
        before, self.polled_at = self.polled_at, time.monotonic()
        return min(self.polled_at - before, _LONGEST_GAP)

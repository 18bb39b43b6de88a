"""A clock for deadlines that does not run while the machine or the process is suspended."""

import time

_LONGEST_GAP = 1.0  # Whoever watches a deadline polls far more often than this.


class AwakeClock:
    def __init__(self) -> None:
        self.polled_at = time.monotonic()

    def poll(self) -> float:
        """The seconds since the last poll, of which a long gap counts only as a short one."""
        before, self.polled_at = self.polled_at, time.monotonic()
        return min(self.polled_at - before, _LONGEST_GAP)

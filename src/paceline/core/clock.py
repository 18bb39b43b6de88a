"""Rates, and a clock for deadlines that stops while the machine or the process is suspended."""

import time

_LONGEST_GAP = 1.0  # Seconds. Deadlines are polled far more often, so a longer gap is a suspend.


def per_second(count: float, seconds: float) -> float:
    """No time at all counts as one tick of the clock, which on Windows can be 15.6 ms."""
    return count / (seconds or time.get_clock_info("monotonic").resolution)


class AwakeClock:
    def __init__(self) -> None:
        self.polled_at = time.monotonic()

    def poll(self) -> float:
        """Seconds since the last poll, capped at `_LONGEST_GAP`."""
        before, self.polled_at = self.polled_at, time.monotonic()
        return min(self.polled_at - before, _LONGEST_GAP)

"""Detects when a step count passes a multiple of an interval."""


def crosses(start: int, stop: int, interval: int | None) -> bool:
    """Whether a multiple of `interval` lies in (start, stop]."""
    return interval is not None and stop // interval > start // interval

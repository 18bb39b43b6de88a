"""Things that fall due at fixed step counts."""


def crosses(start: int, stop: int, interval: int | None) -> bool:
    """Whether a multiple of `interval` lies in (start, stop]."""
    return interval is not None and stop // interval > start // interval

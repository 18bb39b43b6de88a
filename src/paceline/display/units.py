"""Formats durations, sizes and numbers for display."""

import math
import numbers
from collections.abc import Mapping


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes:02} min"
    return f"{minutes} min {whole_seconds:02} s" if minutes else f"{whole_seconds} s"


def size(count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9)):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count / 1e6:,.0f} MB"


def number(value: float | None) -> str:
    if not isinstance(value, numbers.Real) or math.isnan(value):
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def scores(return_mean: float, by_policy: Mapping[str, float], success_rate: float | None) -> str:
    """Several policies each show their own return. Their mean would blend predators and prey."""
    each = " / ".join(f"{name} {number(score)}" for name, score in by_policy.items())
    text = f"return {each if len(by_policy) > 1 else number(return_mean)}"
    return text if success_rate is None else f"{text}, success {success_rate:.0%}"


def short(value: float) -> str:
    """For an axis: 1500000 is 1.5M."""
    for suffix, scale in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if scale <= abs(value) < 1000 * scale:
            return f"{value / scale:.7g}{suffix}"
    return f"{value:.7g}"

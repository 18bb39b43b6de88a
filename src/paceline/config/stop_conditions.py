"""The `stop` setting: conditions on metrics that finish a run."""

import math
import operator
import re
from collections.abc import Mapping
from typing import Any

from paceline.settings.base import SettingError
from paceline.settings.values import read_real

_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}


def read_conditions(given: Any) -> dict[str, str]:
    """Each as text such as ">= 475.0". A bare number is one to reach or exceed."""
    if not isinstance(given, Mapping | None):
        raise ValueError("should be a dict, such as {return_mean: 475, loss: '< 0.01'}")
    conditions = {}
    for metric, value in (given or {}).items():
        sign, number = re.findall(r"([<>]=?|)(.*)", str(value).strip())[0]
        try:
            conditions[str(metric)] = f"{sign or '>='} {read_real(number)!r}"
        except ValueError:
            raise SettingError(f"{metric} should be a number, or such as '< 0.01'.") from None
    return conditions


def first_met(conditions: Mapping[str, str], metrics: Mapping[str, float]) -> str:
    """The first condition that holds, as text, or else an empty string."""
    for metric, condition in conditions.items():
        sign, number = condition.split()
        if _COMPARISONS[sign](metrics.get(metric, math.nan), float(number)):
            return f"{metric} {condition}"
    return ""


def first_easier(conditions: Mapping[str, str], earlier: Mapping[str, str]) -> str:
    """The first condition that might hold where none of `earlier` does, or an empty string."""
    for metric, condition in conditions.items():
        (sign, number), before = condition.split(), earlier.get(metric, "")
        is_harder = before[:1] == sign[0] and first_met(earlier, {metric: float(number)})
        if condition != before and not is_harder:
            return f"{metric} {condition}"
    return ""

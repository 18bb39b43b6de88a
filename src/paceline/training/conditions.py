"""Stop conditions, and the names of the metrics that they and sweeps can refer to."""

import math
import operator
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from paceline.errors import suggestion
from paceline.settings.base import SettingError
from paceline.settings.values import read_real

if TYPE_CHECKING:
    from paceline.training.recipe import Recipe

_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_OF_A_POLICY = "steps", "episodes", "updates", "return_mean", "length_mean", "updates_per_step"
_OF_A_RUN = "seconds", "steps_per_second"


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
    """That condition as text, or else nothing."""
    for metric, condition in conditions.items():
        sign, number = condition.split()
        if _COMPARISONS[sign](metrics.get(metric, math.nan), float(number)):
            return f"{metric} {condition}"
    return ""


def first_easier(conditions: Mapping[str, str], earlier: Mapping[str, str]) -> str:
    """One that might hold where none of `earlier` does, as text, or else nothing."""
    for metric, condition in conditions.items():
        (sign, number), before = condition.split(), earlier.get(metric, "")
        is_harder = before[:1] == sign[0] and first_met(earlier, {metric: float(number)})
        if condition != before and not is_harder:
            return f"{metric} {condition}"
    return ""


def require_known(metric: str, recipe: "Recipe", key: str, with_evaluations: bool = False) -> None:
    """What an env puts in its info cannot be known beforehand, nor a user's own algorithm's."""
    algorithms = [recipe.algorithm, *(x.algorithm for x in recipe.policies.values())]
    if metric.startswith("info/") or not all(x.is_built_in() for x in algorithms):
        return
    own = {*_OF_A_POLICY, *(name for x in algorithms for name in (*x.live_keys(), *x.losses))}
    own |= {"elo"} if recipe.settings.self_play else set()
    own -= {"episodes", "return_mean", "length_mean"} if recipe.settings.offline else set()
    known = {*own, *_OF_A_RUN, *(f"lesson/{name}" for name in recipe.settings.env_params)}
    known |= {"eval/return_mean"} if with_evaluations and recipe.settings.eval_every else set()
    policy, _, rest = metric.rpartition("/")
    if metric.startswith("eval/") and metric not in known:
        fix = "Set eval_every." if with_evaluations else "Use return_mean."
        why = "this run does not evaluate" if with_evaluations else "evaluations come too late"
        raise SettingError(f"{key} cannot use {metric}: {why}. {fix}", key)
    if metric not in known and not (policy in recipe.policies and rest in own):
        hint = "Did you mean 'return_mean'?" if "reward" in metric else suggestion(metric, known)
        raise SettingError(f"{key} names the metric {metric!r}, which is not reported. {hint}", key)

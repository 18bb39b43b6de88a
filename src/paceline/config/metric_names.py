"""Checks that a metric which a stop condition or a sweep names will be reported."""

from paceline.config.run_config import RunConfig
from paceline.errors import suggestion
from paceline.settings.base import SettingError

_COUNTS = "steps", "updates", "updates_per_step"
_SCORES = "return_mean", "success_rate"
_OF_EPISODES = *_SCORES, "episodes", "length_mean"
_OF_A_RUN = "seconds", "steps_per_second"


def require_known(metric: str, config: RunConfig, key: str) -> None:
    """Metrics from an env's info, or from a user's own algorithm, cannot be checked beforehand."""
    settings = config.settings
    if metric.startswith("eval/") and not settings.eval_every:
        problem = f"{key} cannot use {metric}: this run does not evaluate."
        raise SettingError(f"{problem} Set eval_every.", key)
    algorithms = [config.algorithm, *(x.algorithm for x in config.policies.values())]
    if metric.startswith("info/") or not all(x.is_built_in() for x in algorithms):
        return
    own = {*_COUNTS, *(name for x in algorithms for name in (*x.live_keys(), *x.losses))}
    own.update(["elo"] if settings.self_play else [], [] if settings.offline else _OF_EPISODES)
    known = {*own, *_OF_A_RUN, *(f"lesson/{name}" for name in settings.env_params)}
    of_policies = {f"{policy}/{name}" for policy in config.policies for name in own}
    if settings.eval_every:
        known |= {f"eval/{name}" for name in (*_SCORES, "return_std")}
        of_policies |= {f"eval/{policy}/{name}" for policy in config.policies for name in _SCORES}
    if metric not in known | of_policies:
        meant = "eval/return_mean" if metric.startswith("eval/") else "return_mean"
        hint = f"Did you mean {meant!r}?" if "reward" in metric else suggestion(metric, known)
        raise SettingError(f"{key} names the metric {metric!r}, which is not reported. {hint}", key)

"""Checks that a metric which a stop condition or a sweep names will be reported."""

from paceline.config.run_config import RunConfig
from paceline.errors import suggestion
from paceline.settings.base import SettingError

_OF_A_POLICY = "steps", "episodes", "updates", "return_mean", "length_mean", "updates_per_step"
_OF_A_RUN = "seconds", "steps_per_second"


def require_known(metric: str, config: RunConfig, key: str, with_evaluations: bool = False) -> None:
    """Metrics from an env's info, or from a user's own algorithm, cannot be checked beforehand."""
    algorithms = [config.algorithm, *(x.algorithm for x in config.policies.values())]
    if metric.startswith("info/") or not all(x.is_built_in() for x in algorithms):
        return
    own = {*_OF_A_POLICY, *(name for x in algorithms for name in (*x.live_keys(), *x.losses))}
    own |= {"elo"} if config.settings.self_play else set()
    own -= {"episodes", "return_mean", "length_mean"} if config.settings.offline else set()
    known = {*own, *_OF_A_RUN, *(f"lesson/{name}" for name in config.settings.env_params)}
    known |= {"eval/return_mean"} if with_evaluations and config.settings.eval_every else set()
    policy, _, rest = metric.rpartition("/")
    if metric.startswith("eval/") and metric not in known:
        fix = "Set eval_every." if with_evaluations else "Use return_mean."
        why = "this run does not evaluate" if with_evaluations else "evaluations come too late"
        raise SettingError(f"{key} cannot use {metric}: {why}. {fix}", key)
    if metric not in known and not (policy in config.policies and rest in own):
        hint = "Did you mean 'return_mean'?" if "reward" in metric else suggestion(metric, known)
        raise SettingError(f"{key} names the metric {metric!r}, which is not reported. {hint}", key)

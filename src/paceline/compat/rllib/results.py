"""The dict that `train()` returns. It has both RLlib's old keys and its current ones."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from paceline.settings.yaml_format import to_yaml

POLICY = "default_policy"
CONSTANTS = {
    "ALL_MODULES": "__all_modules__",
    "ENV_RUNNER_RESULTS": "env_runners",
    "EVALUATION_RESULTS": "evaluation",
    "LEARNER_RESULTS": "learners",
    "EPISODE_LEN_MEAN": "episode_len_mean",
    "EPISODE_RETURN_MAX": "episode_return_max",
    "EPISODE_RETURN_MEAN": "episode_return_mean",
    "EPISODE_RETURN_MIN": "episode_return_min",
    "NUM_ENV_STEPS_SAMPLED": "num_env_steps_sampled",
    "NUM_ENV_STEPS_SAMPLED_LIFETIME": "num_env_steps_sampled_lifetime",
    "NUM_ENV_STEPS_TRAINED": "num_env_steps_trained",
    "NUM_ENV_STEPS_TRAINED_LIFETIME": "num_env_steps_trained_lifetime",
    "NUM_EPISODES": "num_episodes",
    "NUM_EPISODES_LIFETIME": "num_episodes_lifetime",
}
"""The constants of `ray.rllib.utils.metrics`."""
_LOSSES = {
    "loss": "total_loss",
    "policy_loss": "policy_loss",
    "value_loss": "vf_loss",
    "entropy": "entropy",
    "approx_kl": "kl",
    "lr": "cur_lr",
    "value_mean": "mean_q",
    "temperature": "alpha_value",
}


class Totals(NamedTuple):
    iterations: int = 0
    steps: int = 0
    updates: int = 0
    episodes: int = 0
    seconds: float = 0.0


class Batching(NamedTuple):
    rows_per_update: int = 1
    is_on_policy: bool = False

    def steps_trained(self, totals: Totals) -> int:
        """As the old keys count it: a rollout counts once, however many epochs it gets."""
        return totals.steps if self.is_on_policy else totals.updates * self.rows_per_update


def episode_stats(returns: Sequence[float], lengths: Sequence[int], new: int) -> dict[str, Any]:
    """Statistics of the recent episodes, `new` of which ended in this iteration."""
    values = returns or [math.nan]
    stats = {"mean": statistics.fmean(values), "min": min(values), "max": max(values)}
    return {
        **{f"episode_{word}_{k}": x for word in ("reward", "return") for k, x in stats.items()},
        "episode_len_mean": statistics.fmean(lengths) if lengths else math.nan,
        "episodes_this_iter": new,
        "num_episodes": new,
        "hist_stats": {"episode_reward": list(returns), "episode_lengths": list(lengths)},
    }


def evaluation_result(stats: Mapping[str, Any]) -> dict[str, Any]:
    return {**stats, "env_runners": dict(stats), "sampler_results": dict(stats)}


def training_result(
    before: Totals,
    now: Totals,
    batching: Batching,
    stats: Mapping[str, Any],
    metrics: Mapping[str, float],
) -> dict[str, Any]:
    trained, new_steps = batching.steps_trained(now), now.steps - before.steps
    counts = {
        **dict.fromkeys(("num_env_steps_sampled", "num_agent_steps_sampled"), now.steps),
        **dict.fromkeys(("num_env_steps_trained", "num_agent_steps_trained"), trained),
    }
    losses = {theirs: metrics[ours] for ours, theirs in _LOSSES.items() if ours in metrics}
    lifetime = {"num_env_steps_sampled_lifetime": now.steps, "num_episodes_lifetime": now.episodes}
    learner = {"learner_stats": losses, "num_grad_updates_lifetime": now.updates}
    all_modules = {"num_env_steps_trained_lifetime": now.updates * batching.rows_per_update}
    return {
        **stats,
        **counts,
        **lifetime,
        "training_iteration": now.iterations,
        "timesteps_total": now.steps,
        "agent_timesteps_total": now.steps,
        "episodes_total": now.episodes,
        "num_env_steps_sampled_this_iter": new_steps,
        "num_env_steps_trained_this_iter": trained - batching.steps_trained(before),
        "time_total_s": now.seconds,
        "time_this_iter_s": now.seconds - before.seconds,
        "done": False,
        "sampler_results": dict(stats),
        "env_runners": {
            **stats,
            **lifetime,
            "num_env_steps_sampled": new_steps,
            "num_agent_steps_sampled_lifetime": {"default_agent": now.steps},
        },
        "info": {**counts, "learner": {POLICY: learner}},
        "learners": {"__all_modules__": all_modules, POLICY: dict(losses)},
        "paceline": dict(metrics),
    }


def flattened(result: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested keys are joined by "/", as stop conditions write them."""
    for key, value in result.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def metric_names(losses: Sequence[str], evaluates: bool) -> set[str]:
    """The flattened keys of a result's numbers. `losses` are Paceline's metric names."""
    stats = episode_stats([], [], 0)
    result = training_result(Totals(), Totals(), Batching(), stats, dict.fromkeys(losses, 0.0))
    if evaluates:
        result["evaluation"] = evaluation_result(stats)
    return {key for key, value in flattened(result) if isinstance(value, int | float)}


def brief(result: Mapping[str, Any]) -> dict[str, Any]:
    """Without the long lists and the config."""
    kept = {key: x for key, x in result.items() if key not in ("hist_stats", "config")}
    return {key: brief(x) if isinstance(x, Mapping) else x for key, x in kept.items()}


def pretty_print(result: Mapping[str, Any]) -> str:
    return to_yaml(brief(result))

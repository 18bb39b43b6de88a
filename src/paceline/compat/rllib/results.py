"""An iteration's result, with RLlib's old keys and its current ones side by side."""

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
"""The names that current scripts import for the keys."""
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


class Training(NamedTuple):
    rows_per_update: int = 1
    is_on_policy: bool = False

    def steps_trained(self, totals: Totals) -> int:
        """By the old keys, which count a rollout once however many epochs it gets."""
        return totals.steps if self.is_on_policy else totals.updates * self.rows_per_update


def episode_figures(returns: Sequence[float], lengths: Sequence[int], new: int) -> dict[str, Any]:
    """Of the recent episodes, of which `new` ended in this iteration."""
    summaries = {"mean": statistics.fmean, "min": min, "max": max}
    own = {name: f(returns) if returns else math.nan for name, f in summaries.items()}  # type: ignore[operator]
    return {
        **{f"episode_{word}_{name}": x for word in ("reward", "return") for name, x in own.items()},
        "episode_len_mean": statistics.fmean(lengths) if lengths else math.nan,
        "episodes_this_iter": new,
        "num_episodes": new,
        "hist_stats": {"episode_reward": list(returns), "episode_lengths": list(lengths)},
    }


def evaluation_result(figures: Mapping[str, Any]) -> dict[str, Any]:
    return {**figures, "env_runners": dict(figures), "sampler_results": dict(figures)}


def training_result(
    before: Totals,
    now: Totals,
    training: Training,
    figures: Mapping[str, Any],
    metrics: Mapping[str, float],
) -> dict[str, Any]:
    trained, new_steps = training.steps_trained(now), now.steps - before.steps
    counts = {
        **dict.fromkeys(("num_env_steps_sampled", "num_agent_steps_sampled"), now.steps),
        **dict.fromkeys(("num_env_steps_trained", "num_agent_steps_trained"), trained),
    }
    losses = {theirs: metrics[ours] for ours, theirs in _LOSSES.items() if ours in metrics}
    lifetime = {"num_env_steps_sampled_lifetime": now.steps, "num_episodes_lifetime": now.episodes}
    return {
        **figures,
        **counts,
        **lifetime,
        "training_iteration": now.iterations,
        "timesteps_total": now.steps,
        "agent_timesteps_total": now.steps,
        "episodes_total": now.episodes,
        "num_env_steps_sampled_this_iter": new_steps,
        "num_env_steps_trained_this_iter": trained - training.steps_trained(before),
        "time_total_s": now.seconds,
        "time_this_iter_s": now.seconds - before.seconds,
        "done": False,
        "sampler_results": dict(figures),
        "env_runners": {
            **figures,
            **lifetime,
            "num_env_steps_sampled": new_steps,
            "num_agent_steps_sampled_lifetime": {"default_agent": now.steps},
        },
        "info": {
            **counts,
            "learner": {
                POLICY: {"learner_stats": losses, "num_grad_updates_lifetime": now.updates}
            },
        },
        "learners": {
            "__all_modules__": {
                "num_env_steps_trained_lifetime": now.updates * training.rows_per_update
            },
            POLICY: dict(losses),
        },
        "paceline": dict(metrics),
    }


def flattened(result: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """With "/" for nesting, as stop conditions name them."""
    for key, value in result.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def metric_names(losses: Sequence[str], evaluates: bool) -> set[str]:
    """The numbers that a result can hold. `losses` are Paceline's names."""
    figures = episode_figures([], [], 0)
    result = training_result(Totals(), Totals(), Training(), figures, dict.fromkeys(losses, 0.0))
    result |= {"evaluation": evaluation_result(figures)} if evaluates else {}
    return {key for key, value in flattened(result) if isinstance(value, int | float)}


def brief(result: Mapping[str, Any]) -> dict[str, Any]:
    """Without the long lists and the config."""
    kept = {key: x for key, x in result.items() if key not in ("hist_stats", "config")}
    return {key: brief(x) if isinstance(x, Mapping) else x for key, x in kept.items()}


def pretty_print(result: Mapping[str, Any]) -> str:
    return to_yaml(brief(result))

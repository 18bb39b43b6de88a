"""How a run ended: the contents of summary.json, and the last line that it prints."""

import math
from collections.abc import Mapping
from typing import Any

from paceline.core.clock import per_second
from paceline.display import units
from paceline.runs.folder import FORMAT_VERSION
from paceline.training.build import RunContext
from paceline.training.policy_map import PolicyMap

OUT_OF_TIME = "max_time"


def summarize(
    run: RunContext,
    policy_map: PolicyMap | None,
    is_finished: bool,
    elo: Mapping[str, float],
    best: Mapping[str, Any] | None,
) -> dict[str, Any]:
    """`is_finished` says that every step, update and evaluation was made."""
    counters, control = run.counters, run.control
    length = policy_map.length if policy_map else run.config.settings.steps
    reason: str | None
    if control.error is not None:
        status, reason = "failed", str(control.error) or repr(control.error)
    elif is_finished or (control.reason == OUT_OF_TIME and length is None):
        status, reason = "finished", counters.stopped_by or None
    else:
        status, reason = "interrupted", control.reason
    agents = policy_map.agents if policy_map else {}
    policies: dict[str, Any] = {
        name: {key: None if math.isnan(value) else value for key, value in metrics.items()}
        | {"updates": agents[name].updates, "weights_sha256": agents[name].weights_sha256()}
        | ({"elo": elo[name]} if name in elo else {})
        for name, metrics in counters.policy_metrics(agents).items()
    }
    totals, mean = counters.totals(), counters.episodes.return_mean
    return {
        "version": FORMAT_VERSION,
        "run_id": counters.run_id,
        "status": status,
        "reason": reason,
        "steps": counters.steps,
        "updates": policy_map.updates if policy_map else 0,
        "episodes": counters.episodes.count,
        "return_mean": None if math.isnan(mean) else mean,
        "success_rate": counters.episodes.success_rate,
        "steps_per_second": per_second(counters.steps, totals["seconds"]),
        **totals,
        "weights_sha256": policy_map.weights_sha256() if policy_map else None,
        "best": best,
        "policies": policies,
    }


def summary_line(summary: dict[str, Any], can_resume: bool) -> str:
    parts = [f"{summary['steps']:,} steps in {units.duration(summary['seconds'])}"]
    if summary["episodes"]:
        own = {name: policy["return_mean"] for name, policy in summary["policies"].items()}
        parts.append(units.scores(summary["return_mean"], own, summary.get("success_rate")))
    parts.append(f"{units.number(summary['steps_per_second'])} steps/s")
    if summary["restarts"]:
        parts.append(f"{summary['restarts']:,} env restarts")
    totals_text, reason = ", ".join(parts), summary["reason"]
    if summary["status"] == "failed":
        return f"Failed: {totals_text}"
    if summary["status"] == "finished":
        return f"Finished ({reason}): {totals_text}" if reason else f"Finished: {totals_text}"
    advice = ". --resume goes on from here." if can_resume else ""
    return f"Stopped ({reason}): {totals_text}{advice}"

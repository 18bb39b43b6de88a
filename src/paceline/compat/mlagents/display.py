"""ML-Agents' console line and TensorBoard tags, for each behaviour."""

import math
import statistics
import time
from collections.abc import Mapping
from pathlib import Path

from paceline.actors.episodes import Episode
from paceline.algos.shared.settings import SIGNALS
from paceline.compat.mlagents.request import Request
from paceline.core.metrics import SUM_SUFFIX, MetricAccumulator
from paceline.display import console
from paceline.runs import tensorboard
from paceline.runs.lines import append
from paceline.training.hooks.callbacks import RunHandle
from paceline.training.reports import Report

_TAGS = {
    "entropy": "Policy/Entropy",
    "lr": "Policy/Learning Rate",
    "clip": "Policy/Epsilon",
    "entropy_coef": "Policy/Beta",
    "value_mean": "Policy/Extrinsic Value Estimate",
    "temperature": "Policy/Continuous Entropy Coeff",
    "discrete_temperature": "Policy/Discrete Entropy Coeff",
    "policy_loss": "Losses/Policy Loss",
    "value_loss": "Losses/Value Loss",
    "baseline_loss": "Losses/Baseline Loss",
    "cloning_loss": "Losses/Pretraining Loss",
    "gail_loss": "Losses/GAIL Loss",
    "gail_information": "Losses/GAIL KL Loss",
    "gail_penalty": "Policy/GAIL Grad Mag Loss",
    "gail_policy_estimate": "Policy/GAIL Policy Estimate",
    "gail_expert_estimate": "Policy/GAIL Expert Estimate",
    "curiosity_forward_loss": "Losses/Curiosity Forward Loss",
    "curiosity_inverse_loss": "Losses/Curiosity Inverse Loss",
    "rnd_loss": "Losses/RND Loss",
}


class Summary:
    """One behaviour's figures since its last line."""

    def __init__(self, name: str, every: int, trainer_type: str, steps: int) -> None:
        self._name, self._every, self._trainer_type = name, every, trainer_type
        self._shown, self._began = steps // every * every, time.monotonic()
        self.episodes: list[Episode] = []
        self.figures = MetricAccumulator()

    def take(
        self, steps: int, elo: float | None, state: str
    ) -> tuple[int, dict[str, float]] | None:
        """Print the line, if one is due. Returns its step and its values by tag."""
        if steps < self._shown + self._every:
            return None
        self._shown, tags = steps // self._every * self._every, self.figures.take_means()
        episodes, self.episodes = self.episodes, []
        parts = [self._name, f"Step: {self._shown}"]
        parts.append(f"Time Elapsed: {time.monotonic() - self._began:.3f} s")
        for name in (name for name in SIGNALS if f"{name}_reward" in tags):
            each_step = tags.pop(f"{name}_reward")
            if episodes:
                length = statistics.fmean(episode.length for episode in episodes)
                tags[f"Policy/{name.capitalize()} Reward"] = each_step * length
        if episodes:
            own = [episode.total_reward - episode.group_reward for episode in episodes]
            tags["Environment/Cumulative Reward"] = mean = statistics.fmean(own)
            tags["Environment/Episode Length"] = statistics.fmean(x.length - 1 for x in episodes)
            tags["Policy/Extrinsic Reward"] = statistics.fmean(x.total_reward for x in episodes)
            parts.append(f"Mean Reward: {mean:.3f}")
            if self._trainer_type == "poca":
                shared = statistics.fmean(episode.group_reward for episode in episodes)
                tags["Environment/Group Cumulative Reward"] = shared
                parts.append(f"Mean Group Reward: {shared:.3f}")
            else:
                parts.append(f"Std of Reward: {statistics.pstdev(own):.3f}")
        else:
            parts.append("No episode was completed since last summary")
        if elo is not None:
            tags["Self-play/ELO"] = elo
        parts += [state] + ([] if elo is None else [f"ELO: {elo:.3f}"])
        console.out.line(f"[INFO] {'. '.join(parts)}.")
        return self._shown, {tag.removesuffix(SUM_SUFFIX): x for tag, x in tags.items()}


class Display:
    """A callback."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._summaries: dict[str, Summary] = {}
        self._files: dict[str, tensorboard.EventFile] = {}

    def on_start(self, run: RunHandle) -> None:
        self._folder = Path(run.out or "").absolute()
        for name, agent in run.agents.items():
            block = self._request.behavior(name).block
            self._summaries[name] = Summary(
                name, block.summary_freq, block.trainer_type, agent.steps
            )
            self._files[name] = tensorboard.EventFile(agent.steps)

    def on_episode(self, episode: Episode) -> None:
        self._summaries[episode.policy].episodes.append(episode)

    def on_report(self, report: Report) -> None:
        for name, summary in self._summaries.items():
            prefix = f"{name}/" * (len(self._summaries) > 1)
            own = {
                k.removeprefix(prefix): x for k, x in report.metrics.items() if k.startswith(prefix)
            }
            block = self._request.behavior(name).block
            for tag, value in _tagged(own, report.metrics, block.trainer_type).items():
                summary.figures.add(tag, value)
            steps = int(own.get("steps", report.steps))
            state = "Training" if steps <= block.max_steps + block.summary_freq else "Not Training"
            if due := summary.take(steps, own.get("elo"), state):
                lessons = {k: x - 1 for k, x in report.metrics.items() if k.startswith("lesson/")}
                tags = due[1] | {
                    f"Environment/Lesson Number/{k.removeprefix('lesson/')}": x
                    for k, x in lessons.items()
                }
                self._write(name, due[0], tags)

    def _write(self, behaviour: str, step: int, tags: Mapping[str, float]) -> None:
        file = self._files[behaviour]
        path = self._folder / behaviour / file.name
        try:
            path.parent.mkdir(exist_ok=True)
            append(path, file.scalars(step, {k: x for k, x in tags.items() if math.isfinite(x)}))
        except OSError as error:
            console.warn(f"Warning: Cannot write {path}: {error.strerror}. Going on.")


def _tagged(
    own: Mapping[str, float], run: Mapping[str, float], trainer_type: str
) -> dict[str, float]:
    tags = {tag: own[key] for key, tag in _TAGS.items() if key in own}
    for name in (name for name in SIGNALS if f"{name}_reward" in own):
        tags[f"{name}_reward"] = own[f"{name}_reward"] * own[name]  # Per step, until it is shown.
    if trainer_type == "sac" and "value_mean" in own:
        tags["Policy/Extrinsic Value"] = tags.pop(_TAGS["value_mean"])
    elif "policy_loss" in own:
        tags[_TAGS["policy_loss"]] = abs(own["policy_loss"])
    return tags | {
        key.removeprefix("info/"): x for key, x in run.items() if key.startswith("info/")
    }

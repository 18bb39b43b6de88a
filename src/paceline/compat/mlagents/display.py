"""ML-Agents' console line and TensorBoard tags, for each behaviour."""

import statistics
import time
from collections.abc import Mapping
from pathlib import Path

from paceline.actors.episodes import Episode
from paceline.algos.shared.settings import REWARD_MODELS
from paceline.compat.mlagents.request import LearnRequest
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


class BehaviorSummary:
    """Accumulates one behaviour's metrics and episodes between two console lines."""

    def __init__(self, name: str, every: int, trainer_type: str, steps: int) -> None:
        self._name, self._every, self._trainer_type = name, every, trainer_type
        self.step = steps // every * every
        """The step of the last line."""
        self._began = time.monotonic()
        self.episodes: list[Episode] = []
        self.metrics = MetricAccumulator()

    def print_if_due(self, steps: int, elo: float | None, state: str) -> dict[str, float] | None:
        """If a line is printed, returns the values for TensorBoard, by tag."""
        if steps < self.step + self._every:
            return None
        self.step, tags = steps // self._every * self._every, self.metrics.take_means()
        episodes, self.episodes = self.episodes, []
        elapsed = time.monotonic() - self._began
        parts = [self._name, f"Step: {self.step}", f"Time Elapsed: {elapsed:.3f} s"]
        for name in REWARD_MODELS:
            if (per_step := tags.pop(f"{name}_reward", None)) is not None and episodes:
                length = statistics.fmean(episode.length for episode in episodes)
                tags[f"Policy/{name.capitalize()} Reward"] = per_step * length
        if episodes:
            returns = [episode.total_reward - episode.group_reward for episode in episodes]
            tags["Environment/Cumulative Reward"] = mean = statistics.fmean(returns)
            tags["Environment/Episode Length"] = statistics.fmean(x.length - 1 for x in episodes)
            tags["Policy/Extrinsic Reward"] = statistics.fmean(x.total_reward for x in episodes)
            parts.append(f"Mean Reward: {mean:.3f}")
            if self._trainer_type == "poca":
                shared = statistics.fmean(episode.group_reward for episode in episodes)
                tags["Environment/Group Cumulative Reward"] = shared
                parts.append(f"Mean Group Reward: {shared:.3f}")
            else:
                parts.append(f"Std of Reward: {statistics.pstdev(returns):.3f}")
        else:
            parts.append("No episode was completed since last summary")
        parts.append(state)
        if elo is not None:
            tags["Self-play/ELO"] = elo
            parts.append(f"ELO: {elo:.3f}")
        console.out.line(f"[INFO] {'. '.join(parts)}.")
        return {tag.removesuffix(SUM_SUFFIX): x for tag, x in tags.items()}


class SummaryCallback:
    """Prints each behaviour's summaries, and writes them to its own TensorBoard folder."""

    def __init__(self, request: LearnRequest) -> None:
        self._request = request
        self._summaries: dict[str, BehaviorSummary] = {}
        self._files: dict[str, tensorboard.EventFile] = {}

    def on_start(self, run: RunHandle) -> None:
        self._folder = Path(run.out or "").absolute()
        for name, agent in run.agents.items():
            block = self._request.behavior(name).block
            summary = BehaviorSummary(name, block.summary_freq, block.trainer_type, agent.steps)
            self._summaries[name] = summary
            self._files[name] = tensorboard.EventFile(agent.steps)

    def on_episode(self, episode: Episode) -> None:
        self._summaries[episode.policy].episodes.append(episode)

    def on_report(self, report: Report) -> None:
        for name, summary in self._summaries.items():
            prefix = f"{name}/" if len(self._summaries) > 1 else ""
            metrics = _under(prefix, report.metrics)
            block = self._request.behavior(name).block
            tagged = _tagged(metrics, block.trainer_type) | _under("info/", report.metrics)
            for tag, value in tagged.items():
                summary.metrics.add(tag, value)
            steps = int(metrics.get("steps", report.steps))
            state = "Training" if steps <= block.max_steps + block.summary_freq else "Not Training"
            if (tags := summary.print_if_due(steps, metrics.get("elo"), state)) is not None:
                for key, lesson in _under("lesson/", report.metrics).items():
                    tags[f"Environment/Lesson Number/{key}"] = lesson - 1
                self._write(name, summary.step, tags)

    def _write(self, behaviour: str, step: int, tags: Mapping[str, float]) -> None:
        file = self._files[behaviour]
        path = self._folder / behaviour / file.name
        try:
            path.parent.mkdir(exist_ok=True)
            append(lambda: path, file.scalars(step, tags))
        except OSError as error:
            console.warn(f"Warning: Cannot write {path}: {error.strerror}. Going on.")


def _under(prefix: str, metrics: Mapping[str, float]) -> dict[str, float]:
    return {key.removeprefix(prefix): x for key, x in metrics.items() if key.startswith(prefix)}


def _tagged(metrics: Mapping[str, float], trainer_type: str) -> dict[str, float]:
    tags = {tag: metrics[key] for key, tag in _TAGS.items() if key in metrics}
    for name in REWARD_MODELS:
        if (key := f"{name}_reward") in metrics:  # Per step here, and per episode in the summary.
            tags[key] = metrics[key] * metrics[name]
    if trainer_type == "sac" and "value_mean" in metrics:
        tags["Policy/Extrinsic Value"] = tags.pop(_TAGS["value_mean"])
    elif "policy_loss" in metrics:
        tags[_TAGS["policy_loss"]] = abs(metrics["policy_loss"])
    return tags

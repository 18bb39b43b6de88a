"""What a run prints as it goes: its start, its progress, and advice on its bottleneck."""

import collections
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paceline.core.clock import per_second
from paceline.core.events import Event
from paceline.display import console, units
from paceline.nets import runtime
from paceline.runs import notebook
from paceline.training import forecast
from paceline.training.build import Components, RunContext

_WINDOW_SECONDS = 20.0
_LINE_SECONDS, _DISPLAY_SECONDS = 10.0, 1.0
_ADVICE_SECONDS = 5.0
_BAR_WIDTH = 20


def log_start(run: RunContext, moved_aside: Path | None) -> None:
    config, steps = run.config, run.counters.steps
    if moved_aside:
        run.logger.info(f"The old run is now in {moved_aside}.")
    for warning in config.warnings:
        run.warn("settings", warning)
    if config.from_preset:
        preset = config.settings.preset
        which = preset if isinstance(preset, str) else f"for {config.source.name}"
        message = (
            f"Using the {config.algorithm.name} preset {which} "
            f"({', '.join(config.from_preset)}). --no-preset or preset=False turns it off."
        )
        run.logger.event(Event("preset", message, "info"))
    verb = f"Resuming from step {steps:,}:" if steps else "Training"
    message = f"{verb} {config.title} {run.envs}"
    if not (device := runtime.device_in_use()).startswith("cpu"):
        message += f", learning on {device}"
    if run.folder:
        message += f", into {run.folder.path}"
    run.logger.event(Event("resume" if steps else "start", message, "info"))


class ProgressDisplay:
    """Call `refresh` a few times a second. `steps` gives the count so far."""

    def __init__(
        self,
        run: RunContext,
        parts: Components,
        steps: Callable[[], int],
        curve: notebook.Curve,
        is_quiet: bool,
        ends_at: float,
    ) -> None:
        self._run, self._parts, self._steps, self._curve = run, parts, steps, curve
        self._settings, self._cadence = run.config.settings, parts.policy_map.cadence
        self._logger, self._length = run.logger, parts.policy_map.length
        self._has_bar, self._ends_at = not is_quiet and console.out.is_terminal, ends_at
        self._display = notebook.Display() if not is_quiet and notebook.is_open() else None
        self._displayed_at = 0.0
        self._samples = collections.deque([(time.monotonic(), steps())])
        self._line_at, self._line_tenth = time.monotonic(), self._tenth()
        self._learning_since: dict[str, float] | None = None
        # One more segment is collected before the first update can slow anything.
        self._slows_at = self._cadence.warmup_steps + self._cadence.segment_steps
        self._has_envs = not run.config.settings.offline
        self._has_advised = not self._has_envs

    def status_fields(self) -> dict[str, Any]:
        (then, steps_then), (now, steps) = self._samples[0], self._samples[-1]
        rate = per_second(steps - steps_then, now - then) if steps > steps_then else None
        by_policy = self._run.counters.policy_metrics(self._parts.policy_map.agents)
        return {
            "steps": steps,
            "total_steps": self._length,
            "return_mean": self._run.counters.episodes.return_mean,
            "success_rate": self._run.counters.episodes.success_rate,
            "returns": {name: own["return_mean"] for name, own in by_policy.items()},
            "settings": self._parts.policy_map.live_settings(),
            "steps_per_second": rate,
            "seconds_left": self._seconds_left(steps, rate),
        }

    def refresh(self) -> None:
        now, steps = time.monotonic(), self._steps()
        if self._learning_since is None and steps >= self._slows_at:
            self._learning_since = self._counters()
            self._samples.clear()  # The speed during warm-up says nothing about what follows.
        self._samples.append((now, steps))
        while len(self._samples) > 2 and now - self._samples[0][0] > _WINDOW_SECONDS:
            self._samples.popleft()
        if self._has_bar:
            console.out.bar(self._bar() + self._line())
        if now - self._displayed_at >= _DISPLAY_SECONDS:
            self._displayed_at = now
            self._redraw()
        if now - self._line_at >= _LINE_SECONDS or self._tenth() > self._line_tenth:
            self._line_at, self._line_tenth = now, self._tenth()
            is_shown = self._has_bar or self._display
            (self._logger.log if is_shown else self._logger.info)(self._line())
        self._advise()

    def close(self) -> None:
        if self._has_bar:
            console.out.bar("")
        if self._display is not None:
            self._samples.append((time.monotonic(), self._steps()))
            self._redraw(is_last=True)
            self._display.close()

    def _redraw(self, is_last: bool = False) -> None:
        if self._display is not None:
            share = self._length and min(1.0, self._steps() / self._length)
            self._display.show(self._line(), list(self._curve.records), share, is_last)

    def _seconds_left(self, steps: int, rate: float | None) -> float | None:
        limits = [self._ends_at - time.monotonic()] if self._settings.max_time else []
        if rate is not None and (total := self._length) is not None:
            if self._learning_since is not None:
                limits.append((total - steps) / rate)
            else:
                learning = self._learning_seconds_per_step()
                costs = forecast.Costs(1 / rate, learning, 1 / rate, learning)
                later, cadence = costs.per_step(self._settings.pace), self._cadence
                limits.append(forecast.seconds_between(steps, total, cadence, 1 / rate, later))
        return max(0.0, min(limits)) if limits else None

    def _learning_seconds_per_step(self) -> float:
        shares = self._parts.policy_map.shares
        return sum(
            shares[name] * x.agent.cadence.updates_per_step * x.seconds_per_update
            for name, x in self._parts.learners.items()
        )

    def _advise(self) -> None:
        if self._has_advised or self._learning_since is None:
            return
        spent = {key: now - self._learning_since[key] for key, now in self._counters().items()}
        if spent["clock"] < _ADVICE_SECONDS or spent["steps"] < 2 * self._cadence.segment_steps:
            return
        config, wanted = self._run.config, self._cadence.updates_per_step
        achieved, advice = spent["updates"] / spent["steps"], forecast.learner_advice(config)
        share = {key: spent[key] / spent["clock"] for key in ("waiting", "env", "learning")}
        if share["waiting"] > 0.5:
            part, finding = "learner", f"the envs wait for it {share['waiting']:.0%} of the time"
        elif self._settings.pace == "realtime" and achieved < 0.5 * wanted:
            part, finding = "learner", f"it makes {achieved:.2g} updates a step, of {wanted:.2g}"
        elif share["env"] > 0.6 and share["learning"] < 0.5:
            part, finding = "env", f"it takes {share['env']:.0%} of the time"
            advice = forecast.env_advice(config, spent["env"] / spent["steps"] * config.envs)
        else:
            return
        self._has_advised = True
        message = f"The {part} is the bottleneck: {finding}. {advice}"
        self._logger.event(Event("bottleneck", message, "info"))

    def _counters(self) -> dict[str, float]:
        counts = {"steps": self._steps(), "updates": self._parts.policy_map.updates}
        return {"clock": time.monotonic(), **counts, **self._run.counters.time_spent}

    def _tenth(self) -> int:
        """How many tenths of the run are done. A line is printed at each."""
        return min(9, 10 * self._steps() // self._length) if self._length else 0

    def _bar(self) -> str:
        if self._length is None:
            return ""
        filled = min(_BAR_WIDTH, _BAR_WIDTH * self._steps() // self._length)
        return f"[{'#' * filled:.<{_BAR_WIDTH}}] "

    def _line(self) -> str:
        status = self.status_fields()
        total, left = status["total_steps"], status["seconds_left"]
        line = f"{status['steps']:,}" + (f"/{total:,}" if total else "")
        if self._has_envs:
            line += "  " + units.scores(
                status["return_mean"], status["returns"], status["success_rate"]
            )
        line += f"  {units.number(status['steps_per_second'])} steps/s"
        return line + ("" if left is None else f"  {units.duration(left)} left")

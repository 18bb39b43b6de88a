"""How far a run has come and how fast: the figures, the bar, and one piece of advice."""

import collections
import time
from typing import Any

from paceline.data.events import Event
from paceline.runs import console, notebook, units
from paceline.runs.journal import Journal
from paceline.training import forecast
from paceline.training.session import Session

_WINDOW_SECONDS = 20.0
_LINE_SECONDS, _DISPLAY_SECONDS = 10.0, 1.0
_ADVICE_SECONDS = 5.0
_BAR_WIDTH = 20


class Progress:
    """Made once the session is ready to train. Call `refresh` a few times a second."""

    def __init__(self, session: Session, journal: Journal, is_quiet: bool, ends_at: float) -> None:
        assert session.learner is not None
        self._session, self._learner, self._journal = session, session.learner, journal
        self._settings, self._cadence = session.recipe.settings, session.learner.roster.cadence
        self._length = session.learner.roster.length
        self._has_bar, self._ends_at = not is_quiet and console.out.is_terminal, ends_at
        self._display = notebook.Display() if not is_quiet and notebook.is_open() else None
        self._displayed_at = 0.0
        self._samples = collections.deque([(time.monotonic(), session.steps)])
        self._line_at, self._line_tenth = time.monotonic(), self._tenth()
        self._learning_since: dict[str, float] | None = None
        # One more segment is collected before the first update can slow anything.
        self._slows_at = self._cadence.warmup_steps + self._cadence.segment_steps
        self._has_advised = bool(self._settings.offline)

    def figures(self) -> dict[str, Any]:
        (then, steps_then), (now, steps) = self._samples[0], self._samples[-1]
        rate = (steps - steps_then) / (now - then) if steps > steps_then else None
        return {
            "steps": steps,
            "total_steps": self._length,
            "return_mean": self._session.ledger.episodes.return_mean,
            "steps_per_second": rate,
            "seconds_left": self._seconds_left(steps, rate),
        }

    def refresh(self) -> None:
        now, steps = time.monotonic(), self._session.steps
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
            (self._journal.log if is_shown else self._journal.say)(self._line())
        self._advise()

    def close(self) -> None:
        if self._has_bar:
            console.out.bar("")
        if self._display is not None:
            self._samples.append((time.monotonic(), self._session.steps))
            self._redraw(is_last=True)
            self._display.close()

    def _redraw(self, is_last: bool = False) -> None:
        if self._display is not None:
            share = self._length and min(1.0, self._session.steps / self._length)
            self._display.show(self._line(), list(self._journal.returns), share, is_last)

    def _seconds_left(self, steps: int, rate: float | None) -> float | None:
        limits = [self._ends_at - time.monotonic()] if self._settings.max_time else []
        if rate is not None and (total := self._length) is not None:
            if self._learning_since is not None:
                limits.append((total - steps) / rate)
            else:
                learning = self._learner.seconds_per_step
                costs = forecast.Costs(1 / rate, learning, 1 / rate, learning)
                later = costs.per_step(self._settings.pace)
                limits.append(
                    forecast.seconds_between(steps, total, self._cadence, 1 / rate, later)
                )
        return max(0.0, min(limits)) if limits else None

    def _advise(self) -> None:
        if self._has_advised or self._learning_since is None:
            return
        spent = {key: now - self._learning_since[key] for key, now in self._counters().items()}
        if spent["clock"] < _ADVICE_SECONDS or spent["steps"] < 2 * self._cadence.segment_steps:
            return
        recipe = self._session.recipe
        achieved = spent["updates"] / spent["steps"]
        if spent["waiting"] > 0.5 * spent["clock"]:
            finding = f"the envs wait for it {spent['waiting'] / spent['clock']:.0%} of the time"
            message = f"The learner is the bottleneck: {finding}. {forecast.learner_advice(recipe)}"
        elif self._settings.pace == "realtime" and achieved < 0.5 * self._cadence.updates_per_step:
            finding = (
                f"it makes {achieved:.2g} updates a step, of {self._cadence.updates_per_step:.2g}"
            )
            message = f"The learner is the bottleneck: {finding}. {forecast.learner_advice(recipe)}"
        elif spent["env"] > 0.6 * spent["clock"] and spent["learning"] < 0.5 * spent["clock"]:
            advice = forecast.env_advice(recipe, spent["env"] / spent["steps"] * recipe.envs)
            message = (
                f"The env is the bottleneck: it takes {spent['env'] / spent['clock']:.0%} of the "
                f"time. {advice}"
            )
        else:
            return
        self._has_advised = True
        self._journal.event(Event("bottleneck", message, "info"))

    def _counters(self) -> dict[str, float]:
        counts = {"steps": self._session.steps, "updates": self._learner.roster.updates}
        return {"clock": time.monotonic(), **counts, **self._session.time_spent()}

    def _tenth(self) -> int:
        total = self._length
        return min(9, 10 * self._session.steps // total) if total else 0

    def _bar(self) -> str:
        if self._length is None:
            return ""
        filled = min(_BAR_WIDTH, _BAR_WIDTH * self._session.steps // self._length)
        return f"[{'#' * filled:.<{_BAR_WIDTH}}] "

    def _line(self) -> str:
        figures = self.figures()
        total, left = figures["total_steps"], figures["seconds_left"]
        steps = f"{figures['steps']:,}" + (f"/{total:,}" if total else "")
        line = steps + f"  return {units.number(figures['return_mean'])}" * (
            not self._settings.offline
        )
        line += f"  {units.number(figures['steps_per_second'])} steps/s"
        return line + ("" if left is None else f"  {units.duration(left)} left")

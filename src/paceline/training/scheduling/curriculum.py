"""Moves each env parameter through its lessons as the agents get better."""

import collections
import math
import statistics
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from paceline.actors.episodes import Episode
from paceline.config.env_params import Lesson
from paceline.core.events import Event, Notify
from paceline.errors import suggestion
from paceline.settings.base import SettingError
from paceline.settings.samplers import Sampler


class Curriculum:
    """Which lesson each parameter is at. Only the learner's thread changes it."""

    def __init__(self, parameters: Mapping[str, tuple[Lesson, ...]], notify: Notify) -> None:
        self._parameters, self._notify = parameters, notify
        self._numbers = dict.fromkeys(parameters, 0)
        self.samplers: dict[str, Sampler]
        self._returns: dict[str, collections.deque[float]]
        self._since: float
        self._begin(since=-1)

    def check(self, policies: Collection[str], has_length: bool) -> None:
        for name, lessons in self._parameters.items():
            for lesson in lessons:
                if lesson.progress is not None and not has_length:
                    raise SettingError(f"env_params: {name} goes by progress, so give steps.")
                if lesson.policy not in (None, *policies):
                    hint = suggestion(lesson.policy or "", policies)
                    raise SettingError(f"env_params: no policy {lesson.policy!r} learns. {hint}")

    def metrics(self) -> dict[str, float]:
        with_lessons = (name for name, lessons in self._parameters.items() if len(lessons) > 1)
        return {f"lesson/{name}": self._numbers[name] + 1 for name in with_lessons}

    def observe(
        self,
        episodes: Iterable[Episode],
        played_with: object,
        span: range,
        progress: Callable[[str | None], float],
    ) -> None:
        """An episode counts only if it began after the envs had got the current `samplers`."""
        if played_with is self.samplers:
            self._since = min(self._since, span.start)
        for episode in (episode for episode in episodes if episode.first_step > self._since):
            for name, returns in self._returns.items():
                if (lesson := self._lesson(name)).policy in (None, episode.policy):
                    shared = 0.0 if lesson.own_reward_above is None else episode.group_reward
                    returns.append(episode.total_reward - shared)
        passed = [name for name in self._parameters if self._is_passed(name, progress)]
        for name in passed:
            self._numbers[name] += 1
            number, lesson = self._numbers[name] + 1, self._lesson(name)
            title = f" ({lesson.name})" if lesson.name else ""
            message = f"{name} moves to lesson {number}{title}: {lesson.value.to_config()}."
            facts = {"steps": span.stop, "parameter": name, "lesson": number}
            self._notify(Event("lesson", message, "info", facts))
        if passed:
            self._begin(since=math.inf)

    def to_json(self) -> dict[str, Any]:
        returns = {name: list(recent) for name, recent in self._returns.items()}
        return {"numbers": dict(self._numbers), "returns": returns}

    def restore(self, saved: Mapping[str, Any]) -> None:
        """The parameters may have been edited since."""
        for name, lessons in self._parameters.items():
            self._numbers[name] = min(saved["numbers"].get(name, 0), len(lessons) - 1)
        self._begin(since=-1)
        for name, returns in self._returns.items():
            returns.extend(saved["returns"].get(name, ()))

    def _begin(self, since: float) -> None:
        """Any change alters the task, so every parameter starts to count afresh."""
        self._since = since  # The step at which the envs were given these samplers.
        self.samplers = {name: self._lesson(name).value for name in self._parameters}
        self._returns = {
            name: collections.deque[float](maxlen=self._lesson(name).window)
            for name in self._parameters
        }

    def _lesson(self, name: str) -> Lesson:
        return self._parameters[name][self._numbers[name]]

    def _is_passed(self, name: str, progress: Callable[[str | None], float]) -> bool:
        lesson, returns = self._lesson(name), self._returns[name]
        if lesson is self._parameters[name][-1] or len(returns) < lesson.window:
            return False
        if lesson.own_reward_above is not None:
            is_rewarded = statistics.fmean(returns) > lesson.own_reward_above
        else:
            is_rewarded = lesson.reward is None or statistics.fmean(returns) >= lesson.reward
        return is_rewarded and progress(lesson.policy) >= (lesson.progress or 0)

"""Env parameters, and the lessons that change them as the agents get better."""

import collections
import math
import statistics
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

from paceline.data.events import Event, Notify
from paceline.errors import suggestion
from paceline.settings.base import SettingError, Settings
from paceline.settings.samplers import Sampler
from paceline.settings.values import Count, Real, Share
from paceline.training.episodes import Episode


class Lesson(Settings):
    """It lasts until all of its conditions hold."""

    value: Annotated[Any, PlainValidator(Sampler.read), PlainSerializer(Sampler.to_config)]
    name: str | None = None
    reward: Real | None = None
    """The mean return to reach, over the latest `episodes` of this lesson."""
    episodes: Count | None = None
    """The fewest that it lasts. With `reward`, 100 by default."""
    policy: str | None = None
    """Whose episodes count, and whose own `steps` if it has some. By default, all that learn."""
    progress: Share | None = None
    """The share of the run's steps to reach."""

    @property
    def window(self) -> int:
        return self.episodes or (0 if self.reward is None else 100)


def read_parameters(given: Any) -> dict[str, tuple[Lesson, ...]]:
    """Each parameter as its lessons. A constant or a sampler is a single lesson."""
    if not isinstance(given, Mapping | None):
        raise ValueError("should be a dict, such as {gravity: 9.8, wind: {uniform: [0, 2]}}")
    parameters = {}
    for name, value in (given or {}).items():
        try:
            parameters[str(name)] = _read_lessons(value)
        except SettingError as error:
            raise SettingError(f"{name}: {error}") from None
    return parameters


def parameters_to_config(parameters: Mapping[str, tuple[Lesson, ...]]) -> dict[str, Any]:
    return {
        name: {"lessons": [lesson.model_dump(exclude_defaults=True) for lesson in lessons]}
        if len(lessons) > 1
        else lessons[0].value.to_config()
        for name, lessons in parameters.items()
    }


def final_samplers(parameters: Mapping[str, tuple[Lesson, ...]]) -> dict[str, Sampler]:
    """The task that the lessons lead up to, on which agents are evaluated."""
    return {name: lessons[-1].value for name, lessons in parameters.items()}


def _read_lessons(value: Any) -> tuple[Lesson, ...]:
    if isinstance(value, tuple) and value and isinstance(value[0], Lesson):
        return value
    is_bare = isinstance(value, list) and any(
        isinstance(x, Mapping) and "value" in x for x in value
    )
    if is_bare or (isinstance(value, Mapping) and {"lesson", "curriculum"} & value.keys()):
        raise SettingError("lessons go in a list under the key lessons.")
    if not (isinstance(value, Mapping) and "lessons" in value):
        return (_lesson({"value": value}),)
    listed = value["lessons"]
    if len(value) > 1 or not isinstance(listed, list | tuple) or not listed:
        raise SettingError("should be {lessons: [{value: 1, reward: 100}, ..., {value: 9}]}.")
    lessons = []
    for number, item in enumerate(listed, 1):
        try:
            values = item if isinstance(item, Mapping) else {"value": item}
            lessons.append(lesson := _lesson(values))
            is_gated = lesson.reward is not None or lesson.progress is not None
            if is_gated and number == len(listed):
                raise SettingError("the last one never ends. Remove its reward and progress.")
            if not is_gated and number < len(listed):
                raise SettingError("give it a reward or a progress at which it ends.")
        except SettingError as error:
            raise SettingError(f"lesson {number}: {error}") from None
    return tuple(lessons)


def _lesson(values: Mapping[Any, Any]) -> Lesson:
    """The sampler is read first, or it would be taken for a sweep's search range."""
    try:
        sampler: dict[str, Any] = (
            {"value": Sampler.read(values["value"])} if "value" in values else {}
        )
    except ValueError as error:
        raise SettingError(f"value {error}.") from None
    return Lesson(**{str(key): x for key, x in values.items()} | sampler)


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
        staged = (name for name, lessons in self._parameters.items() if len(lessons) > 1)
        return {f"lesson/{name}": self._numbers[name] + 1 for name in staged}

    def observe(
        self,
        episodes: Iterable[Episode],
        played_with: object,
        span: range,
        progress: Callable[[str | None], float],
    ) -> None:
        """An episode counts only if it began after the envs had got today's `samplers`."""
        if played_with is self.samplers:
            self._since = min(self._since, span.start)
        for episode in (episode for episode in episodes if episode.first_step > self._since):
            for name, returns in self._returns.items():
                if self._lesson(name).policy in (None, episode.policy):
                    returns.append(episode.total_reward)
        passed = [
            name
            for name in self._parameters
            if self._is_passed(name, progress(self._lesson(name).policy))
        ]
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
        return {
            "numbers": dict(self._numbers),
            "returns": {k: [*v] for k, v in self._returns.items()},
        }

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

    def _is_passed(self, name: str, progress: float) -> bool:
        lesson, returns = self._lesson(name), self._returns[name]
        if lesson is self._parameters[name][-1] or len(returns) < lesson.window:
            return False
        is_rewarded = lesson.reward is None or statistics.fmean(returns) >= lesson.reward
        return is_rewarded and progress >= (lesson.progress or 0)

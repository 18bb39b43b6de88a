"""The `env_params` setting: for each parameter, a constant, a sampler, or lessons."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import PlainSerializer, PlainValidator, model_validator

from paceline.settings.base import SettingError, Settings
from paceline.settings.samplers import Sampler
from paceline.settings.values import Count, Real, Share


class Lesson(Settings):
    """One stage of a curriculum. It lasts until all of its conditions hold."""

    value: Annotated[Any, PlainValidator(Sampler.read), PlainSerializer(Sampler.to_config)]
    name: str | None = None
    reward: Real | None = None
    """The mean return to reach, over the latest `episodes` of this lesson."""
    own_reward_above: Real | None = None
    """As in ML-Agents: the mean return, without any reward of the whole group, must exceed it."""
    episodes: Count | None = None
    """The fewest that it lasts. With `reward`, 100 by default."""
    policy: str | None = None
    """Whose episodes count, and whose own `steps` if it has some. By default, all that learn."""
    progress: Share | None = None
    """The share of the run's steps to reach."""

    @model_validator(mode="after")
    def _has_one_threshold(self) -> Self:
        if self.own_reward_above is not None:
            self._refuse_changes("beside own_reward_above", "reward")
        return self

    @property
    def window(self) -> int:
        return self.episodes or (100 if self.goes_by_reward else 0)

    @property
    def goes_by_reward(self) -> bool:
        return self.reward is not None or self.own_reward_above is not None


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
    items = value if isinstance(value, list) else []
    is_bare = any(isinstance(x, Mapping) and "value" in x for x in items)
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
            is_gated = lesson.goes_by_reward or lesson.progress is not None
            if is_gated and number == len(listed):
                raise SettingError("the last one never ends. Remove its reward and progress.")
            if not is_gated and number < len(listed):
                raise SettingError("give it a reward or a progress at which it ends.")
        except SettingError as error:
            raise SettingError(f"lesson {number}: {error}") from None
    return tuple(lessons)


def _lesson(values: Mapping[Any, Any]) -> Lesson:
    """The sampler is read first, or it would be taken for a sweep's search range."""
    fields = {str(key): x for key, x in values.items()}
    try:
        if "value" in fields:
            fields["value"] = Sampler.read(fields["value"])
    except ValueError as error:
        raise SettingError(f"value {error}.") from None
    return Lesson(**fields)

"""`environment_parameters`, as `env_params`."""

from collections.abc import Mapping
from typing import Any

from paceline.compat.mlagents import schema
from paceline.compat.mlagents.reader import Reader
from paceline.settings.base import Settings

_SAMPLERS: dict[str, tuple[str, type[Settings]]] = {
    "constant": ("constant", schema.Constant),
    "uniform": ("uniform", schema.Uniform),
    "gaussian": ("gaussian", schema.Gaussian),
    "multirangeuniform": ("ranges", schema.Ranges),
}


def translate(reader: Reader, values: Any, path: str) -> dict[str, Any]:
    parameters = {}
    for name, value in reader.mapping(values, path).items():
        place = f"{path}.{name}"
        if name == "resampling-interval":
            reader.read(schema.Draws, {name: value}, path)
        if isinstance(value, Mapping) and value.keys() == {"curriculum"}:
            parameters[str(name)] = _lessons(reader, value["curriculum"], f"{place}.curriculum")
        else:
            parameters[str(name)] = _value(reader, value, place)
    return parameters


def _value(reader: Reader, value: Any, path: str) -> Any:
    if not isinstance(value, Mapping):
        return reader.read(schema.Constant, {"value": value}, path).value
    sampler = reader.read(schema.Sampler, value, path)
    name, kind = _SAMPLERS[sampler.sampler_type]
    block = reader.read(kind, sampler.sampler_parameters, f"{path}.sampler_parameters")
    numbers = dict(block)
    if numbers.pop("seed") != -1:
        reader.note("a sampler's seed", "its draws follow the run's seed")
    arguments = list(numbers.values())
    return {name: arguments if len(arguments) > 1 else arguments[0]}


def _lessons(reader: Reader, listed: Any, path: str) -> dict[str, Any]:
    if not isinstance(listed, list) or not listed:
        raise reader.refusal(path, "curriculum should be a list of lessons, each after a dash.")
    lessons = []
    for number, item in enumerate(listed):
        place = f"{path}.{number}"
        if isinstance(item, Mapping) and len(item) == 1 and "value" not in item:  # "- Lesson0: ..."
            ((name, inner),) = item.items()
            place = f"{place}.{name}"
            item = {"name": name, **reader.mapping(inner, place)}
        lesson = reader.read(schema.Lesson, item, place)
        lessons.append(
            {"name": lesson.name, "value": _value(reader, lesson.value, f"{place}.value")}
        )
        if number == len(listed) - 1:
            if lesson.completion_criteria is not None:
                reader.note("the last lesson's completion_criteria", "that lesson never ends")
        elif lesson.completion_criteria is None:
            raise reader.refusal(place, "each lesson but the last needs completion_criteria.")
        else:
            lessons[-1] |= _gate(reader, lesson.completion_criteria, f"{place}.completion_criteria")
    return {"lessons": lessons}


def _gate(reader: Reader, values: Any, path: str) -> dict[str, Any]:
    criteria = reader.read(schema.Criteria, values, path)
    if criteria.signal_smoothing and criteria.measure == "reward":
        reader.idle(
            criteria, "the mean over min_lesson_length episodes is used", "signal_smoothing"
        )
    if criteria.require_reset:
        reader.note("require_reset", "episodes run on, and the game reads new values when it likes")
    if criteria.measure == "progress" and not 0 <= criteria.threshold <= 1:
        raise reader.refusal(f"{path}.threshold", "a threshold of progress lies between 0 and 1.")
    episodes = criteria.min_lesson_length or (1 if criteria.measure == "reward" else None)
    return {criteria.measure: criteria.threshold, "policy": criteria.behavior, "episodes": episodes}

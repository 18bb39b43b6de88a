"""Translates a trainer file's `environment_parameters` to `env_params`."""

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
        subpath = f"{path}.{name}"
        if name == "resampling-interval":  # Raises the error that says what replaced this key.
            reader.read(schema.SamplerParameters, {name: value}, path)
        if isinstance(value, Mapping) and value.keys() == {"curriculum"}:
            parameters[str(name)] = _lessons(reader, value["curriculum"], f"{subpath}.curriculum")
        else:
            parameters[str(name)] = _value(reader, value, subpath)
    return parameters


def _value(reader: Reader, value: Any, path: str) -> Any:
    if not isinstance(value, Mapping):
        return reader.read(schema.Constant, {"value": value}, path).value
    sampler = reader.read(schema.SamplerBlock, value, path)
    name, kind = _SAMPLERS[sampler.sampler_type]
    block = reader.read(kind, sampler.sampler_parameters, f"{path}.sampler_parameters")
    numbers = dict(block)
    if numbers.pop("seed") != -1:
        reader.note("a sampler's seed", "its draws follow the run's seed")
    arguments = list(numbers.values())
    return {name: arguments if len(arguments) > 1 else arguments[0]}


def _lessons(reader: Reader, listed: Any, path: str) -> dict[str, Any]:
    if not isinstance(listed, list) or not listed:
        raise reader.error_at(path, "curriculum should be a list of lessons, each after a dash.")
    lessons = []
    for number, item in enumerate(listed):
        subpath = f"{path}.{number}"
        if isinstance(item, Mapping) and len(item) == 1 and "value" not in item:  # "- Lesson0: ..."
            ((name, inner),) = item.items()
            subpath = f"{subpath}.{name}"
            item = {"name": name, **reader.mapping(inner, subpath)}
        lesson = reader.read(schema.LessonBlock, item, subpath)
        value = _value(reader, lesson.value, f"{subpath}.value")
        lessons.append({"name": lesson.name, "value": value})
        if number == len(listed) - 1:
            if lesson.completion_criteria is not None:
                reader.note("the last lesson's completion_criteria", "that lesson never ends")
        elif lesson.completion_criteria is None:
            raise reader.error_at(subpath, "each lesson but the last needs completion_criteria.")
        else:
            subpath += ".completion_criteria"
            lessons[-1] |= _criteria(reader, lesson.completion_criteria, subpath)
    return {"lessons": lessons}


def _criteria(reader: Reader, values: Any, path: str) -> dict[str, Any]:
    criteria = reader.read(schema.Criteria, values, path)
    if criteria.signal_smoothing and criteria.measure == "reward":
        reason = "the mean of min_lesson_length episodes is used"
        reader.note_ignored(criteria, reason, "signal_smoothing")
    if criteria.require_reset:
        reader.note("require_reset", "episodes continue, and the game decides when to read values")
    if criteria.measure == "progress" and not 0 <= criteria.threshold <= 1:
        raise reader.error_at(f"{path}.threshold", "a threshold of progress lies between 0 and 1.")
    episodes = criteria.min_lesson_length or (1 if criteria.measure == "reward" else None)
    measure = "own_reward_above" if criteria.measure == "reward" else criteria.measure
    return {measure: criteria.threshold, "policy": criteria.behavior, "episodes": episodes}

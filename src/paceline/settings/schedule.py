"""Settings that move during a run."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import TypeAdapter, ValidationError, model_validator
from pydantic_core import core_schema

from paceline.settings.base import SettingError, Settings
from paceline.settings.values import Count, NonNegative, Positive, PositiveShare, Real, Share, Whole


class Schedule(Settings):
    """A value that goes in a straight line from `start` to `end`, then stays there.

    The line takes `steps` steps, or a `fraction` of the run, or by default the whole run.
    """

    start: Real
    end: Real
    steps: Count | None = None
    fraction: PositiveShare | None = None
    after: Whole | None = None
    """The step at which the line begins: 0, or for a live edit the step of the edit."""

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if self.steps is not None and self.fraction is not None:
            raise SettingError("a schedule takes steps or fraction, not both.")
        return self

    def over(self, run_steps: int) -> "Schedule":
        """This schedule with its length in absolute steps."""
        remaining = run_steps - (self.after or 0)
        steps = self.steps or max(1, round((self.fraction or 1.0) * remaining))
        return Schedule(start=self.start, end=self.end, steps=steps, after=self.after)

    def at(self, step: int) -> float:
        assert self.steps is not None, "resolve the schedule with over() first"
        done = min(max(0, step - (self.after or 0)) / self.steps, 1.0)
        return (1 - done) * self.start + done * self.end


@dataclass(frozen=True)
class Changeable:
    """Marks a setting that can change mid-run: a number of `kind`, or a schedule of such."""

    kind: Any
    may_be_off: bool = False

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> core_schema.CoreSchema:
        dump = core_schema.plain_serializer_function_ser_schema(_dump)
        return core_schema.no_info_plain_validator_function(self._validate, serialization=dump)

    def _validate(self, value: Any) -> float | Schedule | None:
        if value is None and self.may_be_off:
            return None
        if isinstance(value, Mapping):
            value = Schedule(**{str(key): item for key, item in value.items()})
        if isinstance(value, list | tuple) or callable(value):
            raise ValueError("should be a number or a schedule, such as {start: 1e-3, end: 0}")
        if not isinstance(value, Schedule):
            return self._number(value)
        self._number(value.start)
        self._number(value.end)
        return value

    @functools.cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.kind)

    def _number(self, value: Any) -> float:
        try:
            return float(self._adapter.validate_python(value))
        except ValidationError as error:
            raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None


def _dump(value: float | Schedule) -> Any:
    return value.model_dump(exclude_none=True) if isinstance(value, Schedule) else value


Live = Annotated[float | Schedule, Changeable(Real)]
"""The type of a setting that takes a schedule, and can be changed during a run."""
LiveNonNegative = Annotated[float | Schedule, Changeable(NonNegative)]
LivePositive = Annotated[float | Schedule, Changeable(Positive)]
LiveShare = Annotated[float | Schedule, Changeable(Share)]
Strength = Annotated[float | Schedule | None, Changeable(NonNegative, may_be_off=True)]
"""The weight of a part that exists only if it has one."""

"""The settings half of an `Algorithm`: defaults, presets, schedules and edits during a run."""

import functools
import json
import reprlib
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from paceline.settings.base import SettingError, Settings, setting_meant
from paceline.settings.parts import Part
from paceline.settings.schedule import Changeable, Schedule

# What "a tenth of the run" refers to, in a default schedule, when the run has no step limit.
_NOMINAL_STEPS = 100_000


class AlgorithmSettings(Settings):
    name: ClassVar[str]
    """A built-in's name on the command line, or else the name of the class."""
    default_envs: ClassVar[int] = 1
    default_steps: ClassVar[int] = 100_000
    is_offline: ClassVar[bool] = False
    """Whether it learns only from recorded episodes."""
    losses: ClassVar[tuple[str, ...]] = ()
    """The metrics of its updates that a stop condition or a sweep may name."""
    structural_keys: ClassVar[tuple[str, ...]] = ()
    """The settings that must match for saved weights to be reused."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.name = cls.__name__.lower() if cls.is_built_in() else cls.__name__

    def resolved(self, steps: int | None, preset: Mapping[str, Any] | None = None) -> Self:
        """Merged with `preset` and the defaults, in that order, and with schedules in steps."""
        tuned = type(self)(**preset).chosen() if preset else {}
        values = dict(self) | tuned | self.chosen()
        for key, value in values.items():
            if not isinstance(value, Schedule) or value.steps:
                continue
            if steps is not None:
                values[key] = value.over(steps)
            elif key not in self.model_fields_set:
                values[key] = value.over(_NOMINAL_STEPS) if value.fraction else value.start
            else:
                raise SettingError(
                    f"The schedule for {key} spans the run, but the run has no step limit. "
                    "Give steps, to the run or to the schedule.",
                    key,
                )
        return type(self)(**self._reconciled(values))

    def _reconciled(self, values: dict[str, Any]) -> dict[str, Any]:
        """Override to adjust defaults that would conflict with the user's settings."""
        return values

    @classmethod
    def is_built_in(cls) -> bool:
        return cls.__module__.startswith("paceline.")

    @classmethod
    @functools.cache
    def live_keys(cls) -> tuple[str, ...]:
        """The settings that can change during a run."""
        fields = cls.model_fields.items()
        return tuple(key for key, f in fields if any(isinstance(m, Changeable) for m in f.metadata))

    def live_values(self, step: int) -> dict[str, float]:
        """The live settings as numbers, with schedules evaluated at `step`."""
        values = {key: v for key in self.live_keys() if (v := getattr(self, key)) is not None}
        return {key: v.at(step) if isinstance(v, Schedule) else v for key, v in values.items()}

    @property
    def imitating_keys(self) -> tuple[str, ...]:
        """The settings in use that need `Agent.demos`, beside the agent's own experience."""
        return ()

    @property
    def needs_env_state(self) -> bool:
        """Whether its rows must hold the env's `state()`."""
        return False

    @property
    def needs_goal_env(self) -> bool:
        """Whether learning calls `Agent.goal_function`."""
        return False

    def edited(self, changes: Mapping[str, Any], step: int, planned_steps: int | None) -> Self:
        """With new values for some live settings.

        A new schedule begins at `step`, and by default lasts for the rest of the run.
        """
        live = self.live_keys()
        for key in changes:
            if key not in live:
                match = None if key in type(self).model_fields else setting_meant(key, live)
                hint = f"Did you mean {match!r}? " if match else ""
                hint += f"These can: {', '.join(live) or 'none'}."
                raise SettingError(f"{key} cannot change during a run. {hint}", key)
        values = dict(type(self)(**(dict(self) | dict(changes))))
        for key in changes:
            if (values[key] is None) != (getattr(self, key) is None):
                raise SettingError(
                    f"{key} cannot be added or removed during a run. Start with a value that has "
                    "no effect, such as 0 for a strength or 100 for a limit, and change that.",
                    key,
                )
            if not isinstance(value := values[key], Schedule):
                continue
            if not value.steps and (planned_steps or 0) <= step:
                raise SettingError(f"Give the schedule for {key} its length, as steps=N.", key)
            value = value.model_copy(update={"after": step}) if value.after is None else value
            values[key] = value.over(planned_steps or 0)
        return type(self)(**values)

    def require_storable(self) -> None:
        """Refuse a setting that a checkpoint would not give back as it is."""
        for key, value in self:
            try:
                stored = json.loads(json.dumps(self.model_dump(mode="json", include={key})))
                again = getattr(type(self)(**dict(self) | stored), key, value)
                is_same = isinstance(value, Part) or again == value or repr(again) == repr(value)
            except (ValueError, TypeError):
                is_same = False
            if not is_same:
                raise SettingError(
                    f"{key} would not come back from a checkpoint as {reprlib.repr(value)}. "
                    f"Declare its exact type in {type(self).__name__}, or give plain data.",
                    key,
                )

    def parts(self) -> dict[str, Part]:
        """The settings that hold the user's own code."""
        return {key: value for key, value in self if isinstance(value, Part)}

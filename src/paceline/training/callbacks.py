"""The user's callbacks. All are called on one watched thread, in the order that things happened."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paceline.data.agent import Agent
from paceline.data.archive import Archive
from paceline.errors import InputError, suggestion
from paceline.runs.background import Background
from paceline.settings.parts import Part, require_signature
from paceline.training.control import Control, Edits, Report
from paceline.training.episodes import Episode

HOOKS = ("on_start", "on_episode", "on_report", "on_end")


@dataclass(frozen=True)
class RunHandle:
    """What `on_start` is given."""

    id: str
    """The same after every resume."""
    out: Path | None
    config: dict[str, Any]
    """As in config.yaml."""
    first_step: int
    """Above zero on a resume."""
    agents: dict[str, Agent]
    """By policy. They are learning on another thread."""
    _check_edit: Callable[[Edits], None] = field(repr=False)
    _control: Control = field(repr=False)
    _edits: Edits = field(default_factory=dict, repr=False)

    def set(self, **settings: Any) -> None:
        """Like `Trainer.set`, made in the loop body of the report at hand, or else the next."""
        self._check_edit(settings)
        self._edits.update(settings)

    def stop(self) -> None:
        """Save and end the run, as closing its trainer would."""
        self._control.stop("a callback")


class Callbacks:
    def __init__(self, thread: Background, control: Control) -> None:
        self._thread, self._control = thread, control
        self._hooks: dict[str, list[tuple[str, Callable[[Any], object]]]] = {k: [] for k in HOOKS}
        self._run: RunHandle | None = None

    def load(self, parts: Sequence[Part]) -> None:
        """On `thread`, since imports and constructors are the user's code too."""
        for part in parts:
            for hook, function in _hooks_of(part).items():
                self._hooks[hook].append((part.name, function))

    def start(self, run: RunHandle) -> None:
        """On `thread`, before the first step."""
        self._run = run
        self._call("on_start", run)
        self._control.edits |= self._take_edits()

    def episodes(self, episodes: list[Episode]) -> None:
        if episodes and self._hooks["on_episode"]:
            self._thread.submit("calling back", lambda: self._call("on_episode", *episodes))

    def report(self, report: Report, state: Archive) -> None:
        """The run's owner gets the report only once the callbacks are done with it."""

        def deliver() -> None:
            self._call("on_report", report)
            self._control.publish(report, self._take_edits(), state)

        self._control.reported += 1
        if any(self._hooks.values()):
            self._thread.submit("calling back", deliver)
        else:
            deliver()

    def end(self, summary: dict[str, Any]) -> Future[None]:
        summaries = [] if self._run is None else [dict(summary)]
        return self._thread.submit("calling back", lambda: self._call("on_end", *summaries))

    def _call(self, hook: str, *arguments: object) -> None:
        for argument in arguments:
            for name, function in self._hooks[hook]:
                if not (self._control.error or self._control.exit) or hook == "on_end":
                    self._thread.begin(f"in {hook} of {name}")
                    function(argument)

    def _take_edits(self) -> Edits:
        assert self._run is not None
        edits = dict(self._run._edits)
        self._run._edits.clear()
        return edits


def _hooks_of(part: Part) -> dict[str, Callable[[Any], object]]:
    """A class is instantiated. A plain function stands for `on_report`."""
    callback = part.instance("callback")
    named = [key for key in dir(callback) if key.startswith("on_")]
    hooks = {key: getattr(callback, key) for key in named if callable(getattr(callback, key))}
    for key in hooks.keys() - HOOKS:
        raise InputError(f"{part.name}.{key} would never be called. {suggestion(key, HOOKS)}")
    if not hooks and not callable(callback):
        raise InputError(f"{part.name} is no callback. Give it one of: {', '.join(HOOKS)}.")
    hooks = ({"on_report": callback} if callable(callback) else {}) | hooks
    for key, function in hooks.items():
        require_signature(
            function, 1, f"The callback {part.name}, as {key}, should take one argument."
        )
    return hooks

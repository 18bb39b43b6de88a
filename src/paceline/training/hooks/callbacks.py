"""The user's callbacks. All are called on one watched thread, in the order that things happened."""

import collections
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paceline.actors.episodes import Episode
from paceline.actors.evaluator import Evaluation
from paceline.agents.agent import Agent
from paceline.core.archive import Archive
from paceline.core.events import Event
from paceline.errors import InputError, suggestion
from paceline.settings.parts import Part, require_signature
from paceline.supervision.control import Control
from paceline.supervision.threads import WatchedThread
from paceline.training.build import RunContext
from paceline.training.hooks.edits import Edit, PendingEdits
from paceline.training.policy_map import PolicyMap
from paceline.training.reports import Report, ReportQueue
from paceline.workers.transport import Message

METHODS = (
    *("on_start", "on_episode", "on_message", "on_evaluation"),
    *("on_report", "on_event", "on_end"),
)
_MAX_WAITING_EVENTS = 10_000
_CALLED_AFTER_AN_ERROR = "on_event", "on_end"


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
    _edit: Callable[[dict[str, Any]], None] = field(repr=False)
    _control: Control = field(repr=False)

    def set(self, **settings: Any) -> None:
        """Like `Trainer.set`, made in the loop body of the report at hand, or else the next."""
        self._edit(settings)

    def stop(self) -> None:
        """Save and end the run, as closing its trainer would."""
        self._control.stop("a callback")


class Callbacks:
    def __init__(
        self, thread: WatchedThread, control: Control, reports: ReportQueue, edits: PendingEdits
    ) -> None:
        self._thread, self._control, self._reports, self._edits = thread, control, reports, edits
        self._methods = {key: list[tuple[str, Callable[[Any], object]]]() for key in METHODS}
        self._has_started = False
        self._events = collections.deque[Event](maxlen=_MAX_WAITING_EVENTS)
        self._report = 0  # The number of the report at hand, or else of the next.

    @property
    def are_in_use(self) -> bool:
        return any(self._methods.values())

    @property
    def need_evaluations(self) -> bool:
        """Whether a callback, or the caller's loop, would see when an evaluation is reported."""
        methods = self._methods["on_evaluation"] + self._methods["on_report"]
        return bool(methods) or self._reports.has_reader

    def load(self, parts: Sequence[Part]) -> None:
        """On `thread`, since imports and constructors are the user's code too."""
        for part in parts:
            for method, function in _methods_of(part).items():
                self._methods[method].append((part.name, function))

    def start(self, run: RunContext, policy_map: PolicyMap) -> None:
        """On `thread`, before the first step."""

        def edit(settings: dict[str, Any]) -> None:
            policy_map.check_edit(settings)
            self._edits.add(Edit(settings, self._report))

        facts = run.counters.run_id, run.folder.path if run.folder else None, run.config.to_config()
        handle = RunHandle(*facts, run.counters.steps, policy_map.agents, edit, run.control)
        self._has_started = True
        self._call("on_start", handle)
        self._report = 1
        self._deliver_events()

    def event(self, event: Event) -> None:
        """From any thread. Those from before `on_start` wait for it."""
        if self._methods["on_event"] or not self._has_started:
            self._events.append(event)
        if self._methods["on_event"] and self._has_started:
            self._thread.submit("calling back", self._deliver_events)

    def evaluations(self, evaluations: Sequence[Evaluation]) -> None:
        if evaluations and self._methods["on_evaluation"]:
            self._thread.submit("calling back", lambda: self._call("on_evaluation", *evaluations))

    def episodes(self, episodes: list[Episode]) -> None:
        if episodes and self._methods["on_episode"]:
            self._thread.submit("calling back", lambda: self._call("on_episode", *episodes))

    def messages(self, messages: Sequence[Message]) -> None:
        def deliver() -> None:  # Unpickling may run the user's code too.
            self._call("on_message", *(pickle.loads(message) for _, message in messages))

        if messages and self._methods["on_message"]:
            self._thread.submit("calling back", deliver)

    def report(self, report: Report, state: Archive) -> None:
        """The caller gets the report only once the callbacks are done with it."""

        def deliver() -> None:
            self._call("on_report", report)
            self._report += 1
            self._reports.publish(report, state)

        self._reports.made += 1
        if self.are_in_use:
            self._thread.submit("calling back", deliver)
        else:
            deliver()

    def end(self, summary: dict[str, Any]) -> Future[None]:
        summaries = [dict(summary)] if self._has_started else []
        return self._thread.submit("calling back", lambda: self._call("on_end", *summaries))

    def _deliver_events(self) -> None:
        self._call("on_event", *[self._events.popleft() for _ in range(len(self._events))])

    def _call(self, method: str, *arguments: object) -> None:
        for argument in arguments:
            for name, function in self._methods[method]:
                if (
                    not (self._control.error or self._control.exit)
                    or method in _CALLED_AFTER_AN_ERROR
                ):
                    self._thread.begin(f"in {method} of {name}")
                    function(argument)


def _methods_of(part: Part) -> dict[str, Callable[[Any], object]]:
    """A class is instantiated. A plain function stands for `on_report`."""
    callback = part.instance("callback")
    named = [key for key in dir(callback) if key.startswith("on_")]
    methods = {key: getattr(callback, key) for key in named if callable(getattr(callback, key))}
    for key in methods.keys() - METHODS:
        raise InputError(f"{part.name}.{key} would never be called. {suggestion(key, METHODS)}")
    if not methods and not callable(callback):
        raise InputError(f"{part.name} is no callback. Give it one of: {', '.join(METHODS)}.")
    methods = ({"on_report": callback} if callable(callback) else {}) | methods
    for key, function in methods.items():
        message = f"The callback {part.name}, as {key}, should take one argument."
        require_signature(function, 1, message)
    return methods

"""Live edits from another process: each is a small file in the run's `edits/` folder.

The files stay, and a checkpoint lists those that it includes. So an edit outlives a kill, and one
made while the run is down applies when it resumes.
"""

import secrets
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from paceline import algos
from paceline.agents.agent import Algorithm
from paceline.core.events import Event, Notify
from paceline.core.files import write_atomically
from paceline.errors import InputError, suggestion
from paceline.runs import lock
from paceline.runs.folder import FORMAT_VERSION, RunFolder, StrPath, to_json
from paceline.runs.lines import read_lines
from paceline.settings.schedule import Schedule

_ANSWER_SECONDS = 3 * lock.BEAT_SECONDS


def set(run: StrPath, /, **settings: Any) -> str:
    """Change live settings of the run in folder `run`. Returns a sentence on when they apply."""
    folder = RunFolder.existing(run)
    if not settings:
        raise InputError("Name a setting to change, such as lr=1e-4.")
    _check(folder.read_config(), settings)
    name = f"{time.time_ns()}-{secrets.token_hex(4)}.json"
    plain = {k: v.model_dump() if isinstance(v, Schedule) else v for k, v in settings.items()}
    try:
        text = to_json({"version": FORMAT_VERSION, "settings": plain})
        folder.edits.mkdir(exist_ok=True)
        write_atomically(folder.edits / name, text.encode())
    except TypeError:
        raise InputError("A live setting is a number or a schedule. Give one of those.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder.path}: {error.strerror}.") from None
    if lock.holder(folder.root) is None:
        return "The run is not going. This applies if it is resumed."
    deadline = time.monotonic() + _ANSWER_SECONDS
    while time.monotonic() < deadline:
        for event in read_lines(folder.events, last_bytes=2**16):
            if event.get("request") == name and event["event"] == "set_refused":
                raise InputError(event["cause"])
            if event.get("request") == name:
                return f"{event['message'].rstrip('.')}, at step {event['steps']:,}."
        time.sleep(0.1)
    return "This applies at the run's next update."


def _check(config: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    """Refuse a bad edit at once. A user's own algorithm is not imported, so its run checks it."""
    if config.get("algo") is None:
        raise InputError("This run was not given an agent, so it has no settings to change.")
    entries = {k: x for k, x in config.get("policies", {}).items() if not x["frozen"]}
    entries[""] = config
    if not all(entry["algo"] in algos.CLASS_NAMES for entry in entries.values()):
        return
    algorithms = {}
    for name, entry in entries.items():
        kind = algos.find(entry["algo"])
        algorithms[name] = kind(**{key: v for key, v in entry.items() if key in kind.model_fields})
    # The policies that the config does not list are the run's own algorithm's, under other names.
    own = {}
    for dotted, value in settings.items():
        policy, _, key = dotted.rpartition(".")
        own[dotted if policy in entries else key] = value
    for name, changes in route(own, algorithms).items():
        algorithms[name].edited(changes, 0, config.get("steps"))


def route(
    settings: Mapping[str, Any], algorithms: Mapping[str, Algorithm]
) -> dict[str, dict[str, Any]]:
    """By policy. "red.lr" is for that one, and a plain key for all in which it is live."""
    routed: dict[str, dict[str, Any]] = {}
    for dotted, value in sorted(settings.items(), key=lambda item: "." in item[0]):
        policy, dot, key = dotted.rpartition(".")
        if dot and policy not in algorithms:
            raise InputError(f"No policy {policy!r} is learning. {suggestion(policy, algorithms)}")
        having = [name for name, algorithm in algorithms.items() if key in algorithm.live_keys()]
        for name in [policy] if dot else having or algorithms:
            routed.setdefault(name, {})[key] = value
    return routed


class EditRequests:
    """Reads the edit files, inside the run."""

    def __init__(self, folder: RunFolder, included: Collection[str], notify: Notify) -> None:
        self._folder, self._seen, self._notify = folder, {*included}, notify

    def take(self, check: Callable[[dict[str, Any]], object]) -> dict[str, dict[str, Any]]:
        """The new edits by file name, oldest first, apart from those that `check` refuses."""
        requests = {}
        for path in sorted(self._folder.edits.glob("*.json")):
            if path.name in self._seen:
                continue
            self._seen.add(path.name)
            try:
                settings = (self._folder.read_json(path) or {}).get("settings")
                if not isinstance(settings, dict):
                    raise InputError(f"{path} is damaged. Run paceline set again.")
                check(settings)
                requests[path.name] = settings
            except InputError as error:
                facts = {"request": path.name, "cause": str(error)}
                self._notify(Event("set_refused", f"An edit is refused. {error}", facts=facts))
                path.replace(path.with_suffix(".refused"))
        return requests


class EditLog:
    """Logs each change of an agent's settings, however it was made."""

    def __init__(self, algorithm: Algorithm, notify: Notify, policy: str = "") -> None:
        self._logged, self._notify, self._policy = algorithm, notify, policy

    def note(
        self, algorithm: Algorithm, steps: int, keys: Iterable[str] = (), request: str = ""
    ) -> None:
        """`keys` are logged even if their values are the same as before."""
        old, self._logged = self._logged, algorithm
        changed = [] if old is algorithm else [k for k, v in algorithm if v != getattr(old, k)]
        if include := {*keys, *changed}:
            stored = algorithm.model_dump(mode="json", include=include)
            pairs = ", ".join(f"{key}={value}" for key, value in stored.items())
            message = f"Set {pairs}{f' for {self._policy}' if self._policy else ''}."
            facts = {"steps": steps, "settings": stored}
            facts |= {"request": request or None, "policy": self._policy or None}
            self._notify(Event("set", message, "info", facts))

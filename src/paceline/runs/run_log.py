"""`RunLog`: a run folder for a loop that the user writes. It works on the caller's own thread."""

import contextlib
import math
import time
import weakref
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from paceline import algos
from paceline.agents.agent import Agent
from paceline.core.archive import Archive
from paceline.core.clock import per_second
from paceline.core.events import Event
from paceline.core.files import remove_unless_in_use
from paceline.errors import InputError
from paceline.runs import commands, edits, lock
from paceline.runs.checkpoints import Checkpoints
from paceline.runs.folder import FORMAT_VERSION, HAND_WRITTEN, Claim, RunFolder, StrPath
from paceline.runs.lines import read_lines
from paceline.runs.logger import Logger
from paceline.runs.sinks import folder_sinks
from paceline.runs.status import write_heartbeat
from paceline.settings import names
from paceline.settings.base import Settings
from paceline.settings.values import Whole

_KEPT_CHECKPOINTS = 3


class _Position(Settings):
    steps: Whole


class RunLog:
    """Metrics for TensorBoard, and a folder that `status`, `set`, `evaluate` and `load` accept.

    Args:
        out: The folder. A used one needs `resume` or `force`, as in `train`.
        agent: If given, its settings and edits are logged, and it is saved on closing.
        env: The env's name, for `evaluate`.
    """

    def __init__(
        self,
        out: StrPath,
        agent: Agent | None = None,
        *,
        env: Any = None,
        resume: bool = False,
        force: bool = False,
    ) -> None:
        if not isinstance(agent, Agent | None):
            raise InputError(f"RunLog takes an agent, not a {type(agent).__name__}. Call build.")
        self._writer = _Writer(RunFolder(out), agent, env, resume, force)
        self.run_id = self._writer.run_id
        self._finalizer = weakref.finalize(self, self._writer.close, "interrupted", "never closed")

    def write(self, steps: int, metrics: Mapping[str, Any] | None = None, **more: Any) -> None:
        """Log numbers and images. Edits from `paceline set` reach the agent here."""
        self._require_open()
        given = {str(key): x for key, x in {**(metrics or {}), **more}.items()}
        images = {key: np.array(x) for key, x in given.items() if _is_image(x)}
        values = {key: _number(key, x) for key, x in given.items() if key not in images}
        self._writer.write(_Position(steps=steps).steps, values, images)

    def save(self) -> None:
        """Add a checkpoint of the agent. The last three are kept."""
        self._require_open()
        self._writer.save()

    def close(self) -> None:
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self._finalizer.detach():
            return
        if error is None:
            self._writer.close("finished", None)
        else:
            status = "failed" if isinstance(error, Exception) else "interrupted"
            self._writer.close(status, str(error) or type(error).__name__)

    def _require_open(self) -> None:
        if not self._finalizer.alive:
            raise InputError("This RunLog is closed. Open another, with resume=True.")


class _Writer:
    def __init__(
        self, folder: RunFolder, agent: Agent | None, env: Any, resume: bool, force: bool
    ) -> None:
        is_resumed = resume and folder.config.exists()
        if is_resumed:
            _require_own(folder, agent)
        self._folder, self._agent, self._claim = folder, agent, Claim(folder, resume, force)
        self._logger = Logger(folder_sinks(folder), steps=lambda: self._steps)
        self._store = Checkpoints(folder)
        try:
            self.run_id = folder.run_id()
            if not is_resumed:
                folder.write_config(_config(agent, env))
        except InputError:
            self._claim.lock.release()
            self._claim.undo()
            raise

        # What was logged after the agent's own step count is about to happen again.
        earlier = [r for r in read_lines(folder.metrics) if not agent or r["steps"] <= agent.steps]
        self._latest: dict[str, Any] = earlier[-1] if earlier else {}
        self._steps: int = agent.steps if agent else self._latest.get("steps", 0)
        self._began = time.monotonic() - self._latest.get("seconds", 0)
        self._heartbeat_at = -math.inf
        remove_unless_in_use(folder.summary)
        self._logger.begin(self._steps)
        self._store.set_aside_after(self._steps if agent else math.inf)
        self._logger.event(Event("resume" if is_resumed else "start", "Logging.", "record"))
        self._applied_requests = self._store.newest_header().get("edits", [])
        self._requests = edits.EditRequests(folder, self._applied_requests, self._logger.event)
        self._edit_log = edits.EditLog(agent.algorithm, self._logger.event) if agent else None

    def write(self, steps: int, values: dict[str, float], images: dict[str, Any]) -> None:
        self._steps = steps
        record = {"seconds": time.monotonic() - self._began, **values}
        record.pop("steps", None)
        if self._agent is not None:
            record["updates"] = self._agent.updates
        self._latest |= record
        if time.monotonic() >= self._heartbeat_at + lock.BEAT_SECONDS:
            self._heartbeat()
        self._logger.metrics(steps, record)
        self._logger.images(steps, images)
        self._note_edits()

    def save(self) -> None:
        if self._agent is None:
            raise InputError("This RunLog has no agent to save. Give it one: RunLog(out, agent).")
        header, arrays = self._agent.to_archive()
        state = Archive(header | {"edits": self._applied_requests}, arrays)
        self._store.save(self._agent.steps, state, {}, _KEPT_CHECKPOINTS, lambda: None)

    def close(self, status: str, reason: str | None) -> None:
        if not self._claim.lock.is_mine():
            return
        with contextlib.ExitStack() as stack:
            stack.callback(self._claim.lock.release)
            self._note_edits()
            summary = {"version": FORMAT_VERSION, "run_id": self.run_id, "status": status}
            summary |= {"reason": reason, **self._progress()}
            summary["updates"] = self._latest.get("updates")
            if (agent := self._agent) is not None:
                self.save()
                summary |= {"updates": agent.updates, "weights_sha256": agent.weights_sha256()}
            self._logger.summary(summary)

    def _heartbeat(self) -> None:
        self._heartbeat_at = time.monotonic()
        settings = self._agent.live_settings() if self._agent else {}
        write_heartbeat(self._claim, self._logger, self._progress() | {"settings": settings})
        if (agent := self._agent) is not None:
            if "save" in commands.take(self._folder):
                self._logger.event(commands.saving(agent.steps))
                self.save()
            self._note_edits()
            for name, edit in self._requests.take(agent.check_edit).items():
                agent.set(**edit)
                self._applied_requests.append(name)
                self._note_edits(edit, name)

    def _note_edits(self, keys: Any = (), request: str = "") -> None:
        if self._agent is not None and self._edit_log is not None:
            self._edit_log.note(self._agent.algorithm, self._agent.steps, keys, request)

    def _progress(self) -> dict[str, Any]:
        seconds = time.monotonic() - self._began
        steps = max(self._steps, self._agent.steps if self._agent else 0)
        progress = {key: self._latest.get(key) for key in ("episodes", "return_mean")}
        speed = {"seconds": seconds, "steps_per_second": per_second(steps, seconds)}
        return {"steps": steps, **progress, **speed}


def _require_own(folder: RunFolder, agent: Agent | None) -> None:
    """A resume drops what came after the agent's step count, so a new agent would cost the run."""
    config, saved = folder.read_config(), Checkpoints(folder).steps()
    if not config.get(HAND_WRITTEN):
        raise InputError(f"{folder.path} holds a run of train. Choose another folder.")
    if agent is None:
        return
    is_behind = saved and agent.steps < saved[-1] and agent.steps not in saved
    algo = agent.algorithm.name
    if is_behind or not names.are_same(algo, config.get("algo", algo)):
        raise InputError(
            f"This agent is not the one in {folder.path}. Go on with paceline.load of that folder, "
            "or start again with force=True."
        )


def _config(agent: Agent | None, env: Any) -> dict[str, Any]:
    config = {HAND_WRITTEN: True, "env": None if env is None else names.name_of(env, "env")}
    if agent is None:
        return config
    run = {"algo": algos.name_of(type(agent.algorithm)), "steps": agent.planned_steps}
    return config | run | {"seed": agent.seed} | agent.algorithm.model_dump(mode="json")


def _number(key: object, value: Any) -> float:
    is_tensor = hasattr(value, "numel") and value.numel() == 1
    number = value.item() if is_tensor or getattr(value, "size", None) == 1 else value
    if not isinstance(number, int | float):
        raise InputError(f"The metric {key!r} is a {type(value).__name__}. Log single numbers.")
    return number + 0  # True becomes 1.


def _is_image(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[2:] == (3,)

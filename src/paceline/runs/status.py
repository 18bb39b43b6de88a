"""status.json: what a run is doing, or was when it died, for any process that sees its folder."""

import time
from collections.abc import Mapping
from typing import Any

from paceline.core.events import Event
from paceline.display import units
from paceline.errors import RunError
from paceline.runs import lock
from paceline.runs.checkpoints import Checkpoints
from paceline.runs.folder import FORMAT_VERSION, Claim, RunFolder, StrPath
from paceline.runs.lines import read_lines
from paceline.runs.logger import Logger
from paceline.workers import stacks

_RECENT_FAULTS = 5


def write_heartbeat(claim: Claim, logger: Logger, progress: Mapping[str, Any]) -> None:
    """Inside the run, once a second: renew its lock, and replace status.json."""
    if not claim.lock.beat():
        logger.close()
        raise RunError(
            f"{claim.folder.path} was removed, or taken over by another trainer while this one was "
            "suspended. This one has stopped, and writes nothing more there."
        )
    if (root := claim.folder.root) != claim.last_root:
        claim.last_root = root
        logger.event(Event("moved", f"The run folder has moved. It goes on in {root}."))
    logger.status({"version": FORMAT_VERSION, **progress})


def status(run: StrPath) -> dict[str, Any]:
    """The state of the run in folder `run`. It works from any host that sees the folder.

    `status` is "running", "unresponsive" (alive, but its heartbeat has stopped), "died",
    "finished", "interrupted" or "failed". `processes` says what each part is doing.
    """
    return read_status(RunFolder.existing(run))


def read_status(folder: RunFolder, may_wait: bool = True) -> dict[str, Any]:
    """If it `may_wait`, it watches an old heartbeat for a few seconds, in case a clock is wrong."""
    holder = lock.holder(folder.root, may_wait)
    beat = folder.read_json(folder.status) or {}
    summary = None if holder else folder.read_json(folder.summary)
    age = max(0.0, time.time() - beat["time"]) if "time" in beat else None
    if holder:
        is_old = age is not None and age > lock.SILENT_SECONDS
        is_silent = is_old and (not may_wait or lock.is_silent(folder.root))
        state = "unresponsive" if is_silent else "running"
    else:
        state = summary["status"] if summary else "died"
    latest = beat | (summary or {})
    returns = {name: x["return_mean"] for name, x in latest.get("policies", {}).items()}
    events = read_lines(folder.events, last_bytes=2**18)
    return {
        "version": FORMAT_VERSION,
        "status": state,
        "alive": holder is not None,
        "trainer": holder,
        "reason": summary and summary.get("reason"),
        "heartbeat_age_s": age,
        "steps": latest.get("steps", 0),
        **{key: latest.get(key) for key in ("total_steps", "return_mean", "steps_per_second")},
        "success_rate": latest.get("success_rate"),
        "returns": beat.get("returns", {}) | returns,
        "settings": beat.get("settings", {}),
        "seconds_left": beat.get("seconds_left") if holder else None,
        "restarts": latest.get("restarts", 0),
        "checkpoint_steps": max(Checkpoints(folder).steps(), default=None),
        "processes": [] if summary else beat.get("processes", []),
        "faults": [e for e in events if e.get("event") in ("fault", "stall")][-_RECENT_FAULTS:],
    }


def describe(state: dict[str, Any], with_stacks: bool) -> str:
    lines = [headline(state)]
    total = f" of {state['total_steps']:,}" if state["total_steps"] else ""
    left = f", {units.duration(state['seconds_left'])} left" if state["seconds_left"] else ""
    scores = units.scores(state["return_mean"], state["returns"], state["success_rate"])
    lines.append(
        f"{state['steps']:,}{total} steps, {scores}, "
        f"{units.number(state['steps_per_second'])} steps/s{left}, {state['restarts']} restarts"
    )
    if state["status"] in ("died", "interrupted", "failed"):
        saved = state["checkpoint_steps"] or 0
        lines.append(f"Train with --resume to go on from step {saved:,}.")
    if state["processes"]:
        lines.append("" if state["status"] == "running" else "\nAt the last heartbeat:")
    for process in state["processes"]:
        pid = f" (pid {process['pid']})" if "pid" in process else ""
        seconds = f" for {units.duration(process['seconds'])}" if "seconds" in process else ""
        lines.append(f"{process['name'] + pid:<34} {process['doing']}{seconds}")
        if with_stacks and process.get("stack"):
            lines.append(stacks.render([stacks.StackFrame(*frame) for frame in process["stack"]]))
    if state["faults"]:
        lines.append("\nRecent faults:")
        lines += [f"  step {fault['steps']:,}: {fault['message']}" for fault in state["faults"]]
    return "\n".join(lines)


def headline(state: dict[str, Any]) -> str:
    heartbeat = "It wrote no heartbeat."
    if (age := state["heartbeat_age_s"]) is not None:
        heartbeat = f"Last heartbeat: {units.duration(age)} ago."
    if state["status"] == "running":
        return f"The run is alive, in {state['trainer']}."
    if state["status"] == "unresponsive":
        return f"The run is suspended or frozen, in {state['trainer']}. {heartbeat}"
    if state["status"] == "died":
        return f"The run died without saying why: it was killed, or its host went down. {heartbeat}"
    reason = f": {state['reason'].splitlines()[0]}" if state["reason"] else "."
    verb = "was interrupted" if state["status"] == "interrupted" else state["status"]
    return f"The run {verb}{reason}"

"""One start of a run, from claiming its folder to writing its summary.

The supervisor thread here does no work of its own. It hands each stage to another thread and
watches, so whichever of them gets stuck, there is always somebody left to save and say why.
"""

import math
import os
import threading
import time
from concurrent import futures
from typing import Any

from paceline.data.events import Event
from paceline.errors import InputError, RunError
from paceline.nets import runtime
from paceline.runs import console, units
from paceline.runs.background import Background
from paceline.runs.folder import FORMAT_VERSION, Claim
from paceline.runs.journal import Journal, read_lines
from paceline.runs.lock import BEAT_SECONDS
from paceline.training import interpreter
from paceline.training.control import POLL_SECONDS, Control
from paceline.training.progress import Progress
from paceline.training.recipe import Recipe
from paceline.training.roster import Roster
from paceline.training.session import Session, Threads
from paceline.training.watchdog import Watchdog
from paceline.workers import stacks

OUT_OF_TIME = "max_time"

_PATIENCE = 3.0  # Seconds that a thread gets to wind up, once the run has been told to stop.
_EVALUATION_GRACE = 5.0  # The same for the evaluations, after a signal, an error or max_time.
_LAST_WORD = 30.0  # The same for `on_end`, which often has an upload to finish.


class Run:
    def __init__(self, recipe: Recipe, claim: Claim | None, is_quiet: bool) -> None:
        self.control = Control()
        self.roster: Roster | None = None
        self.summary: dict[str, Any] = {}
        self.is_ready, self.has_ended = threading.Event(), threading.Event()
        self._recipe, self._claim, self._is_quiet = recipe, claim, is_quiet
        self._ends_at = time.monotonic() + (recipe.settings.max_time or math.inf)
        self._disk = Background("journal", self.control.fail)
        self._journal = Journal(claim.folder if claim else None, is_quiet, self._disk)
        self._threads = Threads(*(Background(name, self.control.fail) for name in Threads._fields))
        watched = (*self._threads, self._disk)
        self._watchdog = Watchdog(watched, recipe.settings, self.control, self._journal.event)
        self._session = Session(recipe, self.control, self._journal, self._threads)
        self._journal.steps = lambda: self._session.steps
        self._progress: Progress | None = None
        self._beat: futures.Future[None] | None = None
        self._beat_at = 0.0
        self._root = claim.folder.root if claim else None
        self._earlier_summary: dict[str, Any] = {}
        self._supervisor = threading.Thread(
            target=self._supervise, name="paceline-run", daemon=True
        )

    @property
    def id(self) -> str:
        return self._session.ledger.run_id

    @property
    def returns(self) -> list[dict[str, Any]]:
        """Those of earlier starts too, even if this one found nothing left to do."""
        if self._journal.returns or self._claim is None:
            return self._journal.returns
        return read_lines(self._claim.folder.metrics)

    def start(self) -> None:
        self._supervisor.start()

    def join(self, seconds: float) -> bool:
        """Whether the run has ended. Its own deadlines see to it that it will."""
        if not self.has_ended.wait(seconds):
            return False
        self._supervisor.join(1)
        return True

    def _supervise(self) -> None:
        session, threads = self._session, self._threads
        try:
            self._wait(threads.acting, threads.acting.submit("setting up", self._set_up))
            if session.loop is not None and not self.control.halt.is_set():
                self._progress = Progress(session, self._journal, self._is_quiet, self._ends_at)
                self.roster = session.roster
                self.is_ready.set()
                with interpreter.responsive():
                    self._wait(threads.acting, threads.acting.submit("training", session.loop.run))
            self._wind_up()
        except BaseException as error:
            self.control.fail(error)
        finally:
            self._beat_at = math.inf
            session.evaluation_halt.set()
            if self._claim is not None:
                disk = self._disk
                self._wait(disk, disk.submit("releasing the folder", self._leave_folder), math.inf)
            for thread in (*threads, self._disk):
                thread.close()
            session.release()
            console.flush()
            self.control.reports.put(None)
            self.has_ended.set()
            self.is_ready.set()

    def _set_up(self) -> None:
        recipe, journal, claim = self._recipe, self._journal, self._claim
        if claim is not None and not claim.folder.config.exists():
            for algorithm in (recipe.algorithm, *(x.algorithm for x in recipe.policies.values())):
                if not algorithm.is_built_in():
                    algorithm.require_storable()
            claim.folder.write_config(recipe.to_config())  # Early, so that `status` works.
        if claim is not None:
            self._earlier_summary = claim.folder.read_json(claim.folder.summary) or {}
        self._session.set_up()
        steps, roster = self._session.steps, self._session.roster
        if self._session.loop is None:
            if roster is not None and not self._session.evaluations.is_empty:
                journal.begin_at(steps)
                self._session.evaluations.submit_restored(roster)
                self._earlier_summary = {}  # Its best agent may change.
            return
        if claim is not None:
            claim.folder.write_config(recipe.to_config())
            claim.folder.summary.unlink(missing_ok=True)
            if claim.moved_aside:
                journal.say(f"The old run is now in {claim.moved_aside}.")
        journal.begin_at(steps)
        for warning in recipe.warnings:
            journal.event(Event("settings", warning))
        if recipe.from_preset:
            preset = recipe.settings.preset
            which = preset if isinstance(preset, str) else f"for {recipe.source.name}"
            message = (
                f"Using the tuned {recipe.algorithm.name} preset {which} "
                f"({', '.join(recipe.from_preset)}). --no-preset or preset=False turns it off."
            )
            journal.event(Event("preset", message, "info"))
        verb = f"Resuming from step {steps:,}:" if steps else "Training"
        place = "on a cluster" if recipe.settings.cluster else f"workers={recipe.workers}"
        where = f"on {recipe.source.name} with envs={recipe.envs}, {place}"
        message = f"{verb} {recipe.title} {'offline' if recipe.settings.offline else where}"
        if not (device := runtime.device_in_use()).startswith("cpu"):
            message += f", learning on {device}"
        message += f", into {claim.folder.path}" if claim else ""
        journal.event(Event("resume" if steps else "start", message, "info"))

    def _wind_up(self) -> None:
        """The checkpoint comes first, in case whoever stopped the run will not wait for more."""
        session, threads = self._session, self._threads
        stopped = threads.learner.submit("stopping", session.stop_learning)
        self._wait(threads.learner, stopped)
        if self._progress is not None:
            self._progress.close()
            self._progress = None
        if saved := session.save_last(stopped.done()):
            self._wait(threads.saver, saved, patience=math.inf)
            if saved.done() and (problem := saved.result()):
                self.control.fail(RunError(problem))
        self._finish_evaluations()
        self._wait(threads.saver, threads.saver.drained(), patience=math.inf)
        self._wait(threads.closer, threads.closer.submit("closing", session.close_envs), math.inf)
        self._wait(threads.callbacks, threads.callbacks.drained())
        self.roster = session.roster
        self._conclude()
        self._wait(threads.callbacks, session.callbacks.end(self.summary), _LAST_WORD)

    def _finish_evaluations(self) -> None:
        """Those that a hurried stop has no time for are in the checkpoint, for a resume to make."""
        session, control, thread = self._session, self.control, self._threads.evaluator

        def is_hurried() -> bool:
            return bool(control.signals or control.error) or time.monotonic() >= self._ends_at

        if not session.evaluations.is_empty:
            made = thread.drained()
            while not (made.done() or is_hurried() or thread in self._watchdog.stalled):
                self._wait(thread, made, patience=3 * POLL_SECONDS)
            self._wait(thread, made, _EVALUATION_GRACE)
        session.evaluation_halt.set()
        self._wait(thread, thread.drained())
        if not session.evaluations.is_empty and self._claim is not None:
            self._journal.say("Some evaluations were not finished. A resume makes them.")

    def _conclude(self) -> None:
        session, journal, claim = self._session, self._journal, self._claim
        self.summary, earlier = self._summarize(), self._earlier_summary
        if session.loop is None and session.is_complete and earlier.get("steps") == session.steps:
            if earlier["status"] == "failed":  # At its very last step.
                self.control.fail(RunError(earlier["reason"]))
                self.summary = earlier
            else:
                self.summary = earlier | {"status": "finished", "reason": self.summary["reason"]}
        if self._is_bad_input or (earlier and session.roster is None):
            return  # Nothing has happened to the run that the folder holds.
        error, message = self.control.error, last_words(self.summary, claim is not None)
        journal.event(Event(self.summary["status"], message, "record" if error else "info"))
        if error is not None:
            journal.log(f"{message}\n{error}")
        if claim is not None:
            journal.replace(claim.folder.summary, self.summary, durable=True)

    @property
    def _is_bad_input(self) -> bool:
        return isinstance(self.control.error, InputError) and not self._session.steps

    def _leave_folder(self) -> None:
        assert self._claim is not None
        self._claim.lock.release()
        if self._is_bad_input:
            self._journal.folder = None
            self._claim.undo()

    def _summarize(self) -> dict[str, Any]:
        session, ledger, control = self._session, self._session.ledger, self.control
        has_no_target = (
            session.roster.length if session.roster else self._recipe.settings.steps
        ) is None
        reason: str | None
        if control.error is not None:
            status, reason = "failed", str(control.error) or repr(control.error)
        elif (session.is_complete and not session.was_cut_short) or (
            control.reason == OUT_OF_TIME and has_no_target
        ):
            status, reason = "finished", ledger.stopped_by or None
        else:
            status, reason = "interrupted", control.reason
        totals, mean = ledger.totals(), ledger.episodes.return_mean
        roster = session.roster
        policies: dict[str, Any] = ledger.policy_figures(roster.agents if roster else ())
        for name, agent in roster.agents.items() if roster else ():
            policies[name] = {k: None if math.isnan(x) else x for k, x in policies[name].items()}
            policies[name] |= {"updates": agent.updates, "weights_sha256": agent.weights_sha256()}
            if name in session.elo:
                policies[name]["elo"] = session.elo[name]
        return {
            "version": FORMAT_VERSION,
            "run_id": ledger.run_id,
            "status": status,
            "reason": reason,
            "steps": ledger.steps,
            "updates": roster.updates if roster else 0,
            "episodes": ledger.episodes.count,
            "return_mean": None if math.isnan(mean) else mean,
            "steps_per_second": ledger.steps / totals["seconds"],
            **totals,
            "weights_sha256": roster.weights_sha256() if roster else None,
            "best": session.saver.best if session.saver else None,
            "policies": policies,
        }

    def _wait(
        self, thread: Background, job: futures.Future[Any], patience: float = _PATIENCE
    ) -> None:
        """Keep watch until `job` is done, or its thread has stalled or outstayed a halt."""
        began = time.monotonic()
        while not futures.wait([job], POLL_SECONDS).done and thread not in self._watchdog.stalled:
            now = time.monotonic()
            if now > max(began, self.control.halted_at) + patience:
                return
            if now >= self._ends_at:
                self.control.stop(OUT_OF_TIME)
            self._watchdog.check()
            if self._progress is not None:
                self._progress.refresh()
            if now >= self._beat_at + BEAT_SECONDS and (self._beat is None or self._beat.done()):
                self._beat_at = now
                self._beat = self._disk.submit("writing the heartbeat", self._write_status)

    def _write_status(self) -> None:
        claim, session = self._claim, self._session
        if claim is None or self._journal.folder is None:
            return
        if not claim.lock.beat():
            self._journal.folder = None
            raise RunError(
                f"{claim.folder.path} was removed, or taken over by another trainer while this "
                "one was suspended. This one has stopped, and writes nothing more there."
            )
        if (root := claim.folder.root) != self._root:
            self._root = root
            self._journal.event(Event("moved", f"The run folder has moved. It goes on in {root}."))
        if self.is_ready.is_set():
            session.collect_requests()
        now, progress = time.monotonic(), self._progress
        processes = [
            {"name": f"{t.name} thread", "pid": os.getpid(), "doing": t.doing.label}
            | {
                "seconds": now - t.doing.since,
                "stack": [] if t.doing.label == "idle" else t.stack(),
            }
            for t in self._threads
            if t.name != "closer" and (t.name != "callbacks" or self._recipe.settings.callbacks)
        ]
        if (owner := self.control.owner) is not None:
            stack = stacks.of_thread(owner)
            processes.append(
                {"name": "your thread", "doing": "looping over reports", "stack": stack}
            )
        for role, pool in (
            ("worker", session.ledger.pool),
            ("evaluation worker", session.evaluator.pool),
        ):
            for index, worker in enumerate(pool.activity() if pool else []):
                processes.append({"name": f"{role} {index}", **worker})
        figures = progress.figures() if progress else {"steps": session.steps}
        status = {"version": FORMAT_VERSION, "time": time.time(), **figures}
        status |= {"restarts": session.ledger.totals()["restarts"], "processes": processes}
        self._journal.replace(claim.folder.status, status, durable=False)


def last_words(summary: dict[str, Any], can_resume: bool) -> str:
    parts = [f"{summary['steps']:,} steps in {units.duration(summary['seconds'])}"]
    if summary["episodes"]:
        parts.append(f"return {units.number(summary['return_mean'])}")
    parts.append(f"{units.number(summary['steps_per_second'])} steps/s")
    if summary["restarts"]:
        parts.append(f"{summary['restarts']:,} env restarts")
    figures, reason = ", ".join(parts), summary["reason"]
    if summary["status"] == "failed":
        return f"Failed: {figures}"
    if summary["status"] == "finished":
        return f"Finished ({reason}): {figures}" if reason else f"Finished: {figures}"
    return f"Stopped ({reason}): {figures}" + (
        ". --resume goes on from here." if can_resume else ""
    )

"""One start of a run, from setting up to writing its summary.

The supervisor's thread does no work of its own. It hands each phase to another thread and watches
it. So whichever thread gets stuck, one is left to save the run and say why.
"""

import contextlib
import dataclasses
import functools
import math
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from paceline.actors.evaluator import Evaluator
from paceline.actors.factory import collector_factory
from paceline.config.run_config import RunConfig
from paceline.core import allocator
from paceline.core.events import Event
from paceline.core.files import remove_unless_in_use
from paceline.display import console
from paceline.errors import DivergedError, InputError, RunError
from paceline.nets import runtime
from paceline.replay.buffer import Buffer
from paceline.runs import commands, notebook, status
from paceline.runs.edits import EditRequests
from paceline.runs.folder import Claim
from paceline.runs.logger import Logger
from paceline.runs.saver import Saver
from paceline.runs.sinks import folder_sinks
from paceline.supervision import interpreter
from paceline.supervision.control import POLL_SECONDS, Control
from paceline.supervision.threads import WatchedThread
from paceline.training.build import Components, Restored, RunContext, build, restore
from paceline.training.counters import Counters
from paceline.training.hooks.callbacks import Callbacks
from paceline.training.hooks.checkpoint import CheckpointHook
from paceline.training.hooks.counting import CountingHook
from paceline.training.hooks.edits import Edit, EditHook, PendingEdits
from paceline.training.hooks.evaluation import EvaluationHook
from paceline.training.hooks.metrics import MetricsHook
from paceline.training.learner import Learner
from paceline.training.loop import Loop
from paceline.training.monitor import Monitor, Threads
from paceline.training.policy_map import PolicyMap
from paceline.training.progress import ProgressDisplay, log_start
from paceline.training.reports import ReportQueue
from paceline.training.summary import summarize, summary_line
from paceline.training.tracking import Trackers
from paceline.workers import stacks
from paceline.workers.faults import Supervision

# Once the run has been told to stop, the seconds that these get to finish:
_EVALUATION_GRACE = 5.0  # Only after a signal, an error or max_time. Otherwise stall_timeout.
_ON_END_GRACE = 30.0  # It often has an upload to finish.


class Training(NamedTuple):
    """A run that is ready to train."""

    parts: Components
    edits: EditHook
    checkpoints: CheckpointHook | None
    learner: Learner
    loop: Loop


class Supervisor:
    def __init__(self, config: RunConfig, claim: Claim | None, is_quiet: bool) -> None:
        settings, folder = config.settings, claim.folder if claim else None
        self.control = control = Control()
        self.reports, self.edits = ReportQueue(), PendingEdits()
        self.curve, self.summary = notebook.Curve(folder), dict[str, Any]()
        self.is_ready, self.has_ended = threading.Event(), threading.Event()
        # Setting up fills these in, as far as it gets. A finished run has no `training`.
        self.policy_map: PolicyMap | None = None
        self.training: Training | None = None
        self._evaluations: EvaluationHook | None = None

        if folder is not None:
            commands.take(folder)  # They were meant for an earlier trainer.
        allocator.keep_freed_memory()
        threads = Threads._make(WatchedThread(name, control.fail) for name in Threads._fields)
        self._threads = threads
        self._trackers = Trackers(settings.track, lambda event: self.context.logger.event(event))
        sinks = *folder_sinks(folder), self.curve, *self._trackers.sinks
        self._callbacks = Callbacks(threads.callbacks, control, self.reports, self.edits)
        logger = Logger(sinks, threads.logger, is_quiet, lambda: self.steps, self._callbacks.event)
        self._logger = logger
        supervision = Supervision(settings.limits, logger.event, logger.env_output, control.halt)
        self._evaluation_halt = threading.Event()  # Evaluation goes on for a while after a stop.
        for_evaluation = dataclasses.replace(supervision, halt=self._evaluation_halt)
        self._evaluator = Evaluator(config.eval_source, settings, threads.evaluator, for_evaluation)
        envs = collector_factory(
            config, supervision, threads.acting, lambda: control.result(self._evaluator.describe())
        )
        self.context = RunContext(
            config,
            folder,
            control,
            logger,
            envs,
            Counters(envs.pool_totals),
            threads.acting,
            threads.learner,
        )
        keep = settings.keep_checkpoints
        self._saver = Saver(folder, keep, threads.saver, logger.event) if folder else None
        self._claim, self._is_quiet, self._earlier_summary = claim, is_quiet, dict[str, Any]()
        self._requests: EditRequests | None = None
        self._monitor = Monitor(self.context, threads, self.reports, self._beat)
        self._run_on, self._wait = self._monitor.run_on, self._monitor.wait
        self._thread = threading.Thread(target=self._supervise, name="paceline-run", daemon=True)
        self.start = self._thread.start

    @property
    def steps(self) -> int:
        counters, training = self.context.counters, self.training
        return training.loop.steps if training and not counters.stopped_by else counters.steps

    def join(self, seconds: float) -> bool:
        """Whether the run has ended. Its own deadlines see to it that it will."""
        if has_ended := self.has_ended.wait(seconds):
            self._thread.join(1)
        return has_ended

    def _supervise(self) -> None:
        threads = self._threads
        try:
            self._run_on(threads.acting, "setting up", self._set_up)
            self._monitor.is_starting = False
            if (training := self.training) is not None and not self.control.halt.is_set():
                shown = self.context, training.parts, lambda: self.steps, self.curve, self._is_quiet
                self._monitor.progress = ProgressDisplay(*shown, self._monitor.ends_at)
                self.is_ready.set()
                with interpreter.responsive():
                    self._run_on(threads.acting, "training", training.loop.run)
            self._shut_down()
        except BaseException as error:
            self.control.fail(error)
        finally:
            self._evaluation_halt.set()
            self._trackers.close()
            self._run_on(threads.logger, "releasing the folder", self._release_folder, math.inf)
            for thread in threads:
                thread.close()
            self._free_buffers()
            console.flush()
            self.reports.close()
            self.has_ended.set()
            self.is_ready.set()

    # Setting up, on the acting thread

    def _set_up(self) -> None:
        run, folder = self.context, self.context.folder
        if folder is not None:
            if not folder.config.exists():  # Written early, so that `status` works.
                run.config.require_storable()
                folder.write_config(run.config.to_config())
            self._earlier_summary = folder.read_json(folder.summary) or {}
            run.counters.run_id = folder.run_id()
        if not runtime.start(threads := run.config.settings.threads, run.config.settings.device):
            run.warn(
                "threads",
                f"JAX was already running, so threads={threads} cannot apply and the result may "
                "depend on this machine's cores. Train before any other use of JAX, or set "
                f"PJRT_NPROC={threads} before Python starts.",
            )
        restored = self._restore()
        if restored is not None and self._has_no_steps_left:
            self._logger.begin(run.counters.steps)
            self._evaluation_hook(restored.policy_map, restored)  # It makes those still owed.
            return
        call_back = functools.partial(self._wait_for, self._threads.callbacks, "loading callbacks")
        call_back(lambda: self._callbacks.load(run.config.settings.callbacks))
        parts = build(run, restored, lambda agents: setattr(self, "policy_map", agents))
        if run.config.own_eval_source or run.config.settings.eval_video:  # Now, not hours from now.
            check = functools.partial(self._evaluator.check, parts.policy_map.agents)
            self._wait_for(self._threads.evaluator, "starting the evaluation env", check)
        if folder is not None:
            folder.write_config(run.config.to_config())
            remove_unless_in_use(folder.summary)
            self._requests = EditRequests(folder, run.counters.applied_requests, self._logger.event)
            self._take_requests()
        call_back(lambda: self._callbacks.start(run, parts.policy_map))
        self._trackers.open(run)
        self._logger.begin(run.counters.steps)
        log_start(run, self._claim.moved_aside if self._claim else None)
        self.training = self._assemble(parts, self._evaluation_hook(parts.policy_map, restored))

    def _restore(self) -> Restored | None:
        run, saver = self.context, self._saver
        if saver is None:
            return None
        restored = restore(run.config, saver.store, run.logger.event, run.envs.heartbeat)
        if restored is not None:
            run.counters.restore(restored.checkpoint)
            if run.counters.stopped_by not in map(" ".join, run.config.settings.stop.items()):
                run.counters.stopped_by = ""  # The resume has lifted that condition.
            self.policy_map = restored.policy_map
        return restored

    def _evaluation_hook(self, policy_map: PolicyMap, restored: Restored | None) -> EvaluationHook:
        hook = EvaluationHook(self.context, policy_map, self._evaluator, self._saver)
        if restored is not None:
            hook.restore(restored.checkpoint)
        if hook.waiting:
            self._earlier_summary = {}  # Its best agent may change.
        self._evaluations = hook
        return hook

    def _assemble(self, parts: Components, evaluations: EvaluationHook) -> Training:
        run, saver = self.context, self._saver
        edits = EditHook(run, parts.policy_map, self.edits)
        counting = CountingHook(run.counters, self._callbacks, parts.scheduler)
        metrics = MetricsHook(run, parts, evaluations, self._callbacks, saver)
        checkpoints = CheckpointHook(run, parts, evaluations, saver) if saver else None
        hooks = edits, counting, evaluations, metrics, checkpoints
        learner = Learner(run, parts, [hook for hook in hooks if hook is not None])
        loop = Loop(run, parts, learner, self.reports, parts.policy_map.steps_left)
        return Training(parts, edits, checkpoints, learner, loop)

    def _wait_for(self, thread: WatchedThread, label: str, job: Callable[[], None]) -> None:
        self._threads.acting.begin(label, is_timed=False)
        self.control.result(thread.submit(label, job))
        self._threads.acting.begin("setting up")

    # Shutting down

    @property
    def _has_no_steps_left(self) -> bool:
        counters, policy_map = self.context.counters, self.policy_map
        return policy_map is not None and bool(
            counters.stopped_by or not policy_map.steps_left(counters.policy_steps)
        )

    @property
    def _is_bad_input(self) -> bool:
        return isinstance(self.control.error, InputError) and not self.steps

    def _shut_down(self) -> None:
        """The checkpoint comes first, in case whoever stopped the run will not wait for more."""
        threads = self._threads
        if self.training is not None:
            self._save_last(self.training)
        self._finish_evaluations()
        self._wait(threads.saver, threads.saver.drained(), math.inf)
        self._run_on(threads.closer, "closing", self._close_envs, math.inf)
        self._wait(threads.callbacks, threads.callbacks.drained())
        self._write_summary()
        self._wait(threads.callbacks, self._callbacks.end(self.summary), _ON_END_GRACE)
        self._wait(threads.logger, threads.logger.drained())
        self._trackers.finish(self.context, self.summary, self.policy_map, self._monitor)

    def _save_last(self, training: Training) -> None:
        learner, checkpoints = training.learner, training.checkpoints

        def stop_learning() -> None:
            learner.is_stopped = True
            learner.abandon()
            training.edits.apply(0 if self._has_no_steps_left else math.inf)

        is_between_updates = self._run_on(self._threads.learner, "stopping", stop_learning)
        learner.is_stopped = True
        learner.was_cut_short |= not is_between_updates
        if (progress := self._monitor.progress) is not None:
            self._monitor.progress = None
            progress.close()
        if checkpoints is None or self._saver is None:
            return
        if isinstance(self.control.error, DivergedError):
            saved = self._saver.roll_back(checkpoints.first_state)
        elif is_between_updates and not learner.has_failed:
            saved = checkpoints.save()
        else:
            saved = checkpoints.save_fallback()
        if self._wait(self._threads.saver, saved, math.inf) and (problem := saved.result()):
            self.control.fail(RunError(problem))

    def _finish_evaluations(self) -> None:
        """Those that a hurried stop has no time for are in the checkpoint, for a resume to make."""
        control, thread, hook = self.control, self._threads.evaluator, self._evaluations

        def can_wait() -> bool:
            timeout = self.context.config.settings.stall_timeout
            is_late = time.monotonic() >= min(self._monitor.ends_at, control.halted_at + timeout)
            return not (control.is_hurried or is_late or thread in self._monitor.watchdog.stalled)

        if hook is not None and hook.waiting:
            made = thread.drained()
            if control.halt.is_set():
                self._logger.info(f"Finishing the evaluations that wait: {len(hook.waiting)}.")
            while can_wait() and not self._wait(thread, made, 3 * POLL_SECONDS):
                pass
            self._wait(thread, made, _EVALUATION_GRACE)
        self._evaluation_halt.set()
        self._wait(thread, thread.drained())
        if hook is not None and hook.waiting and self._claim is not None:
            self._logger.info("Some evaluations were not finished. A resume makes them.")
        if hook is not None:
            self._callbacks.evaluations(hook.take_made())

    def _close_envs(self) -> None:
        self._threads.closer.begin("closing the envs", is_timed=False)
        is_hurried = self.control.signals > 0
        try:
            self.context.envs.close(is_hurried)
        finally:
            self._evaluator.close(is_hurried)

    def _write_summary(self) -> None:
        training, earlier = self.training, self._earlier_summary
        was_cut_short = training and training.learner.was_cut_short
        owes_evaluations = self._evaluations and self._evaluations.waiting
        is_finished = self._has_no_steps_left and not (was_cut_short or owes_evaluations)
        elo = training.parts.scheduler.elo if training else {}
        best = self._saver.best if self._saver else None
        self.summary = summarize(self.context, self.policy_map, is_finished, elo, best)
        if training is None and is_finished and earlier.get("steps") == self.steps:
            if earlier["status"] == "failed":  # At its very last step.
                self.control.fail(RunError(earlier["reason"]))
                self.summary = earlier
            else:
                self.summary = earlier | {"status": "finished", "reason": self.summary["reason"]}
        if self._is_bad_input or (earlier and self.policy_map is None):
            return  # Nothing has happened to the run that the folder holds.
        error, line = self.control.error, summary_line(self.summary, self._claim is not None)
        self._logger.event(Event(self.summary["status"], line, "record" if error else "info"))
        if error is not None:
            self._logger.log(f"{line}\n{error}")
        self._logger.summary(self.summary)

    def _release_folder(self) -> None:
        self._logger.close()
        claim, self._claim = self._claim, None  # Which also ends the heartbeats.
        if claim is not None:
            claim.lock.release()
            if self._is_bad_input:
                claim.undo()

    def _free_buffers(self) -> None:
        """Now, rather than whenever the garbage collector finds the cycle that holds them."""
        for learner in self.training.parts.learners.values() if self.training else ():
            learner.buffer = Buffer(1)
        allocator.return_freed_memory()

    # The heartbeat, on the logger's thread

    def _beat(self) -> None:
        if self._claim is None:
            return
        hidden = {"closer", "logger"} | (set() if self._callbacks.are_in_use else {"callbacks"})
        processes = [thread.describe() for thread in self._threads if thread.name not in hidden]
        if (caller := self.reports.caller) is not None:
            entry = {"name": "your thread", "doing": "looping over reports"}
            processes.append({**entry, "stack": stacks.of_thread(caller)})
        pools = {"worker": self.context.envs.pool, "evaluation worker": self._evaluator.pool}
        if (goal_env := self.context.envs.goal_env) is not None:
            pools["goal worker"] = goal_env.pool
        for role, pool in pools.items():
            workers = enumerate(pool.activity() if pool else [])
            processes += [{"name": f"{role} {index}", **worker} for index, worker in workers]
        progress, restarts = self._monitor.progress, self.context.counters.totals()["restarts"]
        fields = progress.status_fields() if progress else {"steps": self.steps}
        fields |= {"time": time.time(), "restarts": restarts, "processes": processes}
        status.write_heartbeat(self._claim, self._logger, fields)
        if self.is_ready.is_set():
            self._take_requests()
        asked = commands.take(self._claim.folder)
        if "stop" in asked:
            self.control.stop(commands.STOP_REASON)
        if "save" in asked and self.training is not None and self.training.checkpoints is not None:
            self.training.checkpoints.is_requested = True

    def _take_requests(self) -> None:
        """Look for edits from `paceline set`."""
        if self._requests is not None and self.policy_map is not None:
            with contextlib.suppress(OSError):
                for name, settings in self._requests.take(self.policy_map.check_edit).items():
                    self.edits.add(Edit(settings, request=name))

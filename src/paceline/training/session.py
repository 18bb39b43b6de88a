"""Puts the parts of a run together, new or from its last checkpoint."""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import NamedTuple

from paceline.data import archive
from paceline.data.archive import Archive
from paceline.data.buffer import Buffer
from paceline.data.events import Event
from paceline.data.specs import Spec
from paceline.errors import DivergedError, InputError
from paceline.nets import runtime
from paceline.runs.background import Background
from paceline.runs.checkpoints import Checkpoints
from paceline.runs.edits import Mailbox
from paceline.runs.journal import Journal
from paceline.training import preparation
from paceline.training.bookkeeper import Bookkeeper
from paceline.training.callbacks import Callbacks, RunHandle
from paceline.training.control import Control
from paceline.training.director import Director
from paceline.training.evaluation import Evaluator
from paceline.training.evaluation_queue import EvaluationQueue
from paceline.training.feed import Feed
from paceline.training.lane import Lane
from paceline.training.learner import Learner
from paceline.training.ledger import Ledger
from paceline.training.loop import Loop
from paceline.training.recipe import Recipe
from paceline.training.roster import Roster, cast
from paceline.training.saver import Saver
from paceline.workers import system
from paceline.workers.exchange import Description
from paceline.workers.faults import Halted, Supervision


class Threads(NamedTuple):
    acting: Background
    learner: Background
    evaluator: Background
    saver: Background
    callbacks: Background
    closer: Background


class Session:
    """`set_up` runs on the acting thread."""

    def __init__(
        self, recipe: Recipe, control: Control, journal: Journal, threads: Threads
    ) -> None:
        self.recipe, self._settings = recipe, recipe.settings
        self._control, self._journal, self._threads = control, journal, threads
        self._store = Checkpoints(journal.folder) if journal.folder else None
        self.saver = (
            Saver(self._store, self._settings, threads.saver, journal) if self._store else None
        )
        self.ledger = Ledger()
        self._supervision = Supervision(
            self._settings.limits, journal.event, journal.env_output, control.halt
        )
        self.evaluation_halt = threading.Event()
        """Evaluation may go on for a while after the run has stopped."""
        watch = dataclasses.replace(self._supervision, halt=self.evaluation_halt)
        self.evaluator = Evaluator(recipe.source, self._settings, threads.evaluator, watch)
        self.evaluations = EvaluationQueue(
            self._settings, self.evaluator, threads.evaluator, journal, self.saver
        )
        self._director = Director(self._settings, journal.event)
        self.callbacks = Callbacks(threads.callbacks, control)
        self._mailbox: Mailbox | None = None
        self._feed = Feed(recipe, self.ledger, self._supervision, threads.acting)
        self.roster: Roster | None = None
        self.learner: Learner | None = None
        self.loop: Loop | None = None
        """None until the run is ready, and for good if it has nothing left to do."""

    @property
    def steps(self) -> int:
        return self.loop.steps if self.loop and not self.ledger.stopped_by else self.ledger.steps

    @property
    def is_complete(self) -> bool:
        if self.roster is None:
            return False
        return bool(self.ledger.stopped_by) or not self.roster.steps_left(self.ledger.policy_steps)

    @property
    def was_cut_short(self) -> bool:
        """Whether a stop left updates or evaluations undone."""
        return not self.evaluations.is_empty or bool(self.learner and self.learner.was_cut_short)

    @property
    def elo(self) -> dict[str, float]:
        return self._director.league.elo if self._director.league else {}

    def set_up(self) -> None:
        if not runtime.start(self._settings.threads, self._settings.device):
            self._warn(
                "threads",
                f"JAX was already running, so threads={self._settings.threads} cannot apply and "
                "the result may depend on this machine's cores. Train before any other use of JAX, "
                f"or set PJRT_NPROC={self._settings.threads} before Python starts.",
            )
        if (folder := self._journal.folder) is not None:
            self.ledger.run_id = folder.run_id()
        buffers = self._resume() or {}
        if self.is_complete:
            return
        self._on_callback_thread(lambda: self.callbacks.load(self._settings.callbacks))
        description = self._describe()
        roster = self.roster = self._cast(description.specs)
        for agent in roster.agents.values() if folder else ():
            archive.checked(agent.arrays())
        self._director.begin(roster, description, self.ledger.policy_steps)
        for name, agent in roster.learning.items():
            buffers[name] = self._feed.furnish(name, agent, buffers.get(name))
        timings = self._compile(roster, description.specs)
        lanes = {name: Lane(x, buffers[name], timings[name]) for name, x in roster.learning.items()}
        if folder is not None:
            self._mailbox = Mailbox(folder, self.ledger.edits, self._journal.event)
            self.collect_requests()
        facts = self.ledger.run_id, folder.path if folder else None, self.recipe.to_config()
        handle = RunHandle(*facts, self.steps, roster.agents, roster.check_edit, self._control)
        self._on_callback_thread(lambda: self.callbacks.start(handle))
        self._assemble(roster, lanes)

    def collect_requests(self) -> None:
        """Look for edits from other processes."""
        if self._mailbox is not None and self.roster is not None:
            with contextlib.suppress(OSError):
                self._control.requests.extend(self._mailbox.take(self.roster.check_edit))

    def time_spent(self) -> dict[str, float]:
        """Seconds so far. Learning overlaps the other three."""
        assert self.learner is not None
        waits = {"waiting": self._pacer.seconds_waited, "learning": self.learner.seconds}
        return self._collector.seconds | waits

    def stop_learning(self) -> None:
        """On the learner's thread, after its last job."""
        if self.learner is not None and self.loop is not None:
            self.learner.has_finished = True
            self.learner.abandon()
            self._bookkeeper.apply({} if self.is_complete else self._control.unapplied_edits())

    def save_last(self, has_stopped: bool) -> Future[str | None] | None:
        """`has_stopped` says whether `stop_learning` has returned."""
        if self.learner is None or self.loop is None or self.saver is None:
            return None
        self.learner.has_finished = True
        if isinstance(self._control.error, DivergedError):
            return self._bookkeeper.roll_back()
        if has_stopped and not self.learner.has_failed:
            return self._bookkeeper.save()
        self.learner.was_cut_short = True
        return self._bookkeeper.save_earlier()

    def close_envs(self) -> None:
        self._threads.closer.begin("closing the envs", is_timed=False)
        is_hurried = self._control.signals > 0
        try:
            if self.ledger.pool is not None:
                self.ledger.pool.close(is_hurried)
        finally:
            self.evaluator.close(is_hurried)

    def release(self) -> None:
        """Free the buffer now, rather than whenever the garbage collector finds this cycle."""
        for lane in self.learner.lanes.values() if self.learner else ():
            lane.buffer = Buffer(1)
        system.return_freed_memory()

    def _resume(self) -> dict[str, Buffer] | None:
        if self._store is None:
            return None
        try:
            return self._store.newest_sound(self._restore, self._warn_of_damage)
        except InputError:
            # Checkpoints share their replay blocks, so one bad block can spoil them all.
            state = self._store.newest_sound(lambda state: state, lambda text: None)
            if state is None or not state.header.pop("replay", None):
                raise
        buffers = self._restore(state)
        self._warn_of_damage("The saved replay is damaged. It is left out, and will fill again.")
        return buffers

    def _restore(self, state: Archive) -> dict[str, Buffer]:
        assert self._store is not None
        roster, buffers = Roster.restored(self.recipe, state), {}
        steps = state.header["run"]["steps"]
        if roster.steps_left(state.header["run"]["policy_steps"]):
            for name, agent in () if self._settings.offline else roster.learning.items():
                buffers[name] = preparation.buffer_for(agent, self.recipe)
                blank = preparation.blank_segment(agent.spec, agent.memory)
                self._store.restore_buffer(
                    state, name, buffers[name], blank, self._feed.sign_of_life
                )
            self._store.set_aside_after(steps)
        self.roster = roster
        self.ledger.restore(state.header["run"])
        if self.ledger.stopped_by not in map(" ".join, self._settings.stop.items()):
            self.ledger.stopped_by = ""  # The condition has been lifted.
        self._director.restore(state)
        self.evaluations.restore(state)
        return buffers

    def _on_callback_thread(self, job: Callable[[], None]) -> None:
        self._threads.acting.begin("waiting for a callback", is_timed=False)
        self._control.result(self._threads.callbacks.submit("loading callbacks", job))
        self._threads.acting.begin("setting up")

    def _describe(self) -> Description:
        """Offline the only env is evaluation's, if there is even that."""
        if not self._settings.offline:
            return self._feed.start_envs(self._director.curriculum.samplers)
        if not self.recipe.source.name:
            return self._feed.describe_recordings(self.roster)
        self._threads.acting.begin("starting the envs", is_timed=False)
        started = self._threads.evaluator.submit("starting", self.evaluator.started_pool)
        return self._control.result(started).description

    def _cast(self, specs: Mapping[str, Spec]) -> Roster:
        self._threads.acting.begin("building the agent")
        if self.roster is None:
            return Roster.new(self.recipe, specs, lambda text: self._warn("policies", text))
        if list(cast(self.roster.agents, specs).values()) != list(specs):
            raise InputError(
                f"The env's policies are now {', '.join(specs)}. Use the run's own env."
            )
        return self.roster

    def _compile(self, roster: Roster, specs: Mapping[str, Spec]) -> dict[str, float]:
        """Returns each learning policy's seconds for a gradient step."""
        self._threads.acting.begin("compiling")
        twins = {name: agent.twin() for name, agent in roster.learning.items()}
        draws = self._journal.folder is not None
        timings = self._threads.learner.submit(
            "compiling",
            lambda: {k: preparation.rehearse_learning(x, draws) for k, x in twins.items()},
        )
        policies = {name: agent.policy() for name, agent in roster.agents.items()}
        for name, acting in self._director.lineup(policies).policies.items():
            sizes = specs[name], roster.agents[name].memory
            if not (self._settings.offline or self._settings.cluster):
                preparation.rehearse_acting(acting, *sizes, self.recipe.envs, deterministic=False)
            if self._settings.eval_every:
                preparation.rehearse_acting(policies[name], *sizes, 1, deterministic=True)
        self._threads.acting.begin("waiting for the learner", is_timed=False)
        seconds = self._control.result(timings)
        if self._control.halt.is_set():
            raise Halted
        return seconds

    def _assemble(self, roster: Roster, lanes: dict[str, Lane]) -> None:
        settings, threads, control = self._settings, self._threads, self._control
        for agent in roster.learning.values():
            if agent.cadence.warmup_steps >= (roster.length or math.inf):
                self._warn(
                    "warmup",
                    f"The run ends at step {roster.length:,}, before warmup_steps="
                    f"{agent.cadence.warmup_steps:,} is over, so nothing will be learned.",
                )
        self.learner = Learner(
            roster, lanes, self._director.lineup, threads.learner, control, settings.pace
        )
        self._collector = self._feed.collector(roster, self.learner.latest.lineup)
        counts = self.ledger.policy_steps
        loop = Loop(
            settings,
            counts,
            roster.steps_left,
            self._collector,
            self.learner,
            control,
            threads.acting,
        )
        self._pacer = loop.pacer
        self.evaluations.submit_restored(roster)
        self._bookkeeper = Bookkeeper(
            settings,
            self.learner,
            self.ledger,
            control=control,
            journal=self._journal,
            director=self._director,
            saver=self.saver,
            evaluations=self.evaluations,
            thread=threads.learner,
            time_spent=self.time_spent,
            callbacks=self.callbacks,
        )
        self.learner.before_each = self._bookkeeper.before
        self.learner.after_each = self._bookkeeper.after
        self.loop = loop

    def _warn(self, kind: str, message: str) -> None:
        self._journal.event(Event(kind, message))

    def _warn_of_damage(self, message: str) -> None:
        self._warn("damaged_checkpoint", message)

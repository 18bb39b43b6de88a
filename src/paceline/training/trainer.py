"""`Trainer` and `train`: the public face of a run."""

import contextlib
import queue
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from paceline.data.agent import Agent
from paceline.errors import InputError, RunError
from paceline.runs import notebook
from paceline.runs.folder import Claim, RunFolder, StrPath
from paceline.settings.base import SettingError
from paceline.training import interpreter, signals
from paceline.training.control import POLL_SECONDS, Report
from paceline.training.recipe import Algo, Recipe
from paceline.training.resolving import resolve
from paceline.training.roster import Roster, only
from paceline.training.run import Run, last_words

_ABANDONED_SECONDS = 120


@dataclass(frozen=True)
class Result:
    agents: dict[str, Agent]
    """By policy."""
    summary: dict[str, Any]
    """The same as summary.json."""
    out: Path | None
    _recipe: Recipe = field(repr=False)
    """For `evaluate`."""
    _returns: notebook.Records = field(repr=False)

    @property
    def agent(self) -> Agent:
        """Of a run with one policy."""
        return only(self.agents)

    def _repr_html_(self) -> str:
        title = f"{self._recipe.title} on {self._recipe.source.name or 'recordings'}"
        return notebook.card(f"{title}. {last_words(self.summary, bool(self.out))}", self._returns)


class Trainer:
    """A run to loop over. Each pass of the loop gets a `Report`, at fixed step counts.

    While the loop's body runs, training goes on for one more report and then waits. A trainer
    that is closed, or simply dropped, saves and ends its processes.

    Args:
        env: A Gymnasium id, "module:callable", "path/file.py:callable", or any callable or env.
        algo: Such as `PPO(lr=1e-3)` or "sac", or a dict of them by policy. The default is PPO.
        out: The run folder. Without one, nothing is written.
        resume: Continue the run in `out`, if there is one.
        force: Move the run in `out` aside.
        config: A YAML file of settings, such as another run's config.yaml.
        progress: Whether to print progress. Warnings are always printed.
        **settings: `steps`, `seed`, `envs`, `pace`, `callbacks` and the rest of docs/settings.md.
    """

    def __init__(
        self,
        env: Any = None,
        algo: Algo = None,
        *,
        out: StrPath | None = None,
        resume: bool = False,
        force: bool = False,
        config: StrPath | None = None,
        progress: bool = True,
        **settings: Any,
    ) -> None:
        if (resume or force) and out is None:
            raise InputError(f"--{'resume' if resume else 'force'} needs --out, the run's folder.")
        interpreter.collect_earlier_runs()
        folder = None if out is None else RunFolder(out)
        stored = folder.read_config() if folder and resume and folder.config.exists() else None
        try:
            recipe = resolve(env, algo, settings, config, stored)
        except SettingError:
            if not (stored and folder and folder.is_unstarted()):
                raise
            recipe = resolve(env, algo, settings, config)  # The user has corrected the command.
        self._folder, self._recipe = folder, recipe
        self._run = Run(recipe, Claim(folder, resume, force) if folder else None, not progress)
        self._owes_go_ahead, self._is_exhausted = True, False
        self._finalizer = weakref.finalize(self, _abandon, self._run)
        with signals.stopping(self._run.control), self._closing_on_error():
            self._run.start()
            while not self._run.is_ready.wait(POLL_SECONDS):
                pass
            if self._run.has_ended.is_set():
                self._raise_outcome()

    @property
    def out(self) -> Path | None:
        """The run folder, which is followed if it is renamed."""
        return self._folder.path if self._folder else None

    @property
    def agents(self) -> dict[str, Agent]:
        """By policy. While the run goes on, these are the very agents that are learning."""
        return dict(self._roster.agents)

    @property
    def agent(self) -> Agent:
        """Of a run with one policy."""
        return only(self.agents)

    def snapshot(self) -> dict[str, Agent]:
        """By policy: copies of the agents as they were at the latest report, which stay so."""
        roster = self._roster
        return roster.copies(self._run.control.reported_state or roster.to_archive())

    @property
    def _roster(self) -> Roster:
        if self._run.roster is None:
            raise RunError("The run stopped before its env had started, so there is no agent.")
        return self._run.roster

    @property
    def run_id(self) -> str:
        """The same after every resume."""
        return self._run.id

    @property
    def summary(self) -> dict[str, Any]:
        """Empty until the run has ended or been closed."""
        return self._run.summary

    def set(self, /, **settings: Any) -> None:
        """Change live settings, such as `lr`, from the next report's step count on.

        A key such as "red.lr" is for that policy alone.
        """
        if self._is_exhausted:
            raise InputError("This run has ended, so its settings can no longer change.")
        self._roster.check_edit(settings)  # Refused here, if at all, not on another thread.
        self._run.control.edits |= settings

    def __iter__(self) -> Iterator[Report]:
        with signals.stopping(self._run.control):
            while True:
                with self._closing_on_error():
                    report = self._next_report()
                if report is None:
                    break
                yield report
        self.close()
        self._raise_outcome()

    def close(self) -> None:
        """Save and stop, if the run has not ended by itself."""
        self._finalizer.detach()
        self._is_exhausted, control = True, self._run.control
        if not self._run.has_ended.is_set():
            control.stop("closed")
        with signals.stopping(control):
            try:
                self._wait_for_end()
            except (KeyboardInterrupt, SystemExit):
                self._wait_for_end()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        had_seen_outcome = self._is_exhausted
        self.close()
        if error is None and not had_seen_outcome:
            self._raise_outcome()

    def _next_report(self) -> Report | None:
        if self._owes_go_ahead:
            self._owes_go_ahead = False
            self._run.control.go_ahead()
        while not self._is_exhausted:
            with contextlib.suppress(queue.Empty):
                report = self._run.control.receive()
                self._owes_go_ahead = True
                return report
        return None

    def _wait_for_end(self) -> None:
        while self._run.control.signals < 2 and not self._run.join(POLL_SECONDS):
            pass

    def _raise_outcome(self) -> None:
        control = self._run.control
        if (
            error := signals.exception_for(control.reason) or control.error or control.exit
        ) is not None:
            raise error

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise


def train(env: Any = None, algo: Algo = None, **options: Any) -> Result:
    """Train to the end. The arguments are `Trainer`'s."""
    with Trainer(env, algo, **options) as trainer:
        for _ in trainer:
            pass
    return Result(
        trainer.agents, trainer.summary, trainer.out, trainer._recipe, trainer._run.returns
    )


def _abandon(run: Run) -> None:
    run.control.stop("closed")
    # The garbage collector may call this on any thread, and the run cannot wait for itself.
    if not threading.current_thread().name.startswith("paceline"):
        run.join(_ABANDONED_SECONDS)

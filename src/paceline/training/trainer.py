"""`Trainer` and `train`: the public interface of a run."""

import contextlib
import queue
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from paceline.agents.agent import Agent
from paceline.config.resolving import resolve
from paceline.config.run_config import Algo, RunConfig
from paceline.errors import InputError, RunError, require_extra
from paceline.runs import notebook
from paceline.runs.folder import Claim, RunFolder, StrPath
from paceline.settings.base import SettingError
from paceline.supervision import interpreter, signals
from paceline.supervision.control import POLL_SECONDS
from paceline.training.hooks.edits import Edit
from paceline.training.policy_map import PolicyMap, only
from paceline.training.reports import Report
from paceline.training.summary import summary_line
from paceline.training.supervisor import Supervisor

_ABANDONED_SECONDS = 120


@dataclass(frozen=True)
class Result:
    agents: dict[str, Agent]
    """By policy."""
    summary: dict[str, Any]
    """The same as summary.json."""
    out: Path | None
    _config: RunConfig = field(repr=False)
    """For `evaluate`."""
    _returns: notebook.Records = field(repr=False)

    @property
    def agent(self) -> Agent:
        """Of a run with one policy."""
        return only(self.agents)

    def _repr_html_(self) -> str:
        title = f"{self._config.title} on {self._config.source.name or 'recordings'}"
        outcome = summary_line(self.summary, can_resume=bool(self.out))
        return notebook.card(f"{title}. {outcome}", self._returns)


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
            raise InputError(f"--{'resume' if resume else 'force'} needs --out DIR, the folder.")
        interpreter.collect_earlier_runs()
        folder = None if out is None else RunFolder(out)
        stored = folder.read_config() if folder and resume and folder.config.exists() else None
        try:
            resolved = resolve(env, algo, settings, config, stored)
        except SettingError:
            if not (stored and folder and folder.is_unstarted()):
                raise
            resolved = resolve(env, algo, settings, config)  # The user has corrected the command.
        _require_workable(resolved, has_folder=folder is not None)
        self._folder, self._config = folder, resolved
        claim = Claim(folder, resume, force) if folder else None
        self._run = Supervisor(resolved, claim, is_quiet=not progress)
        self._must_acknowledge, self._is_exhausted = True, False
        self._finalizer = weakref.finalize(self, _abandon, self._run)
        with signals.stopping(self._run.control), self._closing_on_error():
            self._run.start()
            while not self._run.is_ready.wait(POLL_SECONDS):
                pass
            if self._run.has_ended.is_set():
                signals.raise_outcome(self._run.control)

    @property
    def out(self) -> Path | None:
        """The run folder, which is followed if it is renamed."""
        return self._folder.path if self._folder else None

    @property
    def agents(self) -> dict[str, Agent]:
        """By policy. While the run goes on, these are the very agents that are learning."""
        return dict(self._policy_map.agents)

    @property
    def agent(self) -> Agent:
        """Of a run with one policy."""
        return only(self.agents)

    def snapshot(self) -> dict[str, Agent]:
        """By policy: copies of the agents as they were at the latest report, which stay so."""
        policy_map = self._policy_map
        return policy_map.copies(self._run.reports.received_state or policy_map.to_archive())

    @property
    def _policy_map(self) -> PolicyMap:
        if self._run.policy_map is None:
            raise RunError("The run stopped before its env had started, so there is no agent.")
        return self._run.policy_map

    @property
    def run_id(self) -> str:
        """The same after every resume."""
        return self._run.context.counters.run_id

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
        self._policy_map.check_edit(settings)  # Refused here, if at all, not on another thread.
        self._run.edits.add(Edit(settings, self._run.reports.acknowledgements))

    def __iter__(self) -> Iterator[Report]:
        with signals.stopping(self._run.control):
            while True:
                with self._closing_on_error():
                    report = self._next_report()
                if report is None:
                    break
                yield report
        self.close()
        signals.raise_outcome(self._run.control)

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
        self._run.control.has_caller_failed |= error is not None
        self.close()
        if error is None and not had_seen_outcome:
            signals.raise_outcome(self._run.control)

    def _next_report(self) -> Report | None:
        if self._must_acknowledge:
            self._must_acknowledge = False
            self._run.reports.acknowledge()
        while not self._is_exhausted:
            with contextlib.suppress(queue.Empty):
                report = self._run.reports.receive()
                self._must_acknowledge = True
                return report
        return None

    def _wait_for_end(self) -> None:
        while self._run.control.signals < 2 and not self._run.join(POLL_SECONDS):
            pass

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
        run_to_end(trainer)
    returns = trainer._run.curve.records
    return Result(trainer.agents, trainer.summary, trainer.out, trainer._config, returns)


def run_to_end(trainer: Trainer) -> None:
    """Nobody reads its reports, so they need not wait for evaluations."""
    trainer._run.reports.has_reader = False
    for _ in trainer:
        pass


def _require_workable(config: RunConfig, has_folder: bool) -> None:
    """Checked before the folder is claimed, so that a refusal leaves nothing behind."""
    for tracker in config.settings.track:
        require_extra(tracker, tracker)
    if config.settings.env_params:
        config.eval_source.require_env_params()
    if kind := config.settings.eval_video:
        from paceline.runs.video import require_encoder

        if refusal := config.eval_source.capabilities.video_refusal:
            raise SettingError(refusal, "eval_video")
        require_encoder(f".{kind}")
        if not has_folder:
            raise SettingError("eval_video writes into the run folder. Give out.", "eval_video")


def _abandon(run: Supervisor) -> None:
    run.control.stop("closed")
    # The garbage collector may call this on any thread, and the run cannot wait for itself.
    if not threading.current_thread().name.startswith("paceline"):
        run.join(_ABANDONED_SECONDS)

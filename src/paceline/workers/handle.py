"""The trainer's side of one worker: it watches each call, and replaces what fails.

Nothing here blocks for long. The pool calls `read` when a reply has come and `supervise` as time
passes, so a worker that is stuck or restarting holds up no other.
"""

import contextlib
import selectors
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from paceline.core import seeds
from paceline.core.metrics import MetricAccumulator
from paceline.core.rows import Records
from paceline.errors import EnvQuit, InputError, RunError
from paceline.worker_rollouts.actor import RolloutBuffer, RolloutChunk
from paceline.workers import stacks, system
from paceline.workers.env_server import Reply
from paceline.workers.faults import ContractError, Fault, Halted, Supervision
from paceline.workers.heartbeat import NO_ENV, Call, CurrentCall
from paceline.workers.process import STOPPED_EXIT_CODE
from paceline.workers.retries import Retries
from paceline.workers.runners import Runner
from paceline.workers.transport import EnvDescription, lost_rows, map_rows

_CLOSING_TIME = 0.5
_STOPPED = STOPPED_EXIT_CODE, -system.STOP_SIGNAL


@dataclass
class Shared:
    """What the workers of one pool have in common."""

    seed: int
    supervision: Supervision
    launch: Callable[[range], Runner]
    selector: selectors.BaseSelector
    info: MetricAccumulator
    description: EnvDescription | None = None
    restarts: int = 0
    resets: int = 0
    letters: dict[int, bytes] = field(default_factory=dict)
    """The latest from each env."""
    logs: list[RolloutChunk] = field(default_factory=list)
    notice: bytes | None = None
    """The letter that every env should have had, whenever it started."""


class WorkerHandle:
    def __init__(self, envs: range, shared: Shared) -> None:
        self.envs, self._shared = envs, shared
        watch = shared.supervision
        self._limits, self._notify, self._halt = watch.limits, watch.notify, watch.halt
        self.runner: Runner | None = None
        self._rows: dict[str, Records] = {}  # In shared memory.
        self._rollout_buffer: RolloutBuffer | None = None
        self._answer: dict[str, list[bytes]] = {}  # Rows that the pool has yet to take.
        self._is_asked = self._has_stepped = False
        self.longest_wait = 0.0
        self.owed = 0
        """Rounds of its stint that a fault or a slow step has left unplayed."""
        self._starts: Counter[int] = Counter()
        self._down: dict[int, int] = {env: self._next_seed(env) for env in envs}
        self._retries = Retries(self._limits.retry_time)
        self._pulse: CurrentCall | None = None
        self._notice = shared.notice
        self._waited = 0.0  # On the call in `_pulse`.
        self._kill_at: float | None = None
        self._proceed()

    @property
    def is_ready(self) -> bool:
        """Whether every env has answered, and waits for actions."""
        return not self._is_asked and not self._down

    @property
    def is_in_close(self) -> bool:
        return self.runner is not None and self.runner.heartbeat.pulse().call == Call.CLOSE

    def take_rows(self) -> dict[str, list[bytes]]:
        answer, self._answer = self._answer, {}
        return answer

    def step(
        self, actions: dict[str, bytes], letters: dict[int, bytes], stint: bytes, rounds: int
    ) -> None:
        """`rounds` more are to follow by `stint`, unless it is catching up on an earlier one."""
        self.owed = self.owed - 1 if self.owed else rounds
        assert self.runner is not None
        if self._has_stepped:
            self.longest_wait = max(self.longest_wait, self.runner.heartbeat.seconds_in_call())
        self._has_stepped = True
        if self._notice is not self._shared.notice:
            letters = self._notices(self.envs) | letters
            self._notice = self._shared.notice
        self._ask(("step", actions, letters, *((stint, self.owed) if self.owed else ())))

    def reset(self, seeds: dict[int, int]) -> None:
        self._answer, self._down = {}, dict(seeds)
        self._proceed()

    def read(self) -> None:
        """Take the reply that has arrived, or find out why the worker hung up."""
        assert self.runner is not None
        try:
            message = self.runner.channel.receive()
        except OSError:
            self._on_death()
        else:
            self._is_asked = False
            if message is not None:
                self._accept(Reply(*message))
        self._proceed()

    def supervise(self, elapsed: float) -> None:
        if self.runner is not None and self._kill_at is not None:
            if time.monotonic() >= self._kill_at or not self.runner.is_alive():
                self.release()
        elif self.runner is not None and self._is_asked:
            if not self.runner.is_alive():  # A child of the env may be holding the socket open.
                self._on_death()
            elif hang := self._watch(elapsed):
                self._on_hang(hang)
        self._proceed()

    def hang_up(self) -> None:
        """Begin to close."""
        if self.runner is not None:
            self._stop_listening()
            self.runner.note_children()
            self.runner.channel.close()
            if self._is_asked:
                self.runner.interrupt()

    def is_closing(self, elapsed: float) -> bool:
        """After `hang_up`: whether it is worth waiting for."""
        if self.runner is None:
            return False
        if not self.runner.is_alive():
            pulse, (code, stack) = self.runner.heartbeat.pulse(), self.runner.autopsy()
            if pulse.call == Call.CLOSE and code and code not in _STOPPED:
                detail = f"the process {system.describe_exit(code)}"
                self._notify(Fault("crash", pulse.env, pulse.call, detail, stack).event())
            self.release()
            return False
        if hang := self._watch(elapsed):
            self._notify(hang.event("It is left unclosed."))
            self.release()
        return hang is None

    def release(self) -> None:
        if self.runner is not None:
            self._stop_listening()
            self._read_log()
            runner, self.runner, self._rollout_buffer = self.runner, None, None
            self._rows, self._kill_at, self._is_asked = {}, None, False
            runner.release()

    def _proceed(self) -> None:
        """Start the envs that are down, once there is a worker and the pause is over."""
        if not self._down or self._is_asked or self._kill_at is not None:
            return
        if time.monotonic() < self._retries.not_before:
            return
        if self.runner is None:
            self.runner, self._is_asked = self._shared.launch(self.envs), True
            self._shared.selector.register(self.runner.channel, selectors.EVENT_READ, self)
        else:
            starting, self._down = self._down, {}
            self._ask(("start", starting, self._notices(starting)))

    def _notices(self, envs: Iterable[int]) -> dict[int, bytes]:
        return {} if self._shared.notice is None else dict.fromkeys(envs, self._shared.notice)

    def _ask(self, request: Any) -> None:
        assert self.runner is not None
        self._is_asked, self._pulse = True, None
        try:
            self.runner.channel.send(request)
        except OSError:
            return  # Its death is noticed when the reply is due.

    def _accept(self, reply: Reply) -> None:
        assert self.runner is not None
        if reply.description is not None:
            if self._shared.description not in (None, reply.description):
                raise InputError(
                    "The env's copies have different spaces. Give every copy the same."
                )
            self._shared.description = reply.description
            self._rows = map_rows(self.runner.rows_file, reply.description.specs, len(self.envs))
            self._rollout_buffer = RolloutBuffer(self.runner.rows_file)
            self._retries.forgive(NO_ENV)
            self.runner.note_children()
        self._read_log()
        for behaviour, count in reply.counts.items():
            self._answer.setdefault(behaviour, []).append(self._rows[behaviour][:count].tobytes())
        if reply.info:
            self._shared.info.merge(reply.info)
        self._shared.resets += reply.resets
        self._shared.letters |= reply.letters
        for fault in reply.faults:
            if fault.kind == "quit":
                raise EnvQuit(fault.detail)
            if fault.kind != "non_finite" and self.runner.note_children():
                self._replace(fault)  # Only this is sure to end the simulator that it had started.
                return
            action = "reset" if fault.kind == "non_finite" else "replaced"
            self._on_fault(fault, [fault.env], f"The episode is cut and the env is {action}.")

    def _read_log(self) -> None:
        if self._rollout_buffer is not None and (
            log := self._rollout_buffer.take(self.envs, self.owed)
        ):
            self._shared.logs.append(log)
            self.owed -= log.rounds

    def _watch(self, elapsed: float) -> Fault | None:
        """Warn about a slow call. Returns a fault once the call is past its limit."""
        assert self.runner is not None
        pulse, limits = self.runner.heartbeat.pulse(), self._limits
        if pulse != self._pulse:
            self._pulse, self._waited = pulse, 0.0
            return None
        before, self._waited = self._waited, self._waited + elapsed
        name, limit = limits.timeout(pulse.call)
        is_newly_slow = before < limits.warn_after <= self._waited
        if self._waited < limit and not is_newly_slow:
            return None
        stack = self.runner.stack()
        if not self.runner.can_be_killed and _is_at_breakpoint(stack):
            self._waited = 0.0
        elif self._waited >= limit:
            detail = f"no answer after {limit:g} s ({name})"
            return Fault("hang", pulse.env, pulse.call, detail, stack)
        else:
            slow = Fault("slow", pulse.env, pulse.call, f"running for {self._waited:.1f} s", stack)
            self._notify(slow.event(f"The limit is {limit:g} s ({name})."))
        return None

    def _on_hang(self, fault: Fault) -> None:
        assert self.runner is not None
        if not self.runner.can_be_killed:
            advice = "With workers=0 it cannot be replaced: use workers, or raise the limit."
            self._notify(fault.event(advice))
            raise RunError(f"{fault.message}. {advice}\n{fault.evidence}")
        self._replace(fault)

    def _replace(self, fault: Fault) -> None:
        """Ask the worker to close. `supervise` kills it a moment later."""
        assert self.runner is not None
        self._stop_listening()
        self.runner.note_children()
        self.runner.interrupt()
        self._kill_at, self._answer = time.monotonic() + _CLOSING_TIME, {}
        self._on_fault(fault, self.envs, "Its worker is replaced.")

    def _on_death(self) -> None:
        assert self.runner is not None
        pulse = self.runner.heartbeat.pulse()
        code, stack = self.runner.autopsy()
        if code in _STOPPED and self._halt.wait(0.3):
            raise Halted  # The signal went to the whole run, so this is no fault of the env.
        how = "hung up" if code is None else system.describe_exit(code)
        fault = Fault("crash", pulse.env, pulse.call, f"the process {how}", stack)
        self._answer = {}
        try:
            self._on_fault(fault, self.envs, "Its worker is replaced.")
        finally:
            self.release()

    def _on_fault(self, fault: Fault, lost: range | list[int], outcome: str) -> None:
        assert self.runner is not None
        self._retries.progressed(self.runner.heartbeat.take_progress())
        if fault.kind == "invalid" and not self._retries.has_seen_progress:
            # Wrong from the start, so another try would change nothing.
            if fault.call == Call.CONSTRUCTOR:
                raise InputError(fault.detail)
            raise ContractError(fault.message)
        failures = self._retries.failed(fault.env)
        self._notify(fault.event("" if failures else outcome))
        if failures:
            raise RunError(
                f"The env failed {failures} times in a row without getting anywhere. Fix it, or "
                f"raise retry_time if it needs longer to come back.\n{fault.message}\n"
                f"{fault.evidence}".rstrip()
            )
        self._shared.restarts += fault.kind != "non_finite"
        self._down |= {env: self._next_seed(env) for env in lost}
        description = self._shared.description
        for behaviour, spec in description.specs.items() if description else ():
            self._answer.setdefault(behaviour, []).append(lost_rows(spec, lost).tobytes())

    def _next_seed(self, env: int) -> int:
        """New at each restart, so that an env is not led into the same fault again."""
        self._starts[env] += 1
        return seeds.derive(self._shared.seed, "env", env, self._starts[env]) % 2**31

    def _stop_listening(self) -> None:
        assert self.runner is not None
        with contextlib.suppress(KeyError, ValueError):
            self._shared.selector.unregister(self.runner.channel)


def _is_at_breakpoint(stack: stacks.Stack) -> bool:
    """Whether pdb, or the debugger of PyCharm or VS Code, has paused this stack."""
    return any(frame.function in ("_cmdloop", "do_wait_suspend") for frame in stack)

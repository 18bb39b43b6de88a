"""The trainer's side of one worker: it watches each call, and replaces what fails.

Nothing here blocks for long. The pool calls `read` when a reply has come and `supervise` as time
passes, so a worker that is stuck or restarting holds up no other.
"""

import contextlib
import selectors
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from paceline.core import seeds
from paceline.core.infos import Ending, Info, shift_rounds
from paceline.core.metrics import MetricAccumulator
from paceline.core.rows import Records
from paceline.errors import EnvQuit, InputError, RunError, describe_exit
from paceline.worker_rollouts.actor import RolloutBuffer, RolloutChunk
from paceline.workers import stacks
from paceline.workers.env_server import Reply
from paceline.workers.faults import ContractError, Fault, Halted, Retries, Supervision
from paceline.workers.heartbeat import NO_ENV, Call, CurrentCall
from paceline.workers.process import STOPPED_EXIT_CODE
from paceline.workers.runners import Runner
from paceline.workers.transport import EnvDescription, Message, lost_rows, map_rows

_CLOSING_TIME = 0.5
_STOPPED = STOPPED_EXIT_CODE, -signal.SIGTERM


@dataclass
class PoolState:
    """What the workers of one pool have in common."""

    seed: int
    instance_size: int
    supervision: Supervision
    launch: Callable[[range], Runner]
    selector: selectors.BaseSelector = field(default_factory=selectors.DefaultSelector)
    info: MetricAccumulator = field(default_factory=MetricAccumulator)
    final_infos: dict[Ending, Info] = field(default_factory=dict)
    """Of the rows that have been taken. Rounds count back from 0, the last that was asked for."""
    description: EnvDescription | None = None
    restarts: int = 0
    resets: int = 0
    """How often an env has been reset because all its agents had ended."""
    messages: list[Message] = field(default_factory=list)
    """The latest from each instance."""
    chunks: list[RolloutChunk] = field(default_factory=list)
    broadcast: bytes | None = None
    """The latest message for all instances, including those that start later."""


class WorkerHandle:
    def __init__(self, envs: range, pool: PoolState) -> None:
        self.envs, self._pool = envs, pool
        self.instances = envs[:: pool.instance_size]
        """The index of each simulator instance's first env."""
        self._limits, self._notify = pool.supervision.limits, pool.supervision.notify
        self.runner: Runner | None = None
        self._rows: dict[str, Records] = {}  # In shared memory.
        self._rollout_buffer: RolloutBuffer | None = None
        self._received: dict[str, list[bytes]] = {}  # Rows that the pool has yet to take.
        self._final_infos: dict[Ending, Info] = {}  # Of those rows.
        self._awaits_reply = self._has_stepped = False
        self.longest_wait = 0.0
        self.rounds_left = 0
        """Of an in-worker rollout that a fault or a slow step has cut short."""
        self._starts: Counter[int] = Counter()
        self._to_start = {index: self._next_seed(index) for index in self.instances}
        self._retries = Retries(self._limits.retry_time)
        self._call: CurrentCall | None = None
        self._waited = 0.0  # On `_call`.
        self._broadcast = pool.broadcast
        self._kill_at: float | None = None
        self._start_pending()

    @property
    def is_ready(self) -> bool:
        """Whether every env has answered, and waits for actions."""
        return not self._awaits_reply and not self._to_start

    @property
    def is_in_close(self) -> bool:
        return self.runner is not None and self.runner.heartbeat.read().call == Call.CLOSE

    def take_rows(self) -> dict[str, list[bytes]]:
        rows, self._received = self._received, {}
        self._pool.final_infos |= self._final_infos
        self._final_infos.clear()
        return rows

    def step(
        self, actions: dict[str, bytes], messages: dict[int, bytes], rollout: bytes, rounds: int
    ) -> None:
        """The worker then acts by itself for `rounds`, or for what is left of its last rollout."""
        self.rounds_left = left = self.rounds_left - 1 if self.rounds_left else rounds
        assert self.runner is not None
        if self._has_stepped:
            self.longest_wait = max(self.longest_wait, self.runner.heartbeat.seconds_in_call())
        self._has_stepped = True
        if self._broadcast is not self._pool.broadcast:
            messages = self._broadcast_to(self.instances) | messages
            self._broadcast = self._pool.broadcast
        request = "step", actions, messages
        self._send(self.runner, (*request, rollout, left) if left else request)

    def reset(self, seeds: Sequence[int]) -> None:
        self._received, self._to_start = {}, {index: seeds[index] for index in self.instances}
        self._start_pending()

    def read(self) -> None:
        """Take the reply that has arrived, or find out why the worker disconnected."""
        assert self.runner is not None
        try:
            message = self.runner.channel.receive()
        except OSError:
            self._on_death(self.runner)
        else:
            self._awaits_reply = False
            if message is not None:
                self._accept(self.runner, Reply(*message))
        self._start_pending()

    def supervise(self, elapsed: float) -> None:
        runner = self.runner
        if runner is not None and self._kill_at is not None:
            if time.monotonic() >= self._kill_at or not runner.is_alive():
                self.release()
        elif runner is not None and self._awaits_reply:
            if not runner.is_alive():  # A child of the env may be holding the socket open.
                self._on_death(runner)
            elif hang := self._check_timeout(runner, elapsed):
                self._on_hang(runner, hang)
        self._start_pending()

    def begin_closing(self) -> None:
        if (runner := self.runner) is not None:
            self._stop_listening(runner)
            runner.track_children()
            runner.channel.close()
            if self._awaits_reply:
                runner.interrupt()

    def is_closing(self, elapsed: float) -> bool:
        """After `begin_closing`: whether it is still worth waiting for."""
        if (runner := self.runner) is None:
            return False
        if not runner.is_alive():
            last, (code, stack) = runner.heartbeat.read(), runner.exit_status()
            if last.call == Call.CLOSE and code and code not in _STOPPED:
                detail = f"the process {describe_exit(code)}"
                self._notify(self._fault("crash", last, detail, stack).event())
        elif hang := self._check_timeout(runner, elapsed):
            self._notify(hang.event("It is left unclosed."))
        else:
            return True
        self.release()
        return False

    def release(self) -> None:
        if (runner := self.runner) is not None:
            self._stop_listening(runner)
            self._take_chunk()
            self.runner, self._rollout_buffer = None, None
            self._rows, self._kill_at, self._awaits_reply = {}, None, False
            runner.release()

    def _start_pending(self) -> None:
        """Start the instances that need it, once there is a worker and the retry delay is over."""
        if not self._to_start or self._awaits_reply or self._kill_at is not None:
            return
        if time.monotonic() < self._retries.not_before:
            return
        if self.runner is None:
            self.runner, self._awaits_reply = self._pool.launch(self.envs), True
            self._pool.selector.register(self.runner.channel, selectors.EVENT_READ, self)
        else:
            starting, self._to_start = self._to_start, {}
            self._send(self.runner, ("start", starting, self._broadcast_to(starting)))

    def _broadcast_to(self, instances: Iterable[int]) -> dict[int, bytes]:
        message = self._pool.broadcast
        return {} if message is None else dict.fromkeys(instances, message)

    def _send(self, runner: Runner, request: Any) -> None:
        self._awaits_reply, self._call = True, None
        try:
            runner.channel.send(request)
        except OSError:
            return  # Its death is noticed when the reply is due.

    def _accept(self, runner: Runner, reply: Reply) -> None:
        pool = self._pool
        if reply.description is not None:
            if pool.description not in (None, reply.description):
                raise InputError("The env's copies have different spaces. Give all the same.")
            pool.description = reply.description
            self._rows = map_rows(runner.rows_file, reply.description.specs, len(self.envs))
            self._rollout_buffer = RolloutBuffer(runner.rows_file)
            self._retries.clear(NO_ENV)
            runner.track_children()
        self._take_chunk()
        for behaviour, count in reply.counts.items():
            self._received.setdefault(behaviour, []).append(self._rows[behaviour][:count].tobytes())
        if reply.info:
            pool.info.merge(reply.info)
        if reply.final_infos:
            self._final_infos |= shift_rounds(reply.final_infos, -self.rounds_left)
        pool.resets += reply.resets
        pool.messages += reply.messages
        for fault in reply.faults:
            lost = self._instance(fault.env)
            fault = replace(fault, count=len(lost))
            if fault.kind == "quit":
                raise EnvQuit(fault.detail)
            if fault.kind != "non_finite" and runner.track_children():
                self._replace(runner, fault)  # Only this is sure to end the env's child processes.
                return
            action = "reset" if fault.kind == "non_finite" else "replaced"
            outcome = f"The episode is cut and the env is {action}."
            if len(lost) > 1:
                outcome = f"All their episodes are cut and the instance is {action}."
            self._on_fault(runner, fault, lost, outcome)

    def _take_chunk(self) -> None:
        buffer = self._rollout_buffer
        if buffer is not None and (chunk := buffer.take(self.envs, self.rounds_left)):
            self._pool.chunks.append(chunk)
            self.rounds_left -= chunk.rounds

    def _check_timeout(self, runner: Runner, elapsed: float) -> Fault | None:
        """Warn about a slow call. Returns a fault once the call is past its limit."""
        now, limits = runner.heartbeat.read(), self._limits
        if now != self._call:
            self._call, self._waited = now, 0.0
            return None
        before, self._waited = self._waited, self._waited + elapsed
        name, limit = limits.timeout(now.call)
        is_newly_slow = before < limits.warn_after <= self._waited and now.call != Call.WAITING
        if self._waited < limit and not is_newly_slow:
            return None
        stack = runner.stack()
        if not runner.can_be_killed and _is_at_breakpoint(stack):
            self._waited = 0.0
        elif self._waited >= limit:
            return self._fault("hang", now, f"no answer after {limit:g} s ({name})", stack)
        else:
            slow = self._fault("slow", now, f"running for {self._waited:.1f} s", stack)
            self._notify(slow.event(f"The limit is {limit:g} s ({name})."))
        return None

    def _on_hang(self, runner: Runner, fault: Fault) -> None:
        if not runner.can_be_killed:
            advice = "With workers=0 it cannot be replaced: use workers, or raise the limit."
            self._notify(fault.event(advice))
            raise RunError(f"{fault.message}. {advice}\n{fault.stack_text}")
        self._replace(runner, fault)

    def _replace(self, runner: Runner, fault: Fault) -> None:
        """Ask the worker to close. `supervise` kills it a moment later."""
        self._stop_listening(runner)
        runner.track_children()
        runner.interrupt()
        self._kill_at, self._received = time.monotonic() + _CLOSING_TIME, {}
        self._on_fault(runner, fault, self.envs, "Its worker is replaced.")

    def _on_death(self, runner: Runner) -> None:
        last, (code, stack) = runner.heartbeat.read(), runner.exit_status()
        if code in _STOPPED and self._pool.supervision.halt.wait(0.3):
            raise Halted  # The signal went to the whole run, so this is no fault of the env.
        how = "hung up" if code is None else describe_exit(code)
        fault = self._fault("crash", last, f"the process {how}", stack)
        self._received = {}
        try:
            self._on_fault(runner, fault, self.envs, "Its worker is replaced.")
        finally:
            self.release()

    def _on_fault(self, runner: Runner, fault: Fault, lost: range, outcome: str) -> None:
        """Report it, end the episodes of the `lost` envs, and schedule their restart."""
        self._retries.progressed(runner.heartbeat.take_progress())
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
                f"{fault.stack_text}".rstrip()
            )
        self._pool.restarts += fault.kind != "non_finite"
        self._to_start |= {x: self._next_seed(x) for x in lost[:: self._pool.instance_size]}
        if (description := self._pool.description) is not None:
            for behaviour, spec in description.specs.items():
                self._received.setdefault(behaviour, []).append(lost_rows(spec, lost).tobytes())

    def _fault(self, kind: Any, call: CurrentCall, detail: str, stack: stacks.Stack) -> Fault:
        count = 1 if call.env == NO_ENV else len(self._instance(call.env))
        return Fault(kind, call.env, call.call, detail, stack, count=count)

    def _instance(self, first: int) -> range:
        """The envs of the instance that begins at `first`."""
        return range(first, min(first + self._pool.instance_size, self.envs.stop))

    def _next_seed(self, index: int) -> int:
        """New at each restart, so that an env does not run into the same fault again."""
        self._starts[index] += 1
        return seeds.derive(self._pool.seed, "env", index, self._starts[index]) % 2**31

    def _stop_listening(self, runner: Runner) -> None:
        with contextlib.suppress(KeyError, ValueError):
            self._pool.selector.unregister(runner.channel)


def _is_at_breakpoint(stack: stacks.Stack) -> bool:
    """Whether pdb, or the debugger of PyCharm or VS Code, has paused this stack."""
    return any(frame.function in ("_cmdloop", "do_wait_suspend") for frame in stack)

"""The worker's side of the pool: it owns some simulator instances, and calls them on request.

An instance covers `instance_size` envs. Here and in the pool it goes by its first env's index.
"""

import math
import pickle
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from paceline.core.infos import Ending, Info
from paceline.core.rows import Records
from paceline.envs.global_random import GlobalRandom, fixed_state
from paceline.envs.interface import Simulator, StartInfo
from paceline.envs.source import EnvSource
from paceline.errors import EnvQuit, InputError
from paceline.worker_rollouts.actor import RolloutBuffer, RolloutRequest, WorkerActor
from paceline.workers import stacks
from paceline.workers.channel import Channel
from paceline.workers.faults import Fault
from paceline.workers.heartbeat import Call, Heartbeat
from paceline.workers.transport import EnvDescription, Message, SharedStepWriter, action_decoder

# An instance that ends an episode, or whose envs take this many steps in all, has its count of
# failures cleared.
PROGRESS_STEPS = 16


class Reply(NamedTuple):
    counts: dict[str, int]
    """How many rows of each behaviour are in shared memory."""
    info: dict[str, tuple[float, float]]
    final_infos: dict[Ending, Info]
    messages: list[Message]
    resets: int
    faults: list[Fault]
    """These instances are not stepped until a request starts them again."""
    description: EnvDescription | None
    """Sent once, when the first instance is open."""


class Stop(BaseException):
    """Raised inside a stuck call to make the worker close its envs and exit."""


class EnvServer:
    """Serves two requests, in which `messages` has pickled messages by instance:

    ("start", {instance: seed}, messages)
    ("step", {behaviour: action bytes}, messages, [pickled RolloutRequest, its rounds])
    """

    def __init__(
        self,
        source: Callable[[], EnvSource],
        rows_file: int,
        heartbeat: Heartbeat,
        envs: range,
        instance_size: int,
    ) -> None:
        self._source, self._rows_file, self._heartbeat = source, rows_file, heartbeat
        self._envs, self._instance_size = envs, instance_size
        self.is_closing = False
        """Once it is set, raising `Stop` would only interrupt the envs' `close`."""
        self._open: dict[int, Simulator] = {}
        self._running: dict[int, int] = {}  # Each instance's steps since its reset.
        self._broken: set[int] = set()
        self._faults: list[Fault] = []
        self._messages: dict[int, bytes] = {}
        self._description: EnvDescription | None = None
        self._resets = 0
        self._random = GlobalRandom()

    def serve(self, channel: Channel) -> bool:
        """Answer requests until the trainer disconnects. Returns whether every env then closed."""
        try:
            try:
                while True:
                    request = channel.receive()
                    with self._random:
                        reply = self._answer(*request)
                    self._heartbeat.begin(Call.IDLE)
                    channel.send(reply)
            finally:
                self.is_closing = True
        except (OSError, Stop):
            pass
        finally:
            with self._random:
                closed = [self._close(index) or index in self._broken for index in list(self._open)]
        return all(closed)

    def _answer(
        self, verb: str, data: Any, messages: Any, rollout: bytes = b"", rounds: int = 0
    ) -> tuple[Any, ...]:
        """The fields of a `Reply`, as a plain tuple, which pickles several times faster."""
        was_described = self._description is not None
        self._faults, self._messages, self._resets = [], messages, 0
        if verb == "start":
            self._start(data)
        else:
            self._step({k: np.frombuffer(x, self._specs[k].action_dtype) for k, x in data.items()})
        if self._description is None:
            return {}, {}, {}, [], 0, self._faults, None
        if rounds:
            self._roll_out(pickle.loads(rollout), rounds)
        out, description = self._out, None if was_described else self._description
        written = out.counts, out.info.take(), out.take_final_infos(), out.take_messages()
        out.clear()
        return *written, self._resets, self._faults, description

    def _roll_out(self, request: RolloutRequest, rounds: int) -> None:
        """Act in this worker. The last round's rows and faults go in the reply, as usual."""
        ((behaviour, spec),) = self._specs.items()
        actor = WorkerActor(request, rounds, spec, self._envs, self._rollout_buffer)
        self._messages, out = {}, self._out
        while not self._faults and (actions := actor.decide(out.rows(behaviour))) is not None:
            out.clear()
            self._step({behaviour: actions})

    def _start(self, seeds: dict[int, int]) -> None:
        for index, seed in seeds.items():
            try:
                if index in self._broken and index in self._open:
                    self._close(index)
                self._broken.discard(index)
                call = Call.RESET if index in self._open else Call.FIRST_RESET
                env = self._open[index] if index in self._open else self._construct(index, seed)
                self._heartbeat.begin(call, index)
                self._random.start(index, seed, "reset")
                self._out.remove_rows(index, only_waiting=True)
                self._out.instance, self._running[index] = index, 0
                if index in self._messages:
                    env.receive_from_trainer(pickle.loads(self._messages[index]))
                env.reset(seed, self._out)
            except Stop:
                raise
            except BaseException as error:
                self._fail(index, error)
        if self._description is not None:
            self._drop_non_finite(Call.RESET)

    def _step(self, actions: dict[str, Records]) -> None:
        """Step every running instance with its slice of the actions."""
        out, running, begin = self._out, self._running, self._heartbeat.begin
        slices: dict[int, dict[str, Any]] = {index: {} for index in sorted(running)}
        for behaviour, records in actions.items():
            batch, start = self._decoders[behaviour](records), 0
            for index, count in out.waiting[behaviour].items():
                slices[index][behaviour] = batch[start : start + count]
                start += count
            out.waiting[behaviour] = {}
        progressed, enough = [], math.ceil(PROGRESS_STEPS / self._instance_size)
        for index, own in slices.items():
            env, out.instance = self._open[index], index
            try:
                begin(Call.STEP, index)
                self._random.use(index)
                running[index] = length = running[index] + 1
                if index in self._messages:
                    env.receive_from_trainer(pickle.loads(self._messages[index]))
                if env.step(own, out):
                    self._resets += 1
                    begin(Call.RESET, index)
                    env.reset(None, out)
                    progressed.append((index, 0))
                elif length == enough or index in out.ended_in_batch:
                    progressed.append((index, length))
            except Stop:
                raise
            except BaseException as error:
                self._fail(index, error)
        self._drop_non_finite(Call.STEP)
        for index, length in progressed:
            if index in running:
                running[index] = length
                self._heartbeat.mark_progress(index)

    def _construct(self, index: int, seed: int) -> Simulator:
        heartbeat, size = self._heartbeat, self._instance_size
        heartbeat.begin(Call.CONSTRUCTOR, index)
        message = pickle.loads(self._messages[index]) if index in self._messages else None
        envs = range(index, min(index + size, self._envs.stop))
        start = StartInfo(envs, seed, message, heartbeat.restart_timer, heartbeat.waiting)
        self._random.start(index, seed, "constructor")
        with fixed_state():  # Unpickling it imports the env's module.
            source = self._source()
        env = self._open[index] = source.open(start)
        if self._description is None:
            description = EnvDescription.of(env)
            self._specs = specs = description.specs
            self._out = SharedStepWriter(self._rows_file, specs, self._envs, size)
            self._rollout_buffer = RolloutBuffer(self._rows_file)
            self._decoders = {name: action_decoder(spec) for name, spec in specs.items()}
            self._description = description
        if env.specs != self._specs:
            raise InputError("Its spaces differ from another copy's. Give every copy the same.")
        return env

    def _fail(self, index: int, error: BaseException) -> None:
        call = self._heartbeat.read().call
        if isinstance(error, EnvQuit):
            self._faults.append(Fault("quit", index, call, str(error)))
        elif isinstance(error, InputError):
            self._faults.append(Fault("invalid", index, call, str(error)))
        elif isinstance(error, ChildProcessError):  # Another process died: our stack is no help.
            self._faults.append(Fault("crash", index, call, str(error)))
        else:
            self._faults.append(_describe(error, index, call))
        if self._description is not None:
            self._out.remove_rows(index, only_waiting=True)
        self._running.pop(index, None)
        self._broken.add(index)  # Closed only once the fault is reported, in case that hangs.

    def _drop_non_finite(self, call: int) -> None:
        """An instance that gave NaN or infinity is only reset, not rebuilt."""
        for index, what in self._out.non_finite().items():
            self._out.remove_rows(index, only_waiting=False)
            if index in self._running:
                steps = self._running.pop(index)
                is_counted = not self._open[index].resets_itself
                detail = f"{what} after {steps} steps of the episode" if is_counted else what
                self._faults.append(Fault("non_finite", index, call, detail))

    def _close(self, index: int) -> bool:
        self._heartbeat.begin(Call.CLOSE, index)
        self._random.use(index)
        try:
            self._open.pop(index).close()
        except Exception as error:
            print(_describe(error, index, Call.CLOSE).message, file=sys.stderr)
            return False
        return True


def _describe(error: BaseException, index: int, call: int) -> Fault:
    """Only text and frames are sent, since the exception itself may not survive pickling."""
    own, tb = Path(__file__).parents[1], error.__traceback__
    while tb and tb.tb_next and Path(tb.tb_frame.f_code.co_filename).is_relative_to(own):
        tb = tb.tb_next
    text = "".join(traceback.format_exception(type(error), error, tb)).rstrip()
    summary = traceback.format_exception_only(error)[-1].strip().partition("\n")[0][:300]
    return Fault("exception", index, call, summary, stacks.of_exception(error), text[-20_000:])

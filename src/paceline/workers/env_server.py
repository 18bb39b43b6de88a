"""The worker's side of the pool: it owns some envs and calls them when asked."""

import pickle
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from paceline.core.codecs import ActionCodec
from paceline.core.rows import Records
from paceline.core.specs import Spec
from paceline.envs.global_random import GlobalRandom, fixed_state
from paceline.envs.gymnasium import GymEnv
from paceline.envs.interface import Env, Start
from paceline.envs.source import EnvSource
from paceline.errors import EnvQuit, InputError
from paceline.worker_rollouts.actor import USUAL_SECONDS, RolloutBuffer, RolloutRequest, WorkerActor
from paceline.workers import stacks
from paceline.workers.channel import Channel
from paceline.workers.faults import Fault
from paceline.workers.heartbeat import Call, Heartbeat
from paceline.workers.transport import EnvDescription, SharedStepWriter

# An env that ends an episode, or lasts this many steps, is no longer "failing again and again".
PROGRESS_STEPS = 16


class Reply(NamedTuple):
    counts: dict[str, int]
    """How many rows of each behaviour are in shared memory."""
    info: dict[str, tuple[float, float]]
    letters: dict[int, bytes]
    resets: int
    faults: list[Fault]
    """Each of these envs is out of play until it is asked to start again."""
    description: EnvDescription | None
    """Sent once, when the first env is open."""


class Stop(BaseException):
    """Raised inside a stuck call to make the worker close its envs and leave."""


class EnvServer:
    """Serves ("start", {env: seed}, letters) and ("step", {behaviour: action bytes}, letters).

    A step may go on with a stint, and its number of rounds.
    """

    def __init__(
        self, source: Callable[[], EnvSource], rows_file: int, heartbeat: Heartbeat, envs: range
    ):
        self._source, self._rows_file, self._heartbeat, self._envs = (
            source,
            rows_file,
            heartbeat,
            envs,
        )
        self.is_closing = False
        """From then on, `Stop` could only spoil what it asks for."""
        self._open: dict[int, Env] = {}
        self._playing: dict[int, int] = {}  # The length of each running episode.
        self._broken: set[int] = set()
        self._faults: list[Fault] = []
        self._letters: dict[int, bytes] = {}
        self._description: EnvDescription | None = None
        self._out: SharedStepWriter
        self._rollout_buffer: RolloutBuffer
        self._resets = 0
        self._codecs: dict[str, ActionCodec] = {}
        self._random = GlobalRandom()

    def serve(self, channel: Channel) -> bool:
        """Answer requests until the trainer hangs up. Returns whether every env then closed."""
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
        self,
        request: str,
        payload: Any,
        letters: dict[int, bytes],
        stint: bytes = b"",
        rounds: int = 0,
    ) -> Any:
        was_described, self._faults, self._letters = self._description is not None, [], letters
        self._resets = 0
        if request == "start":
            self._start(payload)
        else:
            specs = self._specs
            self._step({k: np.frombuffer(x, specs[k].action_dtype) for k, x in payload.items()})
        if self._description is None:
            return {}, {}, {}, 0, self._faults, None
        if rounds:
            self._play_on(pickle.loads(stint), rounds)
        counts, letters = self._out.counts, self._out.letters
        self._out.clear()
        # A plain tuple, which pickles several times faster than a `Reply`.
        return (
            counts,
            self._out.info.take(),
            letters,
            self._resets,
            self._faults,
            None if was_described else self._description,
        )

    @property
    def _specs(self) -> dict[str, Spec]:
        assert self._description is not None
        return self._description.specs

    def _play_on(self, stint: RolloutRequest, rounds: int) -> None:
        """The last round that it plays is answered as any other, with its faults."""
        ((behaviour, spec),) = self._specs.items()
        actor = WorkerActor(stint, rounds, spec, self._envs, self._rollout_buffer)
        self._letters, deadline = {}, time.monotonic() + 2 * USUAL_SECONDS
        while not self._faults and time.monotonic() < deadline:
            if (actions := actor.decide(self._out.rows(behaviour))) is None:
                return
            self._out.clear()
            self._step({behaviour: actions})

    def _start(self, seeds: dict[int, int]) -> None:
        for index, seed in seeds.items():
            try:
                if index in self._broken and index in self._open:
                    self._close(index)
                self._broken.discard(index)
                call = Call.RESET if index in self._open else Call.FIRST_RESET
                env = self._open.get(index) or self._construct(index, seed)
                self._heartbeat.begin(call, index)
                self._random.start(index, seed, "reset")
                self._out.withdraw(index, only_waiting=True)
                self._out.env, self._playing[index] = index, 0
                if index in self._letters:
                    env.receive(pickle.loads(self._letters[index]))
                env.reset(seed, self._out)
            except Stop:
                raise
            except BaseException as error:
                self._fail(index, error)
        if self._description is not None:
            self._cut_non_finite(Call.RESET)

    def _step(self, actions: dict[str, Records]) -> None:
        """Step every env in play."""
        inboxes: dict[int, dict[str, list[Any]]] = {index: {} for index in sorted(self._playing)}
        for behaviour, records in actions.items():
            decoded = self._codecs[behaviour].decode(records)
            for index, action in zip(self._out.waiting[behaviour], decoded, strict=True):
                inboxes[index].setdefault(behaviour, []).append(action)
            self._out.waiting[behaviour] = []
        ended, out, begin = [], self._out, self._heartbeat.begin
        for index, inbox in inboxes.items():
            env, out.env = self._open[index], index
            try:
                begin(Call.STEP, index)
                self._random.use(index)
                self._playing[index] += 1
                if index in self._letters:
                    env.receive(pickle.loads(self._letters[index]))
                if env.step(inbox, out):
                    ended.append(index)
                    begin(Call.RESET, index)
                    env.reset(None, out)
            except Stop:
                raise
            except BaseException as error:
                self._fail(index, error)
        self._cut_non_finite(Call.STEP)
        self._resets += len(ended)
        for index, length in self._playing.items():
            if index in ended:
                self._playing[index] = 0
            if index in ended or length == PROGRESS_STEPS:
                self._heartbeat.mark_progress(index)

    def _construct(self, index: int, seed: int) -> Env:
        self._heartbeat.begin(Call.CONSTRUCTOR, index)
        letter = pickle.loads(self._letters[index]) if index in self._letters else None
        start = Start(
            index, seed, letter, lambda: self._heartbeat.begin(self._heartbeat.pulse().call, index)
        )
        self._random.start(index, seed, "constructor")
        with fixed_state():  # Unpickling it imports the env's module.
            source = self._source()
        env = self._open[index] = source.open(start)
        if self._description is None:
            self._out = SharedStepWriter(self._rows_file, env.specs, len(self._envs))
            self._rollout_buffer = RolloutBuffer(self._rows_file)
            is_dense = isinstance(env, GymEnv)
            self._codecs = {name: ActionCodec(spec) for name, spec in env.specs.items()}
            self._description = EnvDescription(env.specs, env.episode_limit, env.teams, is_dense)
        if env.specs != self._description.specs:
            raise InputError("Its spaces differ from another copy's. Give every copy the same.")
        return env

    def _fail(self, index: int, error: BaseException) -> None:
        call = self._heartbeat.pulse().call
        if isinstance(error, InputError | EnvQuit):
            kind: Any = "quit" if isinstance(error, EnvQuit) else "invalid"
            self._faults.append(Fault(kind, index, call, str(error)))
        elif isinstance(error, ChildProcessError):  # Its simulator's, so our stack says nothing.
            self._faults.append(Fault("crash", index, call, str(error)))
        else:
            self._faults.append(_describe(error, index, call))
        if self._description is not None:
            self._out.withdraw(index, only_waiting=True)
        self._playing.pop(index, None)
        self._broken.add(index)  # Closed only once the fault is reported, in case that hangs.

    def _cut_non_finite(self, call: int) -> None:
        """Such an env is sound enough to be reset rather than rebuilt."""
        for index, what in self._out.non_finite().items():
            self._out.withdraw(index, only_waiting=False)
            if index in self._playing:
                detail = f"{what} after {self._playing.pop(index)} steps of the episode"
                self._faults.append(Fault("non_finite", index, call, detail))

    def _close(self, index: int) -> bool:
        self._heartbeat.begin(Call.CLOSE, index)
        self._random.use(index)
        try:
            self._open.pop(index).close()
        except Exception as error:
            fault = _describe(error, index, Call.CLOSE)
            print(fault.message, file=sys.stderr)
            return False
        return True


def _describe(error: BaseException, index: int, call: int) -> Fault:
    """Only text and frames travel, since the exception itself may not survive pickling."""
    own = Path(__file__).parents[1]
    frames = error.__traceback__
    while (
        frames and frames.tb_next and Path(frames.tb_frame.f_code.co_filename).is_relative_to(own)
    ):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    summary = traceback.format_exception_only(error)[-1].strip().partition("\n")[0][:300]
    return Fault("exception", index, call, summary, stacks.of_exception(error), text[-20_000:])

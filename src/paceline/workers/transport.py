"""How rows travel from envs to the trainer, in shared memory, and how actions travel back."""

import contextlib
import mmap
import os
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from paceline.core.codecs import ActionCodec, ObservationCodec
from paceline.core.infos import Ending, Info, plain, shift_rounds
from paceline.core.metrics import MAX_KEYS, MetricAccumulator
from paceline.core.rows import Array, Records, Status, needs_action, settle_masks
from paceline.core.spaces import Space
from paceline.core.specs import Spec
from paceline.envs.interface import Simulator
from paceline.errors import InputError
from paceline.worker_rollouts.actor import BUFFER_BYTES

_ROWS_PER_SLOT = 3  # One step can end an agent and start another, and a reset can follow.
_ALIGNMENT = 64
_INFO_DEPTH, _LONGEST_KEY = 3, 200
_NUMBERS = float, int, np.floating, np.integer, np.bool_

Message = tuple[int, bytes]
"""The instance that called `send_to_trainer`, and what it sent, pickled."""


class EnvDescription(NamedTuple):
    """The attributes of a `Simulator` that the trainer needs."""

    specs: dict[str, Spec]
    episode_limit: int | None
    teams: dict[str, tuple[int, ...]]
    is_dense: bool = False
    resets_itself: bool = False
    can_reseed: bool = True
    hint: str = ""

    @classmethod
    def of(cls, env: Simulator) -> "EnvDescription":
        specs = env.specs
        teams = {name: tuple(env.teams.get(name, (0,))) for name in specs}
        flags = env.is_dense, env.resets_itself, env.can_reseed
        return cls(specs, env.episode_limit, teams, *flags, env.hint)


def pickle_message(message: Any) -> bytes:
    """Pickled at once, so that a failure is raised in the sender and not in the channel."""
    try:
        return bytes(cloudpickle.dumps(message))
    except Exception as error:
        raise InputError(
            f"A value cannot be sent between processes ({error}). Keep to plain data."
        ) from None


def in_env_order(messages: Iterable[Message]) -> list[Message]:
    """The order in which they arrive depends on timing. Each env's own stay in order."""
    return sorted(messages, key=lambda message: message[0])


def lost_rows(spec: Spec, envs: Sequence[int]) -> Records:
    """One for every agent slot of these envs."""
    rows = np.zeros((len(envs), spec.max_agents), spec.row_dtype)
    rows["env"], rows["agent"] = np.array(envs)[:, None], np.arange(spec.max_agents)
    rows["status"] = Status.LOST
    return rows.ravel()


def map_rows(file: int, specs: Mapping[str, Spec], envs: int) -> dict[str, Records]:
    """Map space in `file` for one round of each behaviour's rows. Both processes call this."""
    offsets, size = {}, BUFFER_BYTES
    counts = {name: envs * spec.max_agents * _ROWS_PER_SLOT for name, spec in specs.items()}
    for name, spec in specs.items():
        offsets[name] = size
        size += -(-counts[name] * spec.row_dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
    if os.fstat(file).st_size < size:
        os.ftruncate(file, size)
    memory = mmap.mmap(file, size)
    return {k: np.frombuffer(memory, x.row_dtype, counts[k], offsets[k]) for k, x in specs.items()}


class _NestedActions:
    """A batch for a Dict or Tuple action space. A slice of it is a dict or tuple of arrays."""

    def __init__(self, space: Space, leaves: list[Array]) -> None:
        self._space, self._leaves = space, leaves

    def __getitem__(self, rows: slice) -> Any:
        return self._space.assemble(leaf[rows] for leaf in self._leaves)


def action_decoder(spec: Spec) -> Callable[[Records], Any]:
    """Returns a function from action records to a batch in the env's own action space."""
    codec, space = ActionCodec(spec), spec.actions
    dtypes = [leaf.dtype for _, leaf in space.leaves()]
    if space.kind == "Discrete" and not space.low[0]:  # The usual case needs no arithmetic.
        return lambda records: records["discrete"].astype(np.int64).ravel()

    def decode(records: Records) -> Any:
        leaves = codec.leaves(records["continuous"], records["discrete"])
        leaves = [x.astype(dtype) for x, dtype in zip(leaves, dtypes, strict=True)]
        return _NestedActions(space, leaves) if space.children else leaves[0]

    return decode


class SharedStepWriter:
    """A worker's `StepWriter`. Set `instance` before each call into a simulator."""

    def __init__(self, file: int, specs: Mapping[str, Spec], envs: range, size: int) -> None:
        self.instance = 0
        """The index of the first env of the instance that is writing. Each has `size` envs."""
        self.counts = dict.fromkeys(specs, 0)
        self.waiting: dict[str, dict[int, int]] = {name: {} for name in specs}
        """By instance, in row order: how many rows need an action. `clear` keeps this."""
        self.ended_in_batch: set[int] = set()
        """The instances that have ended an episode with `add_batch`."""
        self.info = MetricAccumulator()
        self._messages: dict[int, bytes] = {}  # This round's, by instance.
        self._earlier_messages: list[Message] = []
        self._final_infos: dict[Ending, Info] = {}
        self._round = 0
        self._specs, self._envs, self._size = specs, envs, size
        self._batch_starts: dict[tuple[str, int], int] = {}  # Where an instance's rows begin.
        self._rows = map_rows(file, specs, len(envs))
        self._as_floats = {k: v.view(np.float32).reshape(len(v), -1) for k, v in self._rows.items()}
        self._codecs = {name: ObservationCodec(spec) for name, spec in specs.items()}

    def add(
        self,
        behaviour: str,
        agent: int,
        status: int,
        reward: Any,
        obs: Any,
        mask: Any = None,
        group: int = 0,
        team: int = 0,
        group_reward: float = 0.0,
        state: Any = None,
        info: Mapping[Any, Any] | None = None,
    ) -> None:
        codec, at, env = self._codecs[behaviour], self.counts[behaviour], self.instance
        arrays = codec.encode(obs)
        if state is not None:
            arrays += codec.encode_state(state)
        mask = codec.mask(obs, mask, status > Status.MIDDLE)
        row = env, agent, group, team, reward, group_reward, status, mask, *arrays
        try:
            self._rows[behaviour][at] = row
        except (TypeError, ValueError):
            raise InputError(f"The reward is {reprlib.repr(reward)}. Return one number.") from None
        self.counts[behaviour] = at + 1
        if status <= Status.MIDDLE:
            waiting = self.waiting[behaviour]
            waiting[env] = waiting.get(env, 0) + 1
        elif isinstance(info, Mapping) and info:
            self._final_infos[Ending(behaviour, self._round, env, int(agent))] = plain(info)

    def add_batch(
        self, behaviour: str, envs: Array, status: Any, reward: Any, obs: Any, mask: Any = None
    ) -> None:
        if not len(envs):
            return
        spec, at, first = self._specs[behaviour], self.counts[behaviour], self.instance
        if envs.min() < 0 or envs.max() >= min(self._size, self._envs.stop - first):
            raise InputError("add_batch got an env that is not this instance's. Count from 0.")
        rows = self._rows[behaviour][at : at + len(envs)]
        rows["env"], rows["status"] = first + envs, status
        rows["reward"] = np.reshape(reward, (-1, spec.streams))
        rows["agent"] = rows["group"] = rows["team"] = rows["group_reward"] = 0
        codec = self._codecs[behaviour]
        for name, array in zip(spec.inputs, codec.encode_batch(obs, len(envs)), strict=True):
            rows[name] = array
        rows["mask"] = codec.masks(obs, mask, len(envs))
        settle_masks(rows, spec)
        self.counts[behaviour] = stop = at + len(envs)
        if count := int(np.count_nonzero(needs_action(rows))):
            self.waiting[behaviour][first] = self.waiting[behaviour].get(first, 0) + count
        if count < len(rows):
            self.ended_in_batch.add(first)
        own = self._rows[behaviour][self._batch_starts.setdefault((behaviour, first), at) : stop]
        if (own["env"][1:] < own["env"][:-1]).any():
            own[:] = own.take(np.argsort(own["env"], kind="stable"))

    def add_final_info(self, behaviour: str, env: int, info: Mapping[Any, Any]) -> None:
        self._final_infos[Ending(behaviour, self._round, self.instance + env, 0)] = plain(info)

    def take_final_infos(self) -> dict[Ending, Info]:
        """Those of every round since the last call. Rounds count back from 0, the latest."""
        infos, self._final_infos = self._final_infos, {}
        return infos and shift_rounds(infos, -self._round)

    def record(
        self, info: Mapping[Any, Any], weight: int = 1, prefix: str = "", depth: int = _INFO_DEPTH
    ) -> None:
        for key, value in islice(info.items(), MAX_KEYS):
            if type(value) is np.ndarray and value.size == 1:
                value = value.item()
            if isinstance(value, _NUMBERS):
                with contextlib.suppress(OverflowError):
                    self.info.add(f"{prefix}{key}"[:_LONGEST_KEY], float(value), weight)
            elif isinstance(value, dict) and depth > 1:
                self.record(value, weight, f"{prefix}{key}/", depth - 1)

    def send_to_trainer(self, message: Any) -> None:
        self._messages[self.instance] = pickle_message(message)

    def take_messages(self) -> list[Message]:
        """Those of every round since the last call."""
        messages = [*self._earlier_messages, *self._messages.items()]
        self._earlier_messages, self._messages = [], {}
        return messages

    def rows(self, behaviour: str) -> Records:
        return self._rows[behaviour][: self.counts[behaviour]]

    def clear(self) -> None:
        """Begin another round."""
        self.counts, self._batch_starts = dict.fromkeys(self.counts, 0), {}
        self._round += 1
        if self._messages:
            self._earlier_messages += self._messages.items()
            self._messages = {}
        self.ended_in_batch.clear()

    def remove_rows(self, instance: int, only_waiting: bool) -> None:
        """Remove an instance's rows, or only those of them that need an action."""
        for behaviour in self.counts:
            rows = self.rows(behaviour)
            is_removed = (rows["env"] >= instance) & (rows["env"] < instance + self._size)
            kept = rows[~(is_removed & needs_action(rows) if only_waiting else is_removed)]
            rows[: len(kept)], self.counts[behaviour] = kept, len(kept)
            self.waiting[behaviour].pop(instance, None)

    def non_finite(self) -> dict[int, str]:
        """For each instance that gave NaN or infinity: the first such field, and its value."""
        found = {}
        for behaviour, floats in self._as_floats.items():
            # One test of whole rows, read as floats, passes the usual round. Integer fields can
            # fail it by chance, so the float fields are then tested one by one.
            if b"\0" not in np.isfinite(floats[: self.counts[behaviour]]).tobytes():
                continue
            rows = self.rows(behaviour)
            for name in ("reward", *self._specs[behaviour].inputs):
                if rows[name].dtype == np.float32:
                    for row, *index in np.argwhere(~np.isfinite(rows[name]))[::-1].tolist():
                        place = name if name == "reward" or not index else f"{name}{index}"
                        env = int(rows["env"][row])
                        place += f" of env {env}" if self._size > 1 else ""
                        found[env - env % self._size] = f"{place} is {rows[name][row, *index]}"
        return found

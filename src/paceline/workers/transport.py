"""How rows travel from envs to the trainer: written in place, in shared memory."""

import contextlib
import mmap
import os
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from paceline.core.codecs import ObservationCodec
from paceline.core.metrics import MAX_KEYS, MetricAccumulator
from paceline.core.rows import Records, Status
from paceline.core.specs import Spec
from paceline.errors import InputError
from paceline.worker_rollouts.actor import LOG_BYTES

_ROWS_PER_SEAT = 3  # One step can end an agent and start another, and a reset can follow.
_ALIGNMENT = 64
_INFO_DEPTH, _LONGEST_KEY = 3, 200
_NUMBERS = float, int, np.floating, np.integer, np.bool_


class EnvDescription(NamedTuple):
    specs: dict[str, Spec]
    episode_limit: int | None
    teams: dict[str, tuple[int, ...]]
    is_dense: bool = False
    """Whether each env has one agent, which acts in every round."""


def seal(letter: Any) -> bytes:
    """Pickled at once, so that a failure is the sender's and not the channel's."""
    try:
        return bytes(cloudpickle.dumps(letter))
    except Exception as error:
        raise InputError(
            f"A value cannot be sent between processes ({error}). Keep to plain data."
        ) from None


def lost_rows(spec: Spec, envs: Sequence[int]) -> Records:
    """One for every seat of these envs."""
    rows = np.zeros((len(envs), spec.max_agents), spec.row_dtype)
    rows["env"], rows["agent"] = np.array(envs)[:, None], np.arange(spec.max_agents)
    rows["status"] = Status.LOST
    return rows.ravel()


def map_rows(file: int, specs: Mapping[str, Spec], envs: int) -> dict[str, Records]:
    """Room in `file` for one round of each behaviour's rows. Both sides call this."""
    offsets, size = {}, LOG_BYTES
    counts = {name: envs * spec.max_agents * _ROWS_PER_SEAT for name, spec in specs.items()}
    for name, spec in specs.items():
        offsets[name] = size
        size += -(-counts[name] * spec.row_dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
    if os.fstat(file).st_size < size:
        os.ftruncate(file, size)
    memory = mmap.mmap(file, size)
    return {
        name: np.frombuffer(memory, spec.row_dtype, counts[name], offsets[name])
        for name, spec in specs.items()
    }


class SharedStepWriter:
    """The `envs.interface.StepWriter` of a worker. Set `env` before each call into an env."""

    def __init__(self, file: int, specs: Mapping[str, Spec], envs: int) -> None:
        self.env = 0
        self.counts = dict.fromkeys(specs, 0)
        self.waiting: dict[str, list[int]] = {name: [] for name in specs}
        """The env of each row that has yet to get its action. This outlasts `clear`."""
        self.info = MetricAccumulator()
        self.letters: dict[int, bytes] = {}
        self._rows = map_rows(file, specs, envs)
        self._as_floats = {k: v.view(np.float32).reshape(len(v), -1) for k, v in self._rows.items()}
        self._codecs = {name: ObservationCodec(spec) for name, spec in specs.items()}
        self._float_fields = {
            name: [f for f in ("reward", *spec.inputs) if spec.row_dtype[f].base == np.float32]
            for name, spec in specs.items()
        }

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
    ) -> None:
        codec, at = self._codecs[behaviour], self.counts[behaviour]
        arrays = codec.encode(obs)
        mask = codec.mask(obs, mask, status > Status.MIDDLE)
        try:
            self._rows[behaviour][at] = (
                self.env,
                agent,
                group,
                team,
                reward,
                group_reward,
                status,
                mask,
                *arrays,
            )
        except (TypeError, ValueError):
            raise InputError(f"The reward is {reprlib.repr(reward)}. Return one number.") from None
        self.counts[behaviour] = at + 1
        if status <= Status.MIDDLE:
            self.waiting[behaviour].append(self.env)

    def record(self, info: Mapping[Any, Any], prefix: str = "", depth: int = _INFO_DEPTH) -> None:
        for key, value in islice(info.items(), MAX_KEYS):
            if type(value) is np.ndarray and value.size == 1:
                value = value.item()
            if isinstance(value, _NUMBERS):
                with contextlib.suppress(OverflowError):
                    self.info.add(f"{prefix}{key}"[:_LONGEST_KEY], float(value))
            elif isinstance(value, dict) and depth > 1:
                self.record(value, f"{prefix}{key}/", depth - 1)

    def post(self, letter: Any) -> None:
        self.letters[self.env] = seal(letter)

    def rows(self, behaviour: str) -> Records:
        return self._rows[behaviour][: self.counts[behaviour]]

    def clear(self) -> None:
        self.counts, self.letters = dict.fromkeys(self.counts, 0), {}

    def non_finite(self) -> dict[int, str]:
        """For each env that gave NaN or infinity: the field and its value."""
        return dict(self._non_finite())

    def withdraw(self, env: int, only_waiting: bool) -> None:
        """Remove `env`'s rows, or only those of them that ask for an action."""
        for behaviour in self.counts:
            rows = self.rows(behaviour)
            ended = (rows["status"] > Status.MIDDLE) & only_waiting
            kept = rows[(rows["env"] != env) | ended]
            rows[: len(kept)], self.counts[behaviour] = kept, len(kept)
            self.waiting[behaviour] = [other for other in self.waiting[behaviour] if other != env]

    def _non_finite(self) -> Iterator[tuple[int, str]]:
        for behaviour, fields in self._float_fields.items():
            # One test over the raw bytes clears the usual round. Other fields can only alarm it.
            finite = np.isfinite(self._as_floats[behaviour][: self.counts[behaviour]])
            if b"\0" not in finite.tobytes():
                continue
            rows = self.rows(behaviour)
            for name in fields:
                finite = np.isfinite(rows[name])
                if not finite.all():
                    for row, *index in np.argwhere(~finite)[::-1].tolist():
                        place = name if name == "reward" or not index else f"{name}{index}"
                        yield int(rows["env"][row]), f"{place} is {rows[name][row, *index]}"

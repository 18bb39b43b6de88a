"""`Buffer`: the experience that an agent learns from, whether a collector or a user fills it."""

import weakref
from collections.abc import Callable
from typing import Protocol

from paceline.core.policy import StateSize
from paceline.core.specs import Spec
from paceline.errors import InputError
from paceline.replay.adder import Adder
from paceline.replay.hindsight import EpisodeIndex
from paceline.replay.recording import Recording
from paceline.replay.staging import Retrace, StagedSteps, Staging
from paceline.replay.storage import Cursor, ReplayStorage
from paceline.settings.base import Settings
from paceline.settings.values import Count


class BufferReader(Protocol):
    """What a buffer needs from the `Agent` that learns from it."""

    spec: Spec
    memory: int
    steps: int

    @property
    def state_size(self) -> StateSize: ...

    @property
    def retrace(self) -> Retrace: ...


class _Arguments(Settings):
    capacity: Count


class Buffer(ReplayStorage, Adder):
    """The latest `capacity` steps. It takes its spaces from the first agent that learns from it."""

    def __init__(self, capacity: int = 1_000_000) -> None:
        super().__init__(_Arguments(capacity=capacity).capacity)
        self._staging = Staging(self.capacity)
        self._recordings: list[Recording] = []  # Stored once an agent supplies the spaces.
        self._reader: Callable[[], BufferReader | None] = lambda: None  # A weak reference.
        self.episodes = EpisodeIndex()
        """For hindsight replay. It costs nothing until it is used."""
        self._cursors = weakref.WeakKeyDictionary[BufferReader, Cursor]()

    def __len__(self) -> int:
        waiting = len(self._staging.waiting) + sum(x.steps for x in self._recordings)
        return min(super().__len__() + waiting, self.capacity)

    def add_episodes(self, episodes: Recording) -> None:
        """Add what `read_episodes` returned. Its steps are replayed, but trigger no updates."""
        if not isinstance(episodes, Recording):
            raise InputError("add_episodes takes what paceline.read_episodes(path) returns.")
        if episodes.steps + sum(x.steps for x in self._recordings) > self.capacity:
            raise InputError(
                f"{episodes.source} has {episodes.steps:,} steps, and there is room for "
                f"{self.capacity:,} in all. Raise the buffer's capacity (replay_size)."
            )
        self._recordings.append(episodes)

    def attach(self, agent: BufferReader) -> StagedSteps | None:
        """Switch to `agent`'s cursor for `take_new`. Stores and returns any hand-added steps."""
        spec = agent.spec
        if self.layout not in (None, (spec.row_dtype, spec.decision_dtype(agent.memory))):
            raise InputError(
                "This buffer was filled for an agent with other spaces or another memory. "
                "Give this agent a buffer of its own."
            )
        if (reader := self._reader()) is not agent:
            if reader is not None:
                self._cursors[reader] = self.cursor
            # A trained agent, such as a reloaded one, continues from the previous reader's cursor.
            self.cursor = self._cursors.get(agent, self.cursor if agent.steps else Cursor())
            self._reader = weakref.ref(agent)
        while self._recordings:
            self.preload(self._recordings.pop(0).segment(spec, agent.memory))
        if not self._staging.waiting:
            return None
        batch = self._staging.take(spec, agent.state_size, agent.retrace)
        self.steps += batch.dropped
        self.set_masks(self.extend(batch.segment)[batch.has_mask], batch.masks[batch.has_mask])
        return batch

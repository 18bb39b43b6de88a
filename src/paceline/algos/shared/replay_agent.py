"""What the off-policy algorithms share: warm-up, and the number of gradient steps that are due."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping

import jax
import numpy as np

from paceline.agents.agent import Progress
from paceline.algos.shared.network_agent import NetworkAgent, Weights
from paceline.core import seeds
from paceline.core.rows import Array
from paceline.nets.gradient_steps import Context
from paceline.replay.buffer import Buffer
from paceline.replay.storage import Transitions

_BYTES_AT_ONCE = 2**26


class ReplayAgent(NetworkAgent[Weights]):
    _due = 0.0
    """Gradient steps that are due and not yet taken. The fraction carries over."""

    @abstractmethod
    def _replay(self, buffer: Buffer, context: Context, count: int) -> dict[str, Array]:
        """Sample, and take `count` gradient steps in one compiled call."""

    def update(self, buffer: Buffer, updates: int | None = None) -> Iterator[Progress]:
        self.cadence = self.algorithm.cadence(self.steps + self.steps_elsewhere)
        new_steps, ids = buffer.new_steps, buffer.take_new()
        at_once = max(1, _BYTES_AT_ONCE // (self.spec.row_dtype.itemsize * self._frames))
        for start in range(0, len(ids), at_once):
            self._observe(buffer.transitions(ids[start : start + at_once], frames=self._frames))
        if updates is None:
            self._due += self.cadence.updates_between(buffer.steps - new_steps, buffer.steps)
        remaining = updates or math.floor(self._due + 1e-6)
        yield Progress(0, remaining, {})
        while remaining:
            count = min(remaining, self.updates_per_call)
            outputs = self._replay(buffer, self._context(), count)
            remaining -= count
            self._due -= count if updates is None else 0
            yield self._progress(outputs, remaining)

    def _observe(self, steps: Transitions) -> None:
        """Update the normaliser. Called once for each new step, before it can be replayed."""
        self.normalizer.observe(steps.obs)

    def arrays(self) -> dict[str, Array]:
        return super().arrays() | {"updates_owed": np.array(self._due)}

    def restore(self, arrays: Mapping[str, Array]) -> None:
        super().restore(arrays)
        self._due = float(arrays["updates_owed"])

    @property
    def _is_untrained(self) -> bool:
        """Whether to act at random: during warm-up, unless the weights come from a trained run."""
        if self.steps >= self.cadence.warmup_steps or self.updates:
            return False
        # Weights from `initialize_from` come with their optimiser, whose step counts are not zero.
        counts = (x for x in jax.tree.leaves(self.state.optimizer) if x.dtype == np.int32)
        return not any(map(np.any, map(np.asarray, counts)))

    def _generator(self) -> np.random.Generator:
        """For the next compiled call. It depends on counts alone, so there is no state to save."""
        return seeds.generator(self.seed, "replay", self.updates)

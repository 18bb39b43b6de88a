"""DreamerV3's settings, and the agent, which samples sequences from replay."""

import math
import weakref
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

import jax
import numpy as np
from pydantic import Field, model_validator

from paceline.agents.agent import Cadence
from paceline.algos.dreamerv3 import losses, maths, predictions
from paceline.algos.dreamerv3.heads import DreamerActor, DreamerNetworks
from paceline.algos.dreamerv3.losses import LOSS_WEIGHTS
from paceline.algos.dreamerv3.sizes import SIZES, SizeName
from paceline.algos.shared.replay_agent import ReplayAgent
from paceline.algos.shared.settings import GradientAlgorithm
from paceline.core import seeds
from paceline.core.codecs import ActionCodec
from paceline.core.rows import Array
from paceline.core.specs import Spec
from paceline.nets import runtime
from paceline.nets.gradient_steps import Context, cached_partial
from paceline.nets.normalizers import Normalizer
from paceline.nets.optimizers import DEFAULT, Optimizer
from paceline.replay import sequences
from paceline.replay.buffer import Buffer
from paceline.replay.sequences import RecurrentStateCache, SequenceBatch
from paceline.settings.base import SettingError
from paceline.settings.schedule import LiveNonNegative, LivePositive, LiveShare, Schedule
from paceline.settings.values import Count, Whole

_MAX_CACHE_BYTES = 2**30


class DreamerV3(GradientAlgorithm):
    """The defaults suit a CPU. The preset "paper" has the paper's."""

    structural_keys = ("size",)
    losses = "loss", "value_mean", "entropy", "kl", "reward_loss", *LOSS_WEIGHTS
    earlier_values: ClassVar[Mapping[str, Any]] = {"reward_loss_coef": 1.0}

    size: SizeName = "tiny"
    """tiny, 1M to 200M, or XS to XL."""
    training_ratio: LivePositive = 32.0
    """Replayed steps for each env step."""
    batch_size: Count = 8
    """Sequences in one gradient step."""
    batch_length: Annotated[Count, Field(ge=2)] = 16
    """Steps in each sequence, and so how far back it can learn to remember."""
    horizon: Annotated[Count, Field(le=1000)] = 15
    """Steps that are imagined from each replayed one."""
    lr: LiveNonNegative = Schedule(start=1e-3, end=1e-4)
    lr_warmup: Count = 100
    """Gradient steps over which the rate rises to `lr`."""
    gamma: LiveShare = 1 - 1 / 333
    gae_lambda: LiveShare = 0.95
    """The lambda of the lambda returns."""
    entropy_coef: LiveNonNegative = 3e-4
    reward_loss_coef: LiveNonNegative = 30.0
    """The weight of reward prediction in the world model's loss."""
    tau: LiveShare = 0.02
    """How far the slow critic moves at each gradient step."""
    warmup_steps: Whole = 1024
    """Steps before learning starts."""
    replay_size: Count = 1_000_000
    """The size of the replay buffer, in steps."""
    update_every: Count = 32
    """Env steps between updates. It does not change the number of gradient steps."""

    @model_validator(mode="after")
    def _batch_fits_replay(self) -> Self:
        if self.replay_size < (rows := self.batch_size * self.batch_length):
            message = f"replay_size should be at least one batch: {rows:,} steps."
            raise SettingError(message, "replay_size")
        return self

    def _reconciled(self, values: dict[str, Any]) -> dict[str, Any]:
        """Wider layers need a lower rate."""
        default, lr = type(self).model_fields["lr"].default, values["lr"]
        if self._were_chosen("lr") or getattr(lr, "start", lr) != default.start:
            return values
        scale = SIZES["tiny"].width / SIZES[values["size"]].width
        if not isinstance(lr, Schedule):
            return values | {"lr": scale * lr}
        ends = {"start": scale * default.start, "end": scale * default.end}
        return values | {"lr": lr.model_copy(update=ends)}

    def optimizers(self) -> dict[str, Optimizer]:
        return {DEFAULT: maths.laprop}

    def cadence(self, step: int = 0) -> Cadence:
        ratio = self.live_values(step)["training_ratio"] / (self.batch_size * self.batch_length)
        return Cadence(self.update_every, ratio, self.warmup_steps, self.replay_size)

    def new_normalizer(self, spec: Spec) -> Normalizer:
        """Symlog and two-hot take the place of running statistics."""
        return Normalizer(spec, observations=False, rewards=False)

    def create(self, spec: Spec, seed: int) -> "DreamerAgent":
        ActionCodec.of(spec).require_bounds("DreamerV3")
        return DreamerAgent(self, spec, seed)


class DreamerAgent(ReplayAgent[DreamerNetworks]):
    algorithm: DreamerV3

    def __init__(self, dreamer: DreamerV3, spec: Spec, seed: int) -> None:
        runtime.start()
        networks = DreamerNetworks.new(seeds.generator(seed, "weights"), spec, SIZES[dreamer.size])
        self._rows_per_step = dreamer.batch_length * (1 + dreamer.horizon / 2)
        self._state_caches = weakref.WeakKeyDictionary[Buffer, RecurrentStateCache]()
        slow = losses.MovingAverages(networks.critic, np.zeros(2, np.float32))
        super().__init__(dreamer, spec, seed, networks, slow)

    def value(self, obs: Any, state: Any = None, mask: Any = None) -> float:
        """The discounted return that the agent expects from `obs`."""
        x, _ = self._encode(obs, state, mask)
        return float(maths.bin_mean(self.state.weights.critic(x))[0])

    def pictures(self, buffer: Buffer) -> dict[str, Array]:
        """What the model predicts from the actions alone, beside what happened."""
        if buffer.layout is None or not len(buffer):  # Hand-added steps wait for `learn`.
            return {}
        rng = seeds.generator(self.seed, "pictures", self.updates)
        _, batch = self._sample(buffer, rng, (1, predictions.EXAMPLES, predictions.LENGTH))
        batch = jax.tree.map(lambda x: x[0], batch)
        forecast = predictions.forecast(self.state.weights, self.normalizer.features, batch)
        return predictions.plot(forecast)

    def clone(self) -> Self:
        clone = super().clone()
        clone._state_caches = weakref.WeakKeyDictionary()
        return clone

    def _replay(self, buffer: Buffer, context: Context, count: int) -> dict[str, Array]:
        dreamer, rng = self.algorithm, self._generator()
        # Start enough sequences among the newest rows that each new step is soon replayed.
        share = 1 / (self.cadence.updates_per_step * dreamer.batch_length)
        fresh = math.floor((self.updates + count) * share) - math.floor(self.updates * share)
        shape = count, dreamer.batch_size, dreamer.batch_length
        ids, batch = self._sample(buffer, rng, shape, min(fresh, count * dreamer.batch_size // 2))
        inputs = losses.DreamerBatch(batch, rng.integers(2**32, size=(count, 2), dtype=np.uint32))
        context.settings["lr_warmup"] = np.float32(dreamer.lr_warmup)
        step = cached_partial(losses.gradient_step, dreamer.horizon)
        outputs = self._train(step, inputs, context)
        self._state_cache(buffer).put(ids, outputs["memory"])
        return outputs

    def _sample(
        self, buffer: Buffer, rng: np.random.Generator, shape: tuple[int, int, int], fresh: int = 0
    ) -> tuple[Array, SequenceBatch]:
        """Ids, and their rows. Every array starts with [count, length, batch_size]."""
        count, batch_size, length = shape
        drawn = sequences.sample_rows(buffer, rng, count * batch_size, length, fresh)
        ids, jumps = (x.reshape(length, batch_size, count).transpose(2, 0, 1) for x in drawn)
        batch = sequences.read_sequences(buffer, ids, jumps)
        stored = batch.memory[..., : self.state.weights.trunk.memory]
        return ids, batch._replace(memory=self._state_cache(buffer).get(ids, stored))

    def _state_cache(self, buffer: Buffer) -> RecurrentStateCache:
        if buffer not in self._state_caches:
            width = self.state.weights.trunk.memory
            slots = min(2 * buffer.capacity, _MAX_CACHE_BYTES // (4 * width))
            self._state_caches[buffer] = RecurrentStateCache(slots, width)
        return self._state_caches[buffer]

    def _head(self) -> DreamerActor:
        return self.state.weights.actor

"""What the agents that learn values share: their streams of reward, and their guides.

The first stream is the env's. Each learned signal adds one, with its own strength and gamma.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from paceline.algos.rewards import base as signals
from paceline.algos.rewards.curiosity import Curiosity
from paceline.algos.rewards.gail import GAIL
from paceline.algos.rewards.rnd import RND
from paceline.algos.shared import cloning
from paceline.algos.shared.network_agent import (
    Context,
    NetworkAgent,
    State,
    Weights,
    from_arrays,
    new_state,
    to_arrays,
)
from paceline.algos.shared.settings import GuidedAlgorithm, ValueAlgorithm
from paceline.core import seeds
from paceline.core.batching import in_blocks
from paceline.core.rows import Array
from paceline.core.specs import Spec
from paceline.replay.storage import Transitions

_MODELS: dict[str, Any] = {"gail": GAIL, "curiosity": Curiosity, "rnd": RND}

Draw = Callable[[np.random.Generator, tuple[int, ...]], Transitions]
"""Gives random steps of the agent's own, in the shape that is asked for."""


class ValueAgent(NetworkAgent[Weights]):
    algorithm: ValueAlgorithm

    def __init__(
        self, algorithm: ValueAlgorithm, spec: Spec, seed: int, weights: Weights, target: Any = None
    ) -> None:
        self._models: dict[str, State[Any]] = {}
        for name in algorithm.signals:
            rng, inputs = seeds.generator(seed, name), weights.trunk.spec
            paths = [(name,), *((name, n) for n in range(1, _MODELS[name].encoder_count))]
            encoders = [algorithm.new_encoder(rng, inputs, seeds.derive(seed, *x)) for x in paths]
            self._models[name] = new_state(_MODELS[name](rng, algorithm, inputs, *encoders))
        self._rows_per_step *= 1 + len(self._models)
        super().__init__(algorithm, spec, seed, weights, target)

    @abstractmethod
    def _values(self, x: jax.Array, mask: Array) -> jax.Array:
        """[N, streams], in the units of `_weighted`, from the trunk's output."""

    def value(self, obs: Any, state: Any = None, mask: Any = None) -> float:
        """The discounted return that the agent expects from `obs`, in the env's own units."""
        values = np.asarray(self._values(*self._perceive(obs, state, mask)))
        return float(self._in_envs_units(values[0, 0]))

    def arrays(self) -> dict[str, Array]:
        return super().arrays() | to_arrays({"signals": self._models})

    def restore(self, arrays: Mapping[str, Array]) -> None:
        super().restore(arrays)
        self._models = from_arrays({"signals": self._models}, arrays)["signals"]

    # Streams

    def _rewards(self, steps: Transitions) -> Array:
        """[N, streams] for N steps, unscaled."""
        if not self._models:
            return steps.reward
        models = tuple(self._models[name].weights for name in self.algorithm.signals)
        context, block = self._context(), self.algorithm.batch_size
        paid = in_blocks(
            lambda part: signals.pay(models, part, context),
            block,
            len(steps.reward),
            signals.Steps.of(steps),
        )
        return np.concatenate([steps.reward, paid.by_model], axis=1)

    def _measured(self, rewards: Array) -> Array:
        """What each stream's scale is taken from: unscaled rewards or returns, [N, streams]."""
        if self.algorithm.normalize_rewards == "together":
            return np.broadcast_to((rewards @ self._strengths())[:, None], rewards.shape)
        return rewards

    def _weighted(self, rewards: Array) -> Array:
        """[..., streams], normalised and then multiplied by each stream's strength."""
        return self.normalizer.rewards(rewards) * self._strengths()

    def _strengths(self) -> Array:
        settings, names = self.live_settings(), ("extrinsic", *self.algorithm.signals)
        return np.array([settings.get(name, 1.0) for name in names], np.float32)

    def _in_envs_units(self, values: Any) -> Any:
        """For values of the first stream."""
        return values * self.normalizer.reward_scale[0] / (self._strengths()[0] or math.inf)

    def _gammas(self) -> Array:
        """[streams]"""
        own = (getattr(self.algorithm, f"{name}_gamma") for name in self.algorithm.signals)
        return np.array([self.live_settings()["gamma"], *own])

    def _ends(self, terminated: Array) -> Array:
        """[N] -> [N, streams]: where nothing more is to be earned."""
        is_episodic = [True, *(_MODELS[name].is_episodic for name in self.algorithm.signals)]
        return np.asarray(terminated[:, None] & np.array(is_episodic))

    # Guides

    def _shown(self, count: int) -> cloning.Shown | None:
        """What `count` gradient steps are to clone, if anything."""
        algorithm = self.algorithm
        if not isinstance(algorithm, GuidedAlgorithm) or algorithm.cloning is None:
            return None
        rng = seeds.generator(self.seed, "cloning", self.updates)
        rows = algorithm.cloning_batch_size or algorithm.batch_size
        return cloning.draw(self.demos, rng, count, rows, algorithm)

    def _teach_signals(self, draw: Draw, context: Context, count: int) -> dict[str, Array]:
        """The reward models' gradient steps that go with the policy's next `count`."""
        if not self._models:
            return {}
        ratio, outputs = context.settings["signal_updates"], dict[str, Array]()
        owed = math.ceil((self.updates + count) * ratio) - math.ceil(self.updates * ratio)
        rng = seeds.generator(self.seed, "signals", self.updates)
        for done in range(0, owed, self.updates_per_call):
            shape = min(owed - done, self.updates_per_call), self.algorithm.batch_size
            own = signals.Steps.of(draw(rng, shape))
            for name in self.algorithm.signals:
                outputs |= self._teach(name, own, rng, context)
        return outputs

    def _teach(
        self, name: str, own: signals.Steps, rng: np.random.Generator, context: Context
    ) -> dict[str, Array]:
        shape, shown = own.terminated.shape, None
        if _MODELS[name].imitates:
            shown = signals.Steps.of(self.demos.random_steps(rng, shape))
        lesson = signals.Lesson(
            own, shown, rng.integers(2**32, size=(shape[0], 2), dtype=np.uint32)
        )
        context = context._replace(
            settings=context.settings | {"lr": context.settings[f"{name}_lr"]}
        )
        state, outputs = self._descended(signals.gradient_step, self._models[name], lesson, context)
        self._models = self._models | {name: state}  # A twin may share the old dict.
        return {f"{name}_{key}": x for key, x in outputs.items()}

    def _reward_means(self, rewards: Array) -> dict[str, Array]:
        """For the metrics, from the unscaled rewards, [N, streams]."""
        means = rewards[:, self.spec.streams :].mean(axis=0, keepdims=True).T
        return {f"{name}_reward": x for name, x in zip(self.algorithm.signals, means, strict=True)}

"""What every JAX agent has: weights, an optimiser, a normaliser, and compiled updates."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from paceline.data.agent import Agent, Algorithm, Cadence, Policy, Progress
from paceline.data.rows import Array
from paceline.data.specs import Spec
from paceline.errors import InputError, RunError
from paceline.nets import compiled, runtime
from paceline.nets.layers import Activation
from paceline.nets.normalizers import Features, Normalizer
from paceline.settings.schedule import LiveNonNegative
from paceline.settings.values import Count, Share, Widths

# A compiled call cannot be interrupted, so each is kept to some tens of milliseconds.
_OPERATIONS_PER_CALL = 4e9
_MOST_UPDATES_PER_CALL = 256

Weights = TypeVar("Weights")


class NetworkAlgorithm(Algorithm):
    """The settings that mean the same in every algorithm. Each gives its own defaults."""

    structural_keys = "hidden", "activation", "dueling", "normalize", "normalize_rewards"

    hidden: Widths
    """The widths of the hidden layers."""
    activation: Activation
    lr: LiveNonNegative
    batch_size: Count
    """Rows in one gradient step."""
    gamma: Share = 0.99
    normalize: bool = True
    """Standardise observations with running statistics."""
    normalize_rewards: bool = True
    """Divide rewards by a running measure of their size."""


class State(NamedTuple, Generic[Weights]):
    """What a gradient step changes."""

    weights: Weights
    optimizer: Any
    target: Any = None
    """A slow copy of some of the weights, for algorithms that have one."""


class Context(NamedTuple):
    """What a gradient step only reads. Numbers are traced, so changing one compiles nothing."""

    features: Features
    settings: dict[str, Any]


class NetworkAgent(Agent, Generic[Weights]):
    algorithm: NetworkAlgorithm

    def __init__(
        self,
        algorithm: NetworkAlgorithm,
        spec: Spec,
        seed: int,
        cadence: Cadence,
        weights: Weights,
        target: Any = None,
    ) -> None:
        super().__init__(algorithm, spec, seed)
        runtime.start()
        self.cadence = cadence
        self.state: State[Weights] = jax.device_put(
            State(weights, compiled.adam_init(weights), target)
        )
        self.normalizer = Normalizer(spec, algorithm.normalize, algorithm.normalize_rewards)
        self.updates_per_call = self._choose_updates_per_call()
        self._policy: tuple[tuple[Any, ...], Policy] | None = None

    @abstractmethod
    def _make_policy(self) -> Policy: ...

    @abstractmethod
    def _values(self, features: jax.Array, mask: Array) -> jax.Array:
        """[N, streams], in normalised rewards."""

    def policy(self) -> Policy:
        sources = self.state, self.normalizer.features, self.algorithm
        if self._policy is None or any(
            a is not b for a, b in zip(sources, self._policy[0], strict=True)
        ):
            self._policy = sources, self._make_policy()
        return self._policy[1]

    def value(self, obs: Any, mask: Any = None) -> float:
        """The discounted return that the agent expects from `obs`, in the env's own units."""
        batch, masks = self._batch_of_one(obs, mask)
        values = self._values(self.normalizer.features(batch), masks)
        return float(np.sum(np.asarray(values) * self.normalizer.reward_scale))

    def arrays(self) -> dict[str, Array]:
        state = {_name(path): np.asarray(x) for path, x in jax.tree.leaves_with_path(self.state)}
        return state | {f"normalizer/{k}": v for k, v in self.normalizer.arrays().items()}

    def restore(self, arrays: Mapping[str, Array]) -> None:
        for name, own in self.arrays().items():
            if name not in arrays or arrays[name].shape != own.shape:
                found = f"shape {arrays[name].shape}" if name in arrays else "nothing"
                raise InputError(
                    f"The saved agent does not fit this one: for {name} of shape {own.shape} it "
                    f"has {found}. Use the same algorithm, spaces, hidden and normalize."
                )
        state = jax.tree.map_with_path(lambda path, _: arrays[_name(path)], self.state)
        self.state = jax.device_put(state)
        self.normalizer.restore({k.removeprefix("normalizer/"): v for k, v in arrays.items()})

    def _context(self) -> Context:
        """Every real-valued setting, with schedules as they stand at `self.steps`."""
        settings = {key: value for key, value in self.algorithm if isinstance(value, float)}
        settings |= self.algorithm.live_values(self.steps)
        return Context(self.normalizer.features, {k: np.float32(v) for k, v in settings.items()})

    def _descend(
        self, step: Callable[..., Any], batches: Any, context: Context, count: int
    ) -> dict[str, Array]:
        """Take `count` gradient steps in one call. `batches` is [updates_per_call, ...]."""
        state, outputs, is_finite = compiled.repeat(step, self.state, batches, context, count)
        if not np.asarray(is_finite):
            raise RunError(
                f"The loss became NaN or infinite near step {self.steps:,}. The last finite "
                "weights are kept. Lower lr, and keep normalize and normalize_rewards on."
            )
        self.state = state
        self.updates += count
        return {key: np.asarray(value)[:count] for key, value in outputs.items()}

    def _progress(self, outputs: dict[str, Array], context: Context, remaining: int) -> Progress:
        metrics = {key: float(x.sum()) / len(x) for key, x in outputs.items() if x.ndim == 1}
        settings = {key: float(context.settings[key]) for key in self.algorithm.live_keys()}
        return Progress(len(outputs["loss"]), remaining, metrics | settings)

    def _choose_updates_per_call(self) -> int:
        """From the settings alone, since it decides which rows are sampled together."""
        operations = 6 * self.state.optimizer.mu.size * self.algorithm.batch_size
        most = max(1, min(int(_OPERATIONS_PER_CALL / operations), _MOST_UPDATES_PER_CALL))
        usual = math.ceil(self.cadence.segment_steps * self.cadence.updates_per_step * (1 - 1e-9))
        return math.ceil(usual / math.ceil(usual / most))


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")

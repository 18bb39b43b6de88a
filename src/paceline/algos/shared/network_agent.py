"""What every JAX agent has: a trunk, weights, an optimiser, a normaliser, and compiled updates."""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import jax
import numpy as np

from paceline.agents.agent import Agent, Progress
from paceline.algos.shared.exploration import Exploring, Rule
from paceline.algos.shared.settings import GradientAlgorithm
from paceline.core.policy import Decision, Policy
from paceline.core.rows import Array, Observations
from paceline.core.specs import Spec
from paceline.errors import DivergedError, InputError
from paceline.nets import gradient_steps
from paceline.nets.normalizers import Features
from paceline.nets.policy import CompiledPolicy, Head, Parts, Perception

# A compiled call cannot be interrupted, so each is kept to some tens of milliseconds.
_OPERATIONS_PER_CALL = 4e9
_MOST_UPDATES_PER_CALL = 256


class Trunk(Perception, Protocol):
    def operations(self) -> float:
        """The arithmetic in one row that a count of weights would miss."""


class HasTrunk(Protocol):
    @property
    def trunk(self) -> Trunk: ...


Weights = TypeVar("Weights", bound=HasTrunk)
Tree = TypeVar("Tree")


class State(NamedTuple, Generic[Tree]):
    """What a gradient step changes."""

    weights: Tree
    optimizer: Any
    target: Any = None
    """A slow copy of some of the weights, for algorithms that have one."""


class Context(NamedTuple):
    """What a gradient step only reads. Numbers are traced, so changing one compiles nothing."""

    features: Features
    settings: dict[str, Any]


class NetworkAgent(Agent, Generic[Weights]):
    algorithm: GradientAlgorithm
    _rows_per_step = 1.0
    """How many observations a gradient step reads for each row of its batch."""

    def __init__(
        self,
        algorithm: GradientAlgorithm,
        spec: Spec,
        seed: int,
        weights: Weights,
        target: Any = None,
    ) -> None:
        super().__init__(algorithm, spec, seed)
        self._rule = Rule(algorithm.exploration) if algorithm.exploration else None
        self.cadence = algorithm.cadence()
        self.memory = weights.trunk.memory + (self._rule.memory if self._rule else 0)
        self.state: State[Weights] = new_state(weights, target)
        self.normalizer = algorithm.new_normalizer(weights.trunk.spec)
        self.updates_per_call = self._choose_updates_per_call()
        self._policy: tuple[tuple[Any, ...], CompiledPolicy] | None = None

    @abstractmethod
    def _head(self) -> Head:
        """The current weights' way of acting."""

    @property
    def _noise_steps(self) -> int:
        return 1

    def policy(self) -> Policy:
        if self._rule is None:
            return self.compiled_policy()
        facts = self.spec, self.steps, self.live_settings(), self._noise_steps
        return Exploring(self.compiled_policy(), self._rule, *facts)

    def retrace(
        self, obs: Observations, mask: Array, memory: Array, continuous: Array, discrete: Array
    ) -> Decision:
        if not self.state.weights.trunk.memory and self.cadence.replay_size is not None:
            return Decision(continuous, discrete)  # Replay has no use for likelihoods.
        review = self.compiled_policy().review(obs, mask, memory, continuous, discrete)
        return Decision(continuous, discrete, review.log_prob, review.memory)

    def twin(self) -> Self:
        twin = copy.copy(self)  # Weights are immutable, so they can be shared.
        twin.normalizer = copy.deepcopy(self.normalizer)
        return twin

    def arrays(self) -> dict[str, Array]:
        statistics = {f"normalizer/{k}": v for k, v in self.normalizer.arrays().items()}
        return to_arrays(self.state) | statistics

    def restore(self, arrays: Mapping[str, Array]) -> None:
        for name, own in self.arrays().items():
            if name not in arrays or arrays[name].shape != own.shape:
                found = f"shape {arrays[name].shape}" if name in arrays else "nothing"
                raise InputError(
                    f"The saved agent does not fit this one: for {name} of shape {own.shape} it "
                    f"has {found}. Use the same algorithm, spaces, networks and reward signals."
                )
        self.state = from_arrays(self.state, arrays)
        self.normalizer.restore({k.removeprefix("normalizer/"): v for k, v in arrays.items()})

    def compiled_policy(self) -> CompiledPolicy:
        state, features, cached = self.state, self.normalizer.features, self._policy
        sources = id(state), id(features), id(self.algorithm), self.steps + self.steps_elsewhere
        if cached is None or cached[0][:4] != sources:
            parts = Parts(features, state.weights.trunk, self._head())
            policy = CompiledPolicy(parts, self.spec, self._noise_steps)
            # The objects are held as well, so that their ids are not used again.
            cached = self._policy = (*sources, state, self.algorithm), policy
        return cached[1]

    def _perceive(self, obs: Any, state: Any, mask: Any) -> tuple[jax.Array, Array]:
        """The trunk's output for one of the env's own observations, and its mask."""
        states = None if state is None else np.asarray(state)[None]
        batch, masks, memory = self._inputs([obs], [mask], states)
        return self.state.weights.trunk(self.normalizer.features(batch), memory)[0], masks

    def _context(self) -> Context:
        """Every real-valued setting, with schedules as they stand."""
        settings = {key: value for key, value in self.algorithm if isinstance(value, float)}
        settings |= self.live_settings()
        return Context(self.normalizer.features, {k: np.float32(v) for k, v in settings.items()})

    def _descend(
        self, step: Callable[..., Any], batches: Any, context: Context
    ) -> dict[str, Array]:
        """One gradient step for each of `batches`, [up to updates_per_call, ...], in one call."""
        self.state, outputs = self._descended(step, self.state, batches, context)
        return outputs

    def _descended(
        self, step: Callable[..., Any], state: State[Tree], batches: Any, context: Context
    ) -> tuple[State[Tree], dict[str, Array]]:
        after, outputs = gradient_steps.descend(
            step, state, batches, context, self.updates_per_call
        )
        if after is None:
            raise DivergedError(
                f"The loss became NaN or infinite near step {self.steps:,}. "
                "Lower lr, and keep normalize and normalize_rewards on."
            )
        return after, outputs

    def _progress(self, outputs: dict[str, Array], remaining: int) -> Progress:
        metrics = {key: float(x.sum()) / len(x) for key, x in outputs.items() if x.ndim == 1}
        return Progress(len(outputs["loss"]), remaining, metrics)

    def _choose_updates_per_call(self) -> int:
        """From the settings alone, since it decides which rows are sampled together."""
        forward = 2 * self.state.optimizer.mu.size + self.state.weights.trunk.operations()
        operations = 3 * forward * self.algorithm.batch_size * self._rows_per_step
        most = max(1, min(int(_OPERATIONS_PER_CALL / operations), _MOST_UPDATES_PER_CALL))
        usual = math.ceil(self.cadence.segment_steps * self.cadence.updates_per_step * (1 - 1e-9))
        return math.ceil(usual / math.ceil(usual / most))


def new_state(weights: Tree, target: Any = None) -> State[Tree]:
    state: State[Tree] = jax.device_put(State(weights, gradient_steps.adam_init(weights), target))
    return state


def to_arrays(tree: Any) -> dict[str, Array]:
    return {_name(path): np.asarray(x) for path, x in jax.tree.leaves_with_path(tree)}


def from_arrays(like: Tree, arrays: Mapping[str, Array]) -> Tree:
    tree: Tree = jax.device_put(jax.tree.map_with_path(lambda path, _: arrays[_name(path)], like))
    return tree


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")

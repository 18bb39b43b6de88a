"""What every JAX agent has: a trunk, weights, an optimiser, a normaliser, and compiled updates."""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Generic, NamedTuple, Protocol, Self, TypeVar

import jax
import numpy as np
from pydantic import Field, model_validator

from paceline.algos.exploration import Exploring, Rule
from paceline.data import seeds
from paceline.data.agent import Agent, Cadence, Progress
from paceline.data.algorithm import Algorithm
from paceline.data.policy import Decision, Policy
from paceline.data.rows import Array, Observations
from paceline.data.specs import Spec
from paceline.errors import InputError, RunError
from paceline.nets import descent, runtime
from paceline.nets.encoders import StandardEncoder, UsersEncoder, as_entities
from paceline.nets.images import CnnName
from paceline.nets.layers import Activation
from paceline.nets.normalizers import Features, Normalizer
from paceline.nets.policy import CompiledPolicy, Head, Parts
from paceline.nets.trunk import Trunk
from paceline.settings.base import SettingError
from paceline.settings.parts import OptionalPart
from paceline.settings.schedule import LiveNonNegative, LiveShare
from paceline.settings.values import Count, Whole, Widths

# A compiled call cannot be interrupted, so each is kept to some tens of milliseconds.
_OPERATIONS_PER_CALL = 4e9
_MOST_UPDATES_PER_CALL = 256


class HasTrunk(Protocol):
    @property
    def trunk(self) -> Trunk: ...


Weights = TypeVar("Weights", bound=HasTrunk)


class NetworkAlgorithm(Algorithm):
    """The settings that mean the same in every algorithm. Each gives its own defaults."""

    structural_keys = (
        *("hidden", "activation", "cnn", "entities", "memory", "dueling"),
        *("normalize", "normalize_rewards"),
    )

    hidden: Widths
    """The widths of the hidden layers."""
    activation: Activation
    lr: LiveNonNegative
    batch_size: Count
    """Rows in one gradient step."""
    gamma: LiveShare = 0.99
    normalize: bool = True
    """Standardise observations with running statistics."""
    normalize_rewards: bool = True
    """Divide rewards by a running measure of their size."""
    cnn: CnnName = "auto"
    entities: bool = False
    """Read each table of floats as a set of things, one in each row that is not all zeros."""
    memory: Annotated[Whole, Field(le=16_384)] = 0
    """The width of the recurrent state."""
    sequence_length: Count = 16
    """With memory, how many steps a gradient flows back through."""
    encoder: OptionalPart = None
    """An Equinox module, built as `encoder(observation_space, key=key)`."""
    exploration: OptionalPart = None
    """A function from a `Choice` to the action to take."""

    @model_validator(mode="after")
    def _network_settings_agree(self) -> Self:
        if self.encoder is not None:
            self._refuse_changes("with an encoder of your own", "cnn")
        if not self.memory:
            self._refuse_changes("without memory", "sequence_length")
        elif self._were_chosen("batch_size", "sequence_length") and (
            self.batch_size % self.sequence_length
        ):
            raise SettingError(
                f"batch_size ({self.batch_size}) should be a multiple of sequence_length "
                f"({self.sequence_length}). Change one.",
                "sequence_length",
            )
        return self

    def _reconciled(self, values: dict[str, Any]) -> dict[str, Any]:
        rows, length = values["batch_size"], values["sequence_length"]
        if not values["memory"]:
            return values
        if self._were_chosen("sequence_length"):
            return values | {"batch_size": max(1, rows // length) * length}
        return values | {"sequence_length": next(n for n in range(length, 0, -1) if not rows % n)}

    def new_trunk(self, spec: Spec, seed: int) -> Trunk:
        runtime.start()
        rng = seeds.generator(seed, "trunk")
        spec = as_entities(spec) if self.entities else spec
        encoder = (
            StandardEncoder(rng, spec, self.cnn)
            if self.encoder is None
            else UsersEncoder(self.encoder, spec, seeds.derive(seed, "encoder"))
        )
        return Trunk(rng, spec, encoder, self.memory, self.sequence_length)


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
    _rows_per_step = 1
    """How many observations a gradient step reads for each row of its batch."""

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
        self._rule = Rule(algorithm.exploration) if algorithm.exploration else None
        self.cadence = cadence
        self.memory = algorithm.memory + (self._rule.memory if self._rule else 0)
        self.state: State[Weights] = jax.device_put(
            State(weights, descent.adam_init(weights), target)
        )
        self.normalizer = Normalizer(
            weights.trunk.spec, algorithm.normalize, algorithm.normalize_rewards
        )
        self.updates_per_call = self._choose_updates_per_call()
        self._policy: tuple[tuple[Any, ...], CompiledPolicy] | None = None

    @abstractmethod
    def _head(self) -> Head:
        """The current weights' way of acting."""

    @abstractmethod
    def _values(self, x: jax.Array, mask: Array) -> jax.Array:
        """[N, streams], in normalised rewards, from the trunk's output."""

    def policy(self) -> Policy:
        if self._rule is None:
            return self.compiled_policy()
        settings = self.live_settings()
        return Exploring(self.compiled_policy(), self._rule, self.spec, self.steps, settings)

    def value(self, obs: Any, state: Any = None, mask: Any = None) -> float:
        """The discounted return that the agent expects from `obs`, in the env's own units."""
        states = None if state is None else np.asarray(state)[None]
        batch, masks, memory = self._inputs([obs], [mask], states)
        x, _ = self.state.weights.trunk(self.normalizer.features(batch), memory)
        return float(np.sum(np.asarray(self._values(x, masks)) * self.normalizer.reward_scale))

    def retrace(
        self, obs: Observations, mask: Array, memory: Array, continuous: Array, discrete: Array
    ) -> Decision:
        if not self.algorithm.memory and self.cadence.replay_size is not None:
            return Decision(continuous, discrete)  # Replay has no use for likelihoods.
        review = self.compiled_policy().review(obs, mask, memory, continuous, discrete)
        return Decision(continuous, discrete, review.log_prob, review.memory)

    def twin(self) -> Self:
        twin = copy.copy(self)  # Weights are immutable, so they can be shared.
        twin.normalizer = copy.deepcopy(self.normalizer)
        return twin

    def arrays(self) -> dict[str, Array]:
        state = {_name(path): np.asarray(x) for path, x in jax.tree.leaves_with_path(self.state)}
        return state | {f"normalizer/{k}": v for k, v in self.normalizer.arrays().items()}

    def restore(self, arrays: Mapping[str, Array]) -> None:
        for name, own in self.arrays().items():
            if name not in arrays or arrays[name].shape != own.shape:
                found = f"shape {arrays[name].shape}" if name in arrays else "nothing"
                raise InputError(
                    f"The saved agent does not fit this one: for {name} of shape {own.shape} it "
                    f"has {found}. Use the same algorithm, spaces, encoder and hidden."
                )
        state = jax.tree.map_with_path(lambda path, _: arrays[_name(path)], self.state)
        self.state = jax.device_put(state)
        self.normalizer.restore({k.removeprefix("normalizer/"): v for k, v in arrays.items()})

    def compiled_policy(self) -> CompiledPolicy:
        state, features, cached = self.state, self.normalizer.features, self._policy
        sources = id(state), id(features), id(self.algorithm), self.steps + self.steps_elsewhere
        if cached is None or cached[0][:4] != sources:
            policy = CompiledPolicy(Parts(features, state.weights.trunk, self._head()), self.spec)
            # The objects are held as well, so that their ids are not used again.
            cached = self._policy = (*sources, state, self.algorithm), policy
        return cached[1]

    def _context(self) -> Context:
        """Every real-valued setting, with schedules as they stand."""
        settings = {key: value for key, value in self.algorithm if isinstance(value, float)}
        settings |= self.live_settings()
        return Context(self.normalizer.features, {k: np.float32(v) for k, v in settings.items()})

    def _descend(
        self, step: Callable[..., Any], batches: Any, context: Context
    ) -> dict[str, Array]:
        """One gradient step for each of `batches`, [up to updates_per_call, ...], in one call."""
        state, outputs = descent.descend(step, self.state, batches, context, self.updates_per_call)
        if state is None:
            raise RunError(
                f"The loss became NaN or infinite near step {self.steps:,}. The last finite "
                "weights are kept. Lower lr, and keep normalize and normalize_rewards on."
            )
        self.state = state
        return outputs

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


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")

"""What every JAX agent has: a trunk, weights, an optimiser, a normaliser, and compiled updates."""

import copy
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import jax
import numpy as np

from paceline.agents.agent import Agent, Progress
from paceline.algos.shared.exploration import ExplorationRule, PolicyWithRule
from paceline.algos.shared.settings import GradientAlgorithm
from paceline.core import trees
from paceline.core.codecs import ObservationCodec
from paceline.core.policy import Decision, Policy
from paceline.core.rows import Array, Observations
from paceline.core.specs import Spec
from paceline.errors import DivergedError, InputError
from paceline.nets import gradient_steps
from paceline.nets.encoders.custom.interface import CustomEncoder
from paceline.nets.encoders.observations import critic_input
from paceline.nets.frames import history_size, stack_frames
from paceline.nets.gradient_steps import Context, GradientStep, TrainState, Tree
from paceline.nets.named_arrays import from_arrays, to_arrays
from paceline.nets.normalizers import Features
from paceline.nets.policy import CompiledPolicy, Head, Parts, PolicyTrunk
from paceline.nets.products import precision
from paceline.nets.trunk import Trunk
from paceline.replay.storage import Transitions
from paceline.settings.schedule import Schedule

# A compiled call cannot be interrupted, so each is kept to some tens of milliseconds.
_FLOPS_PER_CALL = 4e9
_MAX_UPDATES_PER_CALL = 256


class HasTrunk(Protocol):
    @property
    def trunk(self) -> PolicyTrunk: ...


Weights = TypeVar("Weights", bound=HasTrunk)


class StepBatch(NamedTuple):
    """What the policy saw and did in B steps. With memory, the rows are consecutive sequences."""

    obs: Observations
    mask: Array
    memory: Array
    restarts: Array  # [B], true where a row does not follow from the one before it
    continuous: Array
    discrete: Array

    @classmethod
    def of(cls, steps: Transitions, restarts: Array) -> "StepBatch":
        return cls(steps.obs, steps.mask, steps.memory, restarts, steps.continuous, steps.discrete)

    def encode(self, trunk: Trunk, features: Features) -> tuple[jax.Array, Any]:
        """The trunk's output, [B, width], and the memory afterwards."""
        return trunk.unroll(features(self.obs), self.memory, self.restarts)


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
        self._rule = ExplorationRule(algorithm.exploration) if algorithm.exploration else None
        self.cadence = algorithm.cadence()
        self.memory = weights.trunk.memory + (self._rule.memory if self._rule else 0)
        self.history = history_size(weights.trunk.spec)
        numbers = {k: v for k, v in algorithm if isinstance(v, int | float | Schedule)}
        settings = {k: v.start if isinstance(v, Schedule) else v for k, v in numbers.items()}
        self.state = TrainState.new(weights, algorithm.optimizers(), settings, target)
        self.normalizer = algorithm.new_normalizer(algorithm.network_spec(spec))
        self.updates_per_call = self._choose_updates_per_call()
        self._policy: tuple[tuple[Any, ...], CompiledPolicy] | None = None

    @abstractmethod
    def _head(self) -> Head:
        """The part of the current weights that chooses actions."""

    @property
    def _noise_steps(self) -> int:
        return 1

    def policy(self) -> Policy:
        if self._rule is None:
            return self.compiled_policy()
        return PolicyWithRule(self.compiled_policy(), self._rule, self.steps, self.live_settings())

    def retrace(
        self, obs: Observations, mask: Array, memory: Array, continuous: Array, discrete: Array
    ) -> Decision:
        if not self.state.weights.trunk.memory and self.cadence.replay_size is not None:
            return Decision(continuous, discrete)  # Off-policy learning needs no `log_prob`.
        scored = self.compiled_policy().score(obs, mask, memory, continuous, discrete)
        return Decision(continuous, discrete, scored.log_prob, scored.memory)

    def clone(self) -> Self:
        clone = copy.copy(self)  # Weights are immutable, so they can be shared.
        clone.normalizer = copy.deepcopy(self.normalizer)
        return clone

    def arrays(self) -> dict[str, Array]:
        statistics = {f"normalizer/{k}": v for k, v in self.normalizer.arrays().items()}
        return to_arrays(self.state) | statistics

    def restore(self, arrays: Mapping[str, Array]) -> None:
        for name, own in self.arrays().items():
            if name not in arrays or arrays[name].shape != own.shape:
                found = f"shape {arrays[name].shape}" if name in arrays else "nothing"
                raise InputError(
                    f"The saved agent does not fit this one: for {name} of shape {own.shape} it "
                    f"has {found}. Use the same algorithm, spaces, networks and reward models."
                )
        self.state = from_arrays(self.state, arrays)
        self.normalizer.restore({k.removeprefix("normalizer/"): v for k, v in arrays.items()})

    def distribution(self, obs: Sequence[Any], states: Array | None) -> Array:
        """`CompiledPolicy.distribution`, for a list of the env's own observations."""
        return self.compiled_policy().distribution(*self._inputs(obs, [None] * len(obs), states))

    def probabilities(self, obs: Any, state: Any = None, mask: Any = None) -> Array:
        """The policy's probability of each discrete choice, with several branches side by side."""
        if not self.spec.branches:
            raise InputError(f"probabilities is for discrete actions, and not {self.spec.actions}.")
        states = None if state is None else np.asarray(state)[None]
        columns = self.compiled_policy().distribution(*self._inputs([obs], [mask], states))[0]
        return np.asarray(np.exp(columns[-sum(self.spec.branches) :]))

    def encoder_module(self) -> Any:
        """A copy of your own `encoder`, with the weights that it has learned."""
        return self._custom_encoder().module()

    def encoder_input(self, obs: Any) -> Any:
        """A batch of observations (stacks, with `frame_stack`), as your own `encoder` gets it."""
        spec = self.state.weights.trunk.spec
        batch = ObservationCodec.of(spec).stack(trees.unbatch(obs, "obs"))
        return self._custom_encoder().argument(self.normalizer.features.only(batch)(batch))

    def _custom_encoder(self) -> CustomEncoder:
        if not isinstance(encoder := self.state.weights.trunk.encoder, CustomEncoder):
            raise InputError("This agent has the built-in encoder, and not one of your own.")
        return encoder

    def compiled_policy(self) -> CompiledPolicy:
        state, features, cached = self.state, self.normalizer.features, self._policy
        sources = id(state), id(features), id(self.algorithm), self.steps + self.steps_elsewhere
        if cached is None or cached[0][:4] != sources:
            parts = Parts(features.only(self.acting_spec.inputs), state.weights.trunk, self._head())
            policy = CompiledPolicy(parts, self.acting_spec, self._noise_steps)
            # The objects are held as well, so that their ids are not used again.
            cached = self._policy = (*sources, state, self.algorithm), policy
        return cached[1]

    @property
    def _frames(self) -> int:
        """How many observations replay must stack."""
        return self.state.weights.trunk.spec.frames

    def _encode(self, obs: Any, state: Any, mask: Any) -> tuple[jax.Array, Array]:
        """A critic's input for one of the env's own observations, and its mask."""
        weights, states = self.state.weights, None if state is None else np.asarray(state)[None]
        encoder = getattr(weights, "state_encoder", None)
        if encoder is not None and (self.spec.state or self.history):
            raise InputError(
                "This agent's critic also reads the env's state(), or earlier frames of its "
                "critic_state keys, so one observation has no value. To ask for values, train "
                "with keys as critic_state, and without frame_stack."
            )
        _, masks, states = self._inputs([obs], [mask], states)
        batch = ObservationCodec.of(self.spec).stack([obs])
        stacks, _, memory = stack_frames(weights.trunk.spec, batch, states)
        inputs = self.normalizer.features.only(stacks)(stacks)
        return critic_input(weights.trunk(inputs, memory)[0], encoder, inputs), masks

    def _context(self) -> Context:
        """With every float setting, and schedules evaluated at the current step."""
        settings = {key: value for key, value in self.algorithm if isinstance(value, float)}
        settings |= self.live_settings()
        return Context(self.normalizer.features, {k: np.float32(v) for k, v in settings.items()})

    def _train(self, step: GradientStep[Any], batches: Any, context: Context) -> dict[str, Array]:
        """One gradient step for each of `batches`, [up to updates_per_call, ...], in one call."""
        self.state, outputs = self._trained(step, self.state, batches, context)
        return outputs

    def _trained(
        self, step: GradientStep[Tree], state: Tree, batches: Any, context: Context
    ) -> tuple[Tree, dict[str, Array]]:
        """The same for any `state`. Returns the new one."""
        most = self.updates_per_call
        with precision(self.algorithm.precision):
            after, outputs = gradient_steps.run(step, state, batches, context, most)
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
        weights = self.state.weights
        forward = 2 * sum(x.size for x in jax.tree.leaves(weights)) + weights.trunk.flops()
        flops = 3 * forward * self.algorithm.batch_size * self._rows_per_step
        most = max(1, min(int(_FLOPS_PER_CALL / flops), _MAX_UPDATES_PER_CALL))
        usual = math.ceil(self.cadence.segment_steps * self.cadence.updates_per_step * (1 - 1e-9))
        return math.ceil(usual / math.ceil(usual / most))

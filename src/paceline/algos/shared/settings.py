"""The settings that mean the same in every algorithm that has them. Each gives its own defaults."""

from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from paceline.agents.agent import Algorithm, Cadence
from paceline.core import seeds
from paceline.core.specs import Spec
from paceline.errors import InputError
from paceline.nets import runtime
from paceline.nets.encoders.cnns import CnnName
from paceline.nets.encoders.custom.building import build_encoder
from paceline.nets.encoders.observations import (
    StandardEncoder,
    as_entities,
    output_width,
)
from paceline.nets.layers import Activation
from paceline.nets.normalizers import Normalizer
from paceline.nets.optimizers import DEFAULT, Optimizer, adam
from paceline.nets.products import Precision
from paceline.nets.trunk import Trunk
from paceline.settings.base import SettingError
from paceline.settings.parts import OptionalPart
from paceline.settings.schedule import LiveNonNegative, LiveShare, Strength
from paceline.settings.values import (
    Count,
    Keys,
    NonNegative,
    Positive,
    Share,
    Whole,
    Widths,
    flag_or,
)

REWARD_MODELS = "gail", "curiosity", "rnd"


class GradientAlgorithm(Algorithm):
    lr: LiveNonNegative
    """The learning rate."""
    batch_size: Count
    """Samples in one gradient step; for DreamerV3, sequences. For A2C and IMPALA it follows
    `rollout_steps`."""
    precision: Precision = "float32"
    """With `bfloat16`, learning rounds the operands of its matrix products to that type. Weights,
    sums and acting stay in float32."""
    exploration: OptionalPart = None
    """A function of your own that can replace each action."""
    obs_keys: Keys | None = None
    """The keys of a Dict observation that the agent reads. By default it reads them all."""

    def agent_spec(self, spec: Spec) -> Spec:
        if self.obs_keys is None:
            return super().agent_spec(spec)
        names = spec.inputs_under(self.obs_keys, "obs_keys") | self._learning_inputs(spec)
        return replace(spec.with_inputs(names), state=None)

    def acting_spec(self, spec: Spec) -> Spec:
        if self.obs_keys is None:
            return spec
        return spec.with_inputs(spec.inputs_under(self.obs_keys, "obs_keys"))

    def network_spec(self, spec: Spec) -> Spec:
        """`spec`, as the networks read it."""
        return spec

    def _learning_inputs(self, spec: Spec) -> set[str]:
        """The arrays that learning needs, even if `obs_keys` leaves them out."""
        return set()

    @abstractmethod
    def cadence(self, step: int = 0) -> Cadence:
        """With schedules evaluated at `step`."""

    @abstractmethod
    def new_normalizer(self, spec: Spec) -> Normalizer: ...

    def optimizers(self) -> dict[str, Optimizer]:
        """For each part of the networks, such as "critic", a function that builds its transform.

        Use module-level functions: compiled code is cached by their identity.
        """
        return {DEFAULT: adam}


class NetworkAlgorithm(GradientAlgorithm):
    """Its networks are an encoder, any memory, and dense layers."""

    structural_keys: ClassVar[tuple[str, ...]] = (
        *("hidden", "activation", "cnn", "entities", "memory", "frame_stack"),
        *("normalize", "normalize_rewards"),
    )

    hidden: Widths
    """The widths of the hidden layers."""
    activation: Activation
    """`tanh`, `relu`, `silu`, `elu` or `linear`."""
    normalize: bool = True
    """Standardise observations, and clip them at 10. An image's pixels share their statistics;
    with this off, bytes are divided by 255."""
    cnn: CnnName = "auto"
    """The network for each image, if the observation has any."""
    entities: bool = False
    """Read each 2-D float array as a set of entities, one in each row that is not all zeros."""
    frame_stack: Annotated[Count, Field(le=64)] = 1
    """How many of the latest observations the networks see. Replay still holds each only once."""
    memory: Annotated[Whole, Field(le=16_384)] = 0
    """The width of a recurrent (GRU) layer. 0 is none."""
    sequence_length: Count = 16
    """With memory, how many steps a gradient flows back through."""
    encoder: OptionalPart = None
    """A PyTorch or Equinox module of your own, or its class, in place of the built-in encoder."""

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

    def network_spec(self, spec: Spec) -> Spec:
        spec = as_entities(spec) if self.entities else spec
        if self.frame_stack > 1 and any(x.kind == "Sequence" for x in spec.inputs.values()):
            message = "frame_stack cannot stack a Sequence, or entities. Use memory in its place."
            raise SettingError(message, "frame_stack")
        return spec.stacked(self.frame_stack)

    def new_trunk(self, spec: Spec, seed: int) -> Trunk:
        rng, spec = seeds.generator(seed, "trunk"), self.network_spec(self.acting_spec(spec))
        encoder = self.new_encoder(rng, spec, seeds.derive(seed, "encoder"))
        return Trunk(rng, spec, encoder, self.memory, self.sequence_length)

    def new_encoder(self, rng: np.random.Generator, spec: Spec, seed: int) -> Any:
        runtime.start()
        if self.encoder is None:
            return StandardEncoder(rng, spec.inputs, self.cnn)
        return build_encoder(self.encoder, spec, seed)

    def new_normalizer(self, spec: Spec) -> Normalizer:
        return Normalizer(spec, self.normalize, rewards=False)


class ValueAlgorithm(NetworkAlgorithm):
    """It learns a value function, of observations or of actions."""

    gamma: LiveShare = 0.99
    """The discount on the env's reward."""
    normalize_rewards: bool | Literal["together"] = True
    """Divide each kind of reward by its running root mean square (with rollouts, that of its
    discounted sums), or with `together` all by that of their sum."""
    clip_rewards: Annotated[bool | float, flag_or(Positive)] = False
    """Learn from the env's reward clipped at -1 and 1, or at this number. Reports and evaluation
    show the env's own reward. POCA clips a group's sum."""

    @property
    def reward_models(self) -> tuple[str, ...]:
        """The reward models in use. Each adds a reward stream, after the env's own."""
        return ()

    def streams(self, spec: Spec) -> int:
        return spec.streams + len(self.reward_models)

    def new_normalizer(self, spec: Spec) -> Normalizer:
        return Normalizer(spec, self.normalize, bool(self.normalize_rewards), self.streams(spec))


class OutputLayerAlgorithm(ValueAlgorithm):
    """Its outputs depend only on the observation, so an encoder can give them itself."""

    output_layer: bool = True
    """With `false`, your own `encoder` gives the outputs, and no layer follows it."""

    def require_outputs(self, trunk: Trunk, count: int, meaning: str, *unusable: str) -> None:
        """For `output_layer=false`. The settings in `unusable` must then be off."""
        if self.encoder is None:
            raise SettingError("output_layer=false needs an encoder of your own.", "output_layer")
        for key in ("hidden", "memory", *self.reward_models, *unusable):
            if getattr(self, key):
                raise SettingError(f"{key} needs output layers. Leave out one of the two.", key)
        if trunk.width != count:
            raise InputError(
                f"With output_layer=false, the encoder should give {count} numbers for each "
                f"observation: {meaning}. It gives {trunk.width}."
            )

    def _reconciled(self, values: dict[str, Any]) -> dict[str, Any]:
        if not values["output_layer"]:
            off = {"hidden": (), "dueling": False}
            values |= {k: x for k, x in off.items() if k in values and not self._were_chosen(k)}
        return super()._reconciled(values)


class ActorCriticAlgorithm(ValueAlgorithm):
    """Its critic is separate from its actor, and so can be shown more."""

    structural_keys: ClassVar[tuple[str, ...]] = *ValueAlgorithm.structural_keys, "critic_state"

    critic_state: Annotated[bool | tuple[str, ...], flag_or(Keys)] = False
    """What the critic sees and the actor does not: `true` for the env's `state()`, or a list of
    the observation's keys. POCA refuses it."""

    @property
    def needs_env_state(self) -> bool:
        return self.critic_state is True

    def agent_spec(self, spec: Spec) -> Spec:
        if self.needs_env_state and spec.state is None:
            raise SettingError(
                "critic_state=true reads env.state() while train steps the env. Anywhere else, put "
                "the state in a Dict observation, and give its key as critic_state.",
                "critic_state",
            )
        return replace(super().agent_spec(spec), state=spec.state if self.needs_env_state else None)

    def acting_spec(self, spec: Spec) -> Spec:
        acting = replace(super().acting_spec(spec), state=None)
        if isinstance(self.critic_state, bool):
            return acting
        if not (shown := acting.inputs.keys() - self._critic_inputs(spec)):
            raise SettingError("critic_state leaves the actor nothing to see.", "critic_state")
        return acting.with_inputs(shown)

    def new_state_encoder(self, spec: Spec, seed: int) -> tuple[StandardEncoder | None, int]:
        """For what only the critic sees, if anything. Also returns the width of its output."""
        if not self.critic_state:
            return None, 0
        inputs, hidden = self.network_spec(spec).inputs, self._critic_inputs(spec)
        leaves = {name: leaf for name, leaf in inputs.items() if name in hidden}
        encoder = StandardEncoder(seeds.generator(seed, "state"), leaves, self.cnn)
        return encoder, output_width(encoder, leaves)

    def _critic_inputs(self, spec: Spec) -> set[str]:
        if isinstance(self.critic_state, bool):
            return spec.inputs.keys() - replace(spec, state=None).inputs
        return spec.inputs_under(self.critic_state, "critic_state")

    def _learning_inputs(self, spec: Spec) -> set[str]:
        return super()._learning_inputs(spec) | self._critic_inputs(spec)


class RewardModelAlgorithm(ValueAlgorithm):
    """It can also learn from reward models (GAIL, curiosity, RND), and clone demonstrations."""

    extrinsic: LiveNonNegative = 1.0
    """The strength of the env's own reward."""
    gail: Strength = None
    """The strength of a reward for resembling the demonstrations."""
    gail_gamma: Share = 0.99
    """The discount of the GAIL reward."""
    gail_lr: NonNegative = 3e-4
    """The learning rate of the GAIL model."""
    gail_hidden: Widths = (128, 128)
    """The hidden layers of the GAIL model."""
    gail_actions: bool = True
    """The discriminator sees the action, rather than the change in the observation."""
    gail_bottleneck: bool = False
    """Put a variational bottleneck in the discriminator, so that it cannot become too strong."""
    curiosity: Strength = None
    """The strength of a reward for steps whose outcome was hard to predict."""
    curiosity_gamma: Share = 0.99
    """The discount of the curiosity reward."""
    curiosity_lr: NonNegative = 3e-4
    """The learning rate of the curiosity model."""
    curiosity_hidden: Annotated[Widths, Field(min_length=1)] = (128, 128)
    """The hidden layers of the curiosity model."""
    rnd: Strength = None
    """The strength of a reward for unfamiliar observations."""
    rnd_gamma: Share = 0.99
    """The discount of the RND reward."""
    rnd_lr: NonNegative = 1e-4
    """The learning rate of the RND model."""
    rnd_hidden: Widths = (128, 128)
    """The hidden layers of the RND model."""
    signal_updates: Positive = 1.0
    """Gradient steps of GAIL, curiosity and RND for each of the policy's. A fraction works."""
    cloning: Strength = None
    """The weight of a behavioural cloning loss on the demonstrations. A schedule anneals it."""
    cloning_batch_size: Count | None = None
    """Demonstrated steps in each gradient step: by default `batch_size`."""

    @model_validator(mode="after")
    def _reward_settings_are_in_use(self) -> Self:
        for name in (name for name in (*REWARD_MODELS, "cloning") if getattr(self, name) is None):
            own = (key for key in type(self).model_fields if key.startswith(f"{name}_"))
            self._refuse_changes(f"unless {name} has a strength", *own)
        if not self.reward_models:
            self._refuse_changes("without gail, curiosity or rnd", "signal_updates")
        return self

    @property
    def reward_models(self) -> tuple[str, ...]:
        return tuple(name for name in REWARD_MODELS if getattr(self, name) is not None)

    @property
    def imitating_keys(self) -> tuple[str, ...]:
        return tuple(name for name in ("gail", "cloning") if getattr(self, name) is not None)

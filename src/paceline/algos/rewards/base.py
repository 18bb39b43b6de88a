"""What the reward models have in common."""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp

from paceline.core.rows import Array, Observations
from paceline.nets import runtime
from paceline.nets.gradient_steps import Context, Outputs, TrainState
from paceline.replay.storage import Transitions


class RewardSettings(Protocol):
    """The algorithm's settings that shape the models."""

    gail_hidden: tuple[int, ...]
    gail_actions: bool
    gail_bottleneck: bool
    curiosity_hidden: tuple[int, ...]
    rnd_hidden: tuple[int, ...]


class RewardInputs(NamedTuple):
    """Every array starts with [B]."""

    obs: Observations
    continuous: Array
    discrete: Array
    next_obs: Observations
    terminated: Array

    @classmethod
    def of(cls, steps: Transitions) -> "RewardInputs":
        return cls(*(getattr(steps, name) for name in cls._fields))


class RewardBatch(NamedTuple):
    own: RewardInputs
    demos: Any  # As many demonstrated steps, or None if the model needs none.
    key: Array  # [2] uint32


class RewardModel(eqx.Module):
    encoder_count: ClassVar[int] = 1
    """How many encoders its constructor takes, each with its own initial weights."""
    needs_demos: ClassVar[bool] = False
    is_episodic: ClassVar[bool] = False
    """If false, its return bootstraps through terminations, so it favours no episode length."""

    @abstractmethod
    def reward(self, steps: RewardInputs, context: Context) -> jax.Array:
        """[B]"""

    @abstractmethod
    def loss(self, batch: RewardBatch, context: Context) -> Outputs:
        """Its "loss" is minimised, and the rest are metrics."""


class Rewards(NamedTuple):
    by_model: Any  # [B, models]


@runtime.jit
def predict_rewards(
    models: tuple[RewardModel, ...], context: Context, steps: RewardInputs
) -> Rewards:
    return Rewards(jnp.stack([model.reward(steps, context) for model in models], axis=-1))


def gradient_step(
    state: TrainState[Any], batch: RewardBatch, context: Context
) -> tuple[TrainState[Any], Outputs]:
    settings = {"lr": context.settings["lr"]}  # The policy's `max_grad_norm` must not apply.
    return state.minimize(lambda model: model.loss(batch, context), settings)

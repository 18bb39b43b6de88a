"""What the reward models have in common."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from paceline.algos.shared.network_agent import Context, State
from paceline.core.rows import Array, Observations
from paceline.nets import runtime
from paceline.nets.gradient_steps import Outputs, adam_step
from paceline.replay.storage import Transitions


class Steps(NamedTuple):
    """Every array starts with [B]."""

    obs: Observations
    continuous: Array
    discrete: Array
    next_obs: Observations
    terminated: Array

    @classmethod
    def of(cls, steps: Transitions) -> "Steps":
        return cls(*(getattr(steps, name) for name in cls._fields))


class Lesson(NamedTuple):
    """The input to one gradient step."""

    own: Steps
    shown: Any
    """As many demonstrated steps, for a model that imitates."""
    key: Array  # [2] uint32


class Model(Protocol):
    encoder_count: ClassVar[int]
    """How many encoders its constructor takes, each with its own initial weights."""
    imitates: ClassVar[bool]
    is_episodic: ClassVar[bool]
    """Otherwise its rewards are reckoned to go on after a termination, so that an agent has no
    reason to seek one or to put one off."""

    def reward(self, steps: Steps, context: Context) -> jax.Array:
        """[B]"""

    def loss(self, lesson: Lesson, context: Context) -> Outputs:
        """Its "loss" is minimised, and the rest is reported."""


class Rewards(NamedTuple):
    by_model: Any  # [B, models]


@runtime.jit
def pay(models: tuple[Model, ...], steps: Steps, context: Context) -> Rewards:
    return Rewards(jnp.stack([model.reward(steps, context) for model in models], axis=-1))


def gradient_step(
    state: State[Any], lesson: Lesson, context: Context
) -> tuple[State[Any], Outputs]:
    def loss(model: Model) -> tuple[jax.Array, Mapping[str, jax.Array]]:
        outputs = model.loss(lesson, context)
        return outputs["loss"], outputs

    gradients, outputs = jax.grad(loss, has_aux=True)(state.weights)
    lr = context.settings["lr"]
    return State(*adam_step(state.weights, state.optimizer, gradients, lr)), outputs

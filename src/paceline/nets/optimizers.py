"""Optax transforms for the parts of an agent's networks. See `GradientAlgorithm.optimizers`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from paceline.errors import InputError

Optimizer = Callable[[Mapping[str, Any]], optax.GradientTransformation]
"""Builds a transform from the float settings. They are traced, so `lr` can change mid-run."""

DEFAULT = "default"
"""Stands for every part that has no optimiser of its own."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class Partition:
    """Which optimiser trains which part. A part is a field of the networks' named tuple."""

    optimizers: tuple[tuple[str, Optimizer], ...]

    def transform(self, weights: Any, settings: Any) -> optax.GradientTransformation:
        transforms = {part: optimizer(settings) for part, optimizer in self.optimizers}
        if list(transforms) == [DEFAULT]:
            return transforms[DEFAULT]
        labels = [part if part in transforms else DEFAULT for part in weights._fields]
        if not set(labels) <= set(transforms) <= {DEFAULT, *weights._fields}:
            raise InputError(
                f"optimizers() names {', '.join(transforms)}, and the networks' parts are "
                f"{', '.join(weights._fields)}. Name only those, and {DEFAULT!r} for any left out."
            )
        return optax.partition(transforms, weights._make(labels))


def adam(settings: Mapping[str, Any]) -> optax.GradientTransformation:
    """Adam at the rate `lr`, after clipping to `max_grad_norm` if there is such a setting."""

    def update(gradients: Any, state: Any, weights: Any = None) -> tuple[Any, Any]:
        flat, unflatten = ravel_pytree(gradients)
        if (max_norm := settings.get("max_grad_norm")) is not None:
            flat = flat * jnp.minimum(1.0, max_norm / (jnp.linalg.norm(flat) + 1e-12))
        direction, state = optax.scale_by_adam(eps=1e-6).update(flat, state)
        return jax.tree.map(lambda x: -settings["lr"] * x, unflatten(direction)), state

    return optax.GradientTransformation(flat_moments, update)


def flat_moments(weights: Any) -> optax.ScaleByAdamState:
    """Adam's initial state, with each moment as one vector: faster to run and to compile."""
    zeros = np.zeros(sum(leaf.size for leaf in jax.tree.leaves(weights)), np.float32)
    return optax.ScaleByAdamState(count=np.zeros((), np.int32), mu=zeros, nu=zeros)

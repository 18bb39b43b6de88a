"""The interface of an env written in JAX."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar


class JaxEnv(ABC):
    """One env, as two pure functions. Paceline batches them with `vmap`, and does the resets.

    A state is any pytree of arrays. A key is a `jax.random` key, and is new in every call.
    """

    observation_space: Any
    """A Gymnasium space. If it is a Dict, its "action_mask" says which choices are allowed."""
    action_space: Any
    max_episode_steps: int | None = None
    """Episodes are truncated after this many steps."""

    env_prefix: ClassVar = "jax:"

    @abstractmethod
    def reset(self, key: Any) -> tuple[Any, Any]:
        """Returns (state, observation)."""

    @abstractmethod
    def step(self, key: Any, state: Any, action: Any) -> tuple[Any, ...]:
        """Returns (state, observation, reward, terminated, truncated, info). It must not reset."""

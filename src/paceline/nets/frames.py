"""Frame stacking for a policy, which keeps the earlier observations in its state.

The state begins with the history: the earlier frames of each input, oldest first, and then a flag
that is 1 once the episode has begun. So a state of zeros starts an episode, whose first observation
fills the whole stack. Learning gets the same stacks from `ReplayStorage.observations`.
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from paceline.core.specs import Spec


def history_size(spec: Spec) -> int:
    """`spec` is the stacked one."""
    earlier = sum(leaf.size - leaf.size // spec.frames for leaf in spec.inputs.values())
    return earlier + 1 if earlier else 0


def stack_frames(spec: Spec, obs: Mapping[str, Any], state: Any) -> tuple[Any, Any, Any]:
    """The stacks, {name: [N, frames, ...]}, the next history, and the rest of `state`."""
    if not (size := history_size(spec)):
        return obs, None, state
    stacks, history, start = {}, [], 0
    has_begun = state[:, size - 1 : size] > 0
    for name, leaf in spec.inputs.items():
        newest = jnp.reshape(obs[name], (-1, leaf.size // spec.frames)).astype(jnp.float32)
        stop = start + leaf.size - newest.shape[1]
        copies = jnp.concatenate([newest] * (spec.frames - 1), axis=1)
        stack = jnp.concatenate(
            [jnp.where(has_begun, state[:, start:stop], copies), newest], axis=1
        )
        stacks[name], start = stack.reshape(-1, *leaf.shape), stop
        history.append(stack[:, newest.shape[1] :])
    return stacks, jnp.concatenate([*history, jnp.ones((len(state), 1))], axis=1), state[:, size:]


def joined_state(history: Any, memory: Any) -> Any:
    return memory if history is None else jnp.concatenate([history, memory], axis=1)

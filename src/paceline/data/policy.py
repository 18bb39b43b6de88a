"""The acting half of an agent: a pure function from a batch of observations to decisions."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from paceline.data.batching import in_blocks
from paceline.data.rows import Array, Observations, Records
from paceline.errors import InputError, RunError

LARGEST_BLOCK = 256


class Decision(NamedTuple):
    """A policy's answer for a batch of N agents. What it has no use for, it leaves out."""

    continuous: Any = 0
    """[N, spec.continuous], on a scale where the env's finite bounds are -1 and 1."""
    discrete: Any = 0
    """[N, len(spec.branches)], counting from zero."""
    log_prob: Any = 0
    """[N]"""
    memory: Any = 0
    """[N, agent.memory]"""


class Policy(Protocol):
    """Each row's answer depends on that row alone."""

    def __call__(
        self, obs: Observations, mask: Array, memory: Array, keys: Array, deterministic: bool
    ) -> Decision:
        """`keys` is [N, 2] uint32, and is the only source of randomness."""


def decide(
    policy: Policy, inputs: tuple[Any, ...], deterministic: bool, block: int, into: Records
) -> None:
    """Write the policy's decisions into records of `Spec.decision_dtype`.

    `inputs` are (obs, mask, memory, keys). The policy sees exactly `block` rows at a time, since a
    row's last bits depend on the size of the batch around it.
    """

    def act(obs: Observations, mask: Array, memory: Array, keys: Array) -> Decision:
        return policy(obs, mask, memory, keys, deterministic)

    decision = in_blocks(act, block, len(into), *inputs)
    actions = into["action"]
    try:
        actions["continuous"], actions["discrete"], into["log_prob"], into["memory"] = decision
    except ValueError:
        wanted = actions["continuous"], actions["discrete"], into["log_prob"], into["memory"]
        raise InputError(
            f"The policy's answer has {_shapes(decision)}. Return {_shapes(wanted)}."
        ) from None
    if (continuous := actions["continuous"]).size and not np.isfinite(continuous).all():
        raise RunError("The policy chose NaN or infinity: learning has diverged. Lower lr.")


def _shapes(parts: Any) -> str:
    pairs = zip(Decision._fields, parts, strict=False)
    return ", ".join(f"{name} of shape {np.shape(part)}" for name, part in pairs)

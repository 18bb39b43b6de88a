"""The acting half of an agent: a pure function from a batch of observations to decisions."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from paceline.core.batching import in_blocks
from paceline.core.rows import Array, Observations, Records
from paceline.core.specs import Spec
from paceline.errors import DivergedError, InputError

LARGEST_BLOCK = 1024


class Decision(NamedTuple):
    """A policy's output for a batch of N agents. Fields that do not apply can be left out."""

    continuous: Any = 0
    """[N, spec.continuous], on a scale where the env's finite bounds are -1 and 1."""
    discrete: Any = 0
    """[N, len(spec.branches)], counting from zero."""
    log_prob: Any = 0
    """[N]"""
    memory: Any = 0
    """[N, agent.state_size.total]"""


class StateSize(NamedTuple):
    """The widths of the two parts of the state that a policy carries from step to step."""

    history: int = 0
    """Earlier observations, for `frame_stack`. Replay has their rows, so it stores none of this."""
    memory: int = 0
    """The recurrent state, which follows the history, and is stored beside each row."""

    @property
    def total(self) -> int:
        return self.history + self.memory


class Policy(Protocol):
    """Each row's output depends on that row alone."""

    def __call__(
        self, obs: Observations, mask: Array, memory: Array, keys: Array, deterministic: bool
    ) -> Decision:
        """`keys` is [N, 2] uint32, and is the only source of randomness."""


class AlwaysValidPolicy:
    """Marks a policy that always returns valid, unmasked actions, so `decide` skips its checks."""


def decide(
    policy: Policy,
    spec: Spec,
    inputs: tuple[Any, ...],
    deterministic: bool,
    block: int,
    into: Records,
) -> None:
    """Write the policy's decisions into records of `Spec.decision_dtype`.

    `inputs` are (obs, mask, memory, keys). The policy sees exactly `block` rows at a time, since a
    row's last bits depend on the size of the batch around it.
    """

    def act(obs: Observations, mask: Array, memory: Array, keys: Array) -> Decision:
        if not isinstance(answer := policy(obs, mask, memory, keys, deterministic), Decision):
            raise InputError(f"The policy returned a {type(answer).__name__}. Return a Decision.")
        return answer

    decision = in_blocks(act, block, len(into), *inputs)
    actions = into["action"]
    try:
        actions["continuous"], actions["discrete"], into["log_prob"], into["memory"] = decision
    except ValueError:
        wanted = actions["continuous"], actions["discrete"], into["log_prob"], into["memory"]
        raise InputError(
            f"The policy's answer has {_shapes(decision)}. Return {_shapes(wanted)}."
        ) from None
    require_finite(actions["continuous"])
    if not isinstance(policy, AlwaysValidPolicy):
        _check(decision, spec, actions["discrete"], mask=inputs[1])


def require_finite(continuous: Array) -> None:
    if continuous.size and not np.isfinite(continuous).all():
        raise DivergedError("The policy chose NaN or infinity: learning has diverged. Lower lr.")


def _check(decision: Decision, spec: Spec, discrete: Array, mask: Array) -> None:
    for name, size in ("continuous", spec.continuous), ("discrete", len(spec.branches)):
        if size and not np.ndim(getattr(decision, name)):
            raise InputError(f"The policy's answer has no {name} part. {spec.actions} needs one.")
    if ((discrete < 0) | (discrete >= spec.branches)).any():
        raise InputError(f"The policy chose outside {spec.actions}. Count each choice from zero.")
    if not np.take_along_axis(mask, spec.branch_starts + discrete, axis=1).all():
        raise InputError("The policy chose an action that its mask forbids. Honour the mask.")


def _shapes(parts: Any) -> str:
    pairs = zip(Decision._fields, parts, strict=False)
    return ", ".join(f"{name} of shape {np.shape(part)}" for name, part in pairs)

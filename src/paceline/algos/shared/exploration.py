"""A user's exploration rule: a plain Python function that can replace each action."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.core.codecs import ActionCodec
from paceline.core.noise import hold_keys
from paceline.core.policy import AlwaysValidPolicy, Decision
from paceline.core.rows import Array, Observations
from paceline.errors import InputError
from paceline.nets.policy import CompiledPolicy
from paceline.settings.parts import Part, require_signature


@dataclass(frozen=True)
class Choice:
    """What an exploration rule is given. It returns the action to take, in the env's own space."""

    obs: Any
    action: Any
    """The agent's own action: a sample from its policy, or for DQN the greedy one."""
    scores: Array
    """For each discrete choice: its Q-value (DQN) or log-probability. -inf where forbidden."""
    mask: Array
    rng: np.random.Generator
    """Draw only from this, and the run stays repeatable."""
    memory: Array
    """As many floats as the rule's `memory` attribute says, to change in place. Each episode
    starts from zeros."""
    steps: int
    """How many steps the agent has learned from."""
    settings: Mapping[str, float]
    """The current values of the live settings, such as `epsilon`."""


class ExplorationRule:
    def __init__(self, part: Part) -> None:
        self.name = part.name
        self.call: Callable[[Choice], Any] = part.instance("exploration rule")
        self.memory: int = getattr(self.call, "memory", 0)
        if not callable(self.call):
            raise InputError(f"The exploration rule {self.name} is not callable. Give a function.")
        require_signature(self.call, 1, f"The exploration rule {self.name} should take one choice.")
        if not isinstance(self.memory, int) or self.memory < 0:
            raise InputError(f"{self.name}.memory should be how many floats the rule keeps.")


@dataclass(frozen=True)
class PolicyWithRule(AlwaysValidPolicy):
    """A `Policy` whose actions pass through a rule, unless they are to be deterministic."""

    policy: CompiledPolicy
    rule: ExplorationRule
    steps: int
    settings: Mapping[str, float]

    def __call__(
        self, obs: Observations, mask: Array, memory: Array, keys: Array, deterministic: bool
    ) -> Decision:
        own = self.policy(obs, mask, memory, keys, deterministic)
        if deterministic:
            return own
        spec = self.policy.spec
        codec, actions = ActionCodec.of(spec), np.empty(len(mask), spec.action_dtype)
        actions["continuous"], actions["discrete"] = own.continuous, own.discrete
        scores = self.policy.score(obs, mask, memory, own.continuous, own.discrete).scores
        scores, after = np.where(mask, scores, -np.inf), np.array(own.memory)
        own_width = after.shape[1] - self.rule.memory  # The rule's memory follows the network's.
        for row, proposed in enumerate(codec.decode(actions)):
            choice = Choice(
                obs=spec.observations.assemble(obs[k][row].copy() for k in spec.inputs),
                action=proposed,
                scores=scores[row],
                mask=mask[row].copy(),
                rng=np.random.default_rng(hold_keys(keys[row], self.policy.noise_steps)),
                memory=after[row, own_width:],
                steps=self.steps,
                settings=self.settings,
            )
            action = self.rule.call(choice)
            try:
                actions[row] = codec.encode(action, mask[row])
            except InputError as error:
                raise InputError(f"From the exploration rule {self.rule.name}: {error}") from None
        chosen = actions["continuous"], actions["discrete"]
        final = self.policy.score(obs, mask, memory, *chosen)
        after[:, :own_width] = final.memory[:, :own_width]  # It may depend on the action.
        return Decision(*chosen, final.log_prob, after)

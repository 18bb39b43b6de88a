"""The interface that every simulator is adapted to."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from paceline.core.specs import Spec


class Start(NamedTuple):
    """For a simulator that needs these before it can describe itself."""

    number: int = 0
    """Of this copy."""
    seed: int = 0
    letter: Any = None
    keep_alive: Callable[[], None] = lambda: None
    """Restarts the deadline of the current call."""


class StepWriter(Protocol):
    """Where an env puts its answer. Values are copied at once, so the env may reuse them."""

    def add(
        self,
        behaviour: str,
        agent: int,
        status: int,
        reward: Any,
        obs: Any,
        mask: Any = None,
        group: int = 0,
        team: int = 0,
        group_reward: float = 0.0,
    ) -> None:
        """Add one row (see `core.rows`). `obs` is in the behaviour's own observation space."""

    def record(self, info: Mapping[Any, Any]) -> None:
        """Offer values for the run's metrics. Whatever is not a number is passed over."""

    def post(self, letter: Any) -> None:
        """Send the pool's owner anything that can be pickled. It gets this round's last."""


class Env(Protocol):
    """A simulator with any number of agents, which may come, go and decide at different times."""

    specs: dict[str, Spec]
    """By behaviour."""
    teams: dict[str, tuple[int, ...]]
    """The teams that each behaviour's agents are on."""
    episode_limit: int | None
    """The most steps that an episode can take, if the env says."""

    def reset(self, seed: int | None, out: StepWriter) -> None: ...

    def step(self, actions: Mapping[str, Sequence[Any]], out: StepWriter) -> bool:
        """Advance, given one action for each row that needed one, in the order of those rows.

        Returns whether every agent has ended, so that `reset` must come next.
        """

    def receive(self, letter: Any) -> None:
        """Take a message from the pool's owner, just before a `step` or a `reset`.

        In training, that is the env parameters: a `Sampler` for each name.
        """

    def close(self) -> None: ...

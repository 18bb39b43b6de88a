"""The one interface through which a worker runs any simulator."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from paceline.core import seeds
from paceline.core.rows import Array, Status
from paceline.core.spaces import Space
from paceline.core.specs import Spec

StepStatus = Status  # The public name, since `paceline.status` is about runs.


class StartInfo(NamedTuple):
    """What a source may need in order to construct one simulator instance."""

    envs: range = range(1)
    """The indices of the run's envs that the instance covers."""
    seed: int = 0
    message: Any = None
    """The first message for `receive_from_trainer`."""
    keep_alive: Callable[[], None] = lambda: None
    """Restarts the timeout of the current call."""
    waiting: Callable[[], AbstractContextManager[None]] = nullcontext
    """Surrounds a wait that may well be long, such as for a person. It is not reported as slow."""


class StepWriter(Protocol):
    """Takes a simulator's output. Values are copied at once, so it may reuse its arrays."""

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
        state: Any = None,
        info: Mapping[Any, Any] | None = None,
    ) -> None:
        """Add a row (see `core.rows`) for an agent that needs an action or has just ended.

        The `info` of an episode's last row becomes `Episode.info`. That of any other is not read.
        """

    def add_batch(
        self, behaviour: str, envs: Array, status: Any, reward: Any, obs: Any, mask: Any = None
    ) -> None:
        """Add a row for each of `envs`, [N], which are counted within the instance.

        Each of these envs has one agent. `status` and `reward` are [N] or scalars, each array of
        `obs` is [N, ...], and `mask` is [N, choices]. Rows are kept in env order, so a second
        call can add the first rows of new episodes.
        """

    def add_final_info(self, behaviour: str, env: int, info: Mapping[Any, Any]) -> None:
        """`add`'s `info`, for an episode that `add_batch` ends in this step."""

    def record(self, info: Mapping[Any, Any], weight: int = 1) -> None:
        """Add the numbers in `info` to the run's metrics, each as the mean of `weight` steps."""

    def send_to_trainer(self, message: Any) -> None:
        """For the callback `on_message`. Only the last of each round arrives. It is pickled."""


class NullWriter:
    """A `StepWriter` that keeps nothing."""

    def _drop(self, *values: Any, **more: Any) -> None:
        pass

    add = add_batch = add_final_info = record = send_to_trainer = _drop


class Simulator(ABC):
    """Has any number of agents, which may join, leave and act at different times.

    An instance covers a range of the run's envs: one env, unless its source sets `instance_size`.
    It is seeded, timed, reset and replaced as a whole.
    """

    specs: dict[str, Spec]
    """By behaviour, which is a kind of agent. Each behaviour gets its own policy."""
    teams: Mapping[str, tuple[int, ...]] = MappingProxyType({})
    """For self-play: the teams that each behaviour's agents are on."""
    episode_limit: int | None = None
    """The most steps that an episode can take, if that is known."""
    resets_itself = False
    """It starts new episodes during `step`, which therefore need never return True."""
    can_reseed = True
    """Whether `reset` with the same seed repeats an episode."""
    is_dense = False
    """Each env has one agent, which acts in every round. In-worker rollouts need that."""
    wrapped: Any = None
    """The user's own env object, if there is one."""
    hint: str = ""
    """A line to show the user, about a faster form of this env."""

    errors: Sequence[str] = ()
    """Those that the simulator has survived so far. `check` reports them."""

    _param_samplers: Mapping[str, Any] = MappingProxyType({})
    _param_rng: Any = None

    @abstractmethod
    def reset(self, seed: int | None, out: StepWriter) -> None:
        """Abandon all episodes, and add a FIRST row for each agent that needs an action."""

    @abstractmethod
    def step(self, actions: Mapping[str, Any], out: StepWriter) -> bool:
        """Advance, and return whether every agent has ended, so that `reset` must come next.

        `actions[behaviour]` is [rows, *action shape], with an entry for each row that needed an
        action, in the order of those rows. A Dict or Tuple space gives a dict or tuple of such
        arrays. A behaviour with no such row is left out.
        """

    def close(self) -> None:  # noqa: B027
        """Free whatever the simulator holds."""

    def draw_env_params(self, seed: int | None) -> dict[str, Any]:
        """Values of the run's `env_params` for a new episode. Call it in `reset`, with its seed."""
        if seed is not None or self._param_rng is None:
            self._param_rng = seeds.generator(seed or 0, "options")
        drawn = {name: x.draw(self._param_rng) for name, x in self._param_samplers.items()}
        return copy.deepcopy(drawn) if drawn else drawn

    def receive_from_trainer(self, message: Any) -> None:
        """Called just before a step or a reset. Training sends a `Sampler` for each env param."""
        self._param_samplers = message


class SimulatorWrapper(Simulator):
    """Passes everything on to the simulator inside it."""

    def __init__(self, inner: Simulator) -> None:
        self.inner, self.specs, self.teams = inner, inner.specs, inner.teams
        self.episode_limit, self.can_reseed = inner.episode_limit, inner.can_reseed
        self.resets_itself, self.hint = inner.resets_itself, inner.hint

    def receive_from_trainer(self, message: Any) -> None:
        self.inner.receive_from_trainer(message)

    def close(self) -> None:
        self.inner.close()


def split_actions(space: Space, batch: Any) -> list[Any]:
    """One action for each row of a batch that `Simulator.step` was given."""
    if not space.children:
        return batch.tolist() if space.kind == "Discrete" else list(batch)
    columns = [split_actions(child, batch[key]) for key, child in space.children]
    rows = zip(*columns, strict=True)
    return [dict(zip(batch, row, strict=True)) for row in rows] if space.kind == "Dict" else [*rows]

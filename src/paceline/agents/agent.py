"""The interface between an algorithm and everything else. NumPy in, NumPy out.

An `Algorithm` creates an `Agent`, which learns. The agent hands out a `Policy`, which acts and
never changes, so one thread can act while another learns.
"""

import inspect
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from paceline.agents.settings import AlgorithmSettings
from paceline.core import archive, seeds, trees
from paceline.core.codecs import ActionCodec, ObservationCodec, ShapeError
from paceline.core.metrics import MetricAccumulator
from paceline.core.policy import LARGEST_BLOCK, Decision, Policy, StateSize, decide
from paceline.core.rows import Array, Observations, Status
from paceline.core.spaces import advice
from paceline.core.specs import Spec
from paceline.errors import InputError
from paceline.replay import hindsight
from paceline.replay.buffer import Buffer
from paceline.replay.recording import Recording
from paceline.replay.staging import StagedSteps
from paceline.settings.base import Settings
from paceline.settings.values import Count, Whole
from paceline.settings.wrappers import Wrapper, wrap


class Cadence(NamedTuple):
    """When an agent updates, and how much. This is all that the pacer knows about it."""

    segment_steps: int
    """Steps between calls to `Agent.update`."""
    updates_per_step: float
    warmup_steps: int = 0
    replay_size: int | None = None
    """None for an agent that only learns from new steps."""

    def updates_between(self, start: int, stop: int) -> float:
        """How many gradient steps are due for the env steps from `start` to `stop`."""
        return max(0, stop - max(start, self.warmup_steps)) * self.updates_per_step


class Progress(NamedTuple):
    """What `Agent.update` yields after each part of its work."""

    updates: int
    """Gradient steps since the previous `Progress`."""
    remaining: int
    metrics: dict[str, float]
    """Means over those gradient steps."""


class _BuildArguments(Settings):
    seed: Whole
    steps: Count | None


class _LearnArguments(Settings):
    updates: Count


class Algorithm(AlgorithmSettings, ABC):
    """A subclass declares its settings as annotated attributes, and writes `create`."""

    @abstractmethod
    def create(self, spec: Spec, seed: int) -> "Agent":
        """A new agent, or an InputError if this algorithm cannot handle `spec`."""

    def agent_spec(self, spec: Spec) -> Spec:
        """The part of an env's `spec` that an agent learns from."""
        for unread in (x for x in spec.observations.unread if not x.is_text):
            raise InputError(
                f"The observation's key {unread.key!r} is a {unread.space}, which is not supported."
                f" {advice(unread.space, 'observation')} Or list the other keys in obs_keys."
            )
        return replace(spec, state=None)

    def acting_spec(self, spec: Spec) -> Spec:
        """The part of `agent_spec(spec)` that its policy reads."""
        return spec

    def build(
        self, observation_space: Any, action_space: Any, *, seed: int = 0, steps: int | None = None
    ) -> "Agent":
        """A new agent for Gymnasium spaces. `steps` is the length that schedules refer to."""
        given = _BuildArguments(seed=seed, steps=steps)
        spec = Spec.from_spaces(observation_space, action_space)
        agent = self.resolved(given.steps).new_agent(spec, given.seed, warnings.warn)
        agent.planned_steps = given.steps
        return agent

    def new_agent(self, spec: Spec, seed: int, warn: Callable[[str], None]) -> "Agent":
        """`create` for an env's `spec`, with its result checked."""
        if not hasattr(agent := self.create(self.agent_spec(spec), seed), "cadence"):
            name = type(agent).__name__
            raise InputError(f"{name} has no cadence. Set it to a paceline.Cadence.")
        for unread in agent.spec.observations.unread:
            warn(
                f"The observation's key {unread.key!r} is text, so the agent does not see it. If "
                "the task depends on it, turn it into numbers with a wrapper."
            )
        return agent


class Agent(ABC):
    """A learner's whole state. A subclass sets `cadence` and writes four methods."""

    memory = 0
    """The width of the recurrent state."""
    history = 0
    """How many floats the policy's state has before that, for earlier observations."""
    wrappers: tuple[Wrapper, ...] = ()
    """Those that its env had in training."""
    trained_on = ""
    """The name of that env, and of any arguments that it was given."""
    goal_function: hindsight.GoalFunction | None = None
    """For `her`: the env's rewards for other goals."""
    cadence: Cadence

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "update" in vars(cls) and not inspect.isgeneratorfunction(inspect.unwrap(cls.update)):
            raise InputError(f"{cls.__name__}.update should yield paceline.Progress, not return.")

    def __init__(self, algorithm: Algorithm, spec: Spec, seed: int) -> None:
        self.algorithm, self.spec, self.seed = algorithm, spec, seed
        self.acting_spec = algorithm.acting_spec(spec)
        self.steps = 0
        """Steps learned from."""
        self.steps_elsewhere = 0
        """Steps of the run's other policies. Schedules count these too."""
        self.updates = 0
        """Gradient steps taken."""
        self.planned_steps: int | None = None
        """The length of the run, if known. A schedule set during the run ends there."""
        self.demos = Buffer(1)
        """The steps to imitate. Empty until `add_demos`."""
        self._codecs = ObservationCodec.of(self.acting_spec), ActionCodec.of(spec)
        self._acting_seed = self._decisions = 0
        self._states: Array | None = None  # [envs, state_size.total]
        self._was_masked = self._was_reset = False

    # What each algorithm writes

    @abstractmethod
    def policy(self) -> Policy:
        """The current policy. Later updates must not affect it."""

    @abstractmethod
    def update(self, buffer: Buffer, updates: int | None = None) -> Iterator[Progress]:
        """Take the buffer's new steps, and make the gradient steps due for them, or `updates`.

        Yield every fraction of a second. At any yield the caller may save the agent, or stop.
        `self.steps` is the count before the new steps; the caller advances it, and `self.updates`.
        """

    @abstractmethod
    def arrays(self) -> dict[str, Array]:
        """All state that `update` changes. Later updates must not modify the returned arrays."""

    @abstractmethod
    def restore(self, arrays: Mapping[str, Array]) -> None:
        """The inverse of `arrays`."""

    def retrace(
        self, obs: Observations, mask: Array, memory: Array, continuous: Array, discrete: Array
    ) -> Decision:
        """The `log_prob` of these actions, and the memory after them. For hand-added steps."""
        if not self.memory:
            return Decision(continuous, discrete)
        decision = self.policy()(obs, mask, memory, np.zeros((len(mask), 2), np.uint32), True)
        return Decision(continuous, discrete, memory=decision.memory)

    def pictures(self, buffer: Buffer) -> dict[str, Array]:
        """Images to log, by name, such as predictions for `buffer`: [height, width, 3] uint8."""
        return {}

    def can_start_from(self, algo: str, arrays: Mapping[str, Array]) -> bool:
        """Whether `start_from` takes `arrays`, which the algorithm named `algo` saved."""
        return algo == self.algorithm.name

    def start_from(self, arrays: Mapping[str, Array]) -> None:
        """Take another run's weights, for `initialize_from`."""
        self.restore(arrays)

    def clone(self) -> "Agent":
        """A scratch agent, as for warm-up. It shares compiled code, but no mutable state."""
        clone = self.algorithm.create(self.spec, self.seed)
        clone.demos, clone.goal_function = self.demos, self.goal_function  # Only ever read.
        return clone

    # Acting

    @property
    def state_size(self) -> StateSize:
        return StateSize(self.history, self.memory)

    def wrap(self, env: Any) -> Any:
        """`env` inside the `wrappers` that the agent was trained with. It imports them by name."""
        return wrap(env, self.wrappers)

    def act(self, obs: Any, mask: Any = None, deterministic: bool = False) -> Any:
        """An action inside the env's action space. In `mask`, 1 means allowed."""
        actions, self._states = self._decide([obs], [mask], self._states, deterministic)
        return actions[0]

    def act_batch(self, obs: Any, mask: Any = None, deterministic: bool = False) -> Any:
        """`act` for a vector env: every array has a first axis of envs."""
        actions, self._states = self.step_batch(obs, self._states, mask, deterministic)
        return actions

    def reset(self, envs: Any = None) -> None:
        """Begin an episode in all envs, or those marked true. For `memory` and `frame_stack`."""
        self._was_reset = True
        if envs is None or self._states is None:
            self._states = None
            return
        is_over = np.array(trees.unbatch(envs, "envs", len(self._states)), np.bool_)
        self._states = np.where(is_over[:, None], np.float32(0), self._states)

    def step(
        self, obs: Any, state: Any = None, mask: Any = None, deterministic: bool = False
    ) -> tuple[Any, Array]:
        """Like `act`, but the caller keeps the recurrent state: None at an episode's start."""
        states = None if state is None else np.asarray(state)[None]
        actions, states = self._decide([obs], [mask], states, deterministic)
        return actions[0], states[0]

    def step_batch(
        self, obs: Any, state: Any = None, mask: Any = None, deterministic: bool = False
    ) -> tuple[Any, Array]:
        """`step` for a vector env. An episode starts from a state of zeros."""
        each = trees.unbatch(obs, "obs")
        masks = trees.unbatch(mask, "mask", len(each))
        actions, states = self._decide(each, masks, state, deterministic)
        return trees.batch(actions), states

    # Learning

    def learn(self, buffer: Buffer, updates: int | None = None) -> dict[str, float]:
        """Make the gradient steps that are due for the buffer's new steps, or else `updates`.

        Returns their number as "updates", the live settings, and any losses and entropy.
        """
        if not isinstance(buffer, Buffer):
            raise InputError(f"learn takes a paceline.Buffer, not a {type(buffer).__name__}.")
        updates = None if updates is None else _LearnArguments(updates=updates).updates
        if (keys := self.algorithm.imitating_keys) and not len(self.demos):
            raise InputError(f"{keys[0]} needs demonstrations. Call agent.add_demos first.")
        if self.algorithm.needs_goal_env and self.goal_function is None:
            raise InputError("her needs the env's compute_reward. Call agent.set_goal_env(env).")
        added = buffer.attach(self)
        if updates is None and len(buffer) and not buffer.steps:
            raise InputError("Recorded steps earn no updates. Say how many, as updates=N.")
        if updates and self.cadence.replay_size is None and not buffer.new_steps:
            name = type(self.algorithm).__name__
            raise InputError(f"{name} learns only from new steps, and there are none. Add some.")
        for mistake in self._loop_mistakes(buffer, added, updates) if added else ():
            warnings.warn(mistake, stacklevel=2)
        metrics, before, settings = MetricAccumulator(), self.updates, self.live_settings()
        for progress in self.advance(buffer, updates):
            for key, value in progress.metrics.items():
                metrics.add(key, value, progress.updates)
        return {**settings, **metrics.take_means(), "updates": self.updates - before}

    def add_demos(self, episodes: Recording) -> None:
        """Give `gail` and `cloning` what `read_episodes` returned, in place of any earlier."""
        if not isinstance(episodes, Recording):
            raise InputError("add_demos takes what paceline.read_episodes(path) returns.")
        if self.algorithm.is_built_in() and not self.algorithm.imitating_keys:
            raise InputError(
                "add_demos is for an agent with gail or cloning. For this one to learn from "
                "episodes, call buffer.add_episodes, and then learn(buffer, updates=N)."
            )
        demos = Buffer(len(episodes.rows))
        demos.preload(episodes.segment(self.spec, self.memory))
        self.demos = demos

    def set_goal_env(self, env: Any) -> None:
        """Give `her` an env whose `compute_reward` it can call. The env is never stepped."""
        if not self.algorithm.needs_goal_env:
            raise InputError("set_goal_env is for an agent with her.")
        self.goal_function = hindsight.goal_function(env)

    def advance(
        self, buffer: Buffer, updates: int | None = None
    ) -> Generator[Progress, None, None]:
        """Run `update`, and advance `steps` and `updates`. Both `learn` and `Trainer` use this."""
        if not buffer.new_steps and updates is None:
            return
        steps, end = self.steps + buffer.new_steps, buffer.end
        try:
            for progress in self.update(buffer, updates):
                self.updates += progress.updates
                yield progress
        finally:
            self.steps, buffer.cursor = steps, max(end, buffer.cursor)

    def set(self, **settings: Any) -> None:
        """Change settings from the next update on. A number replaces any schedule on its key."""
        self.algorithm = self.check_edit(settings)

    def check_edit(self, settings: Mapping[str, Any]) -> Algorithm:
        """The settings as `set` would leave them."""
        step = self.steps + self.steps_elsewhere
        return self.algorithm.edited(settings, step, self.planned_steps)

    def live_settings(self) -> dict[str, float]:
        """The live settings as numbers, with schedules evaluated at the current step."""
        return self.algorithm.live_values(self.steps + self.steps_elsewhere)

    # Saving

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file that `paceline.load` reads."""
        path = Path(path).expanduser()
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give the name of a file to save to.")
        path.parent.mkdir(parents=True, exist_ok=True)
        archive.write(path, self.to_archive())

    def to_archive(self) -> archive.Archive:
        header = {
            "algo": self.algorithm.name,
            "settings": self.algorithm.model_dump(mode="json"),
            "parts": list(self.algorithm.parts()),
            "spec": self.spec.to_json(),
            "seed": self.seed,
            "steps": self.steps,
            "steps_elsewhere": self.steps_elsewhere,
            "planned_steps": self.planned_steps,
            "updates": self.updates,
            "wrappers": [wrapper.name for wrapper in self.wrappers],
            "trained_on": self.trained_on,
        }
        return archive.Archive({"agent": header}, self.arrays())

    def weights_sha256(self) -> str:
        """The SHA-256 of the arrays named "weights/...", or of all arrays if there are none."""
        arrays = self.arrays()
        weights = {key: array for key, array in arrays.items() if key.startswith("weights/")}
        return archive.digest(weights or arrays)

    def _decide(
        self, obs: Sequence[Any], masks: Sequence[Any], states: Any, deterministic: bool
    ) -> tuple[list[Any], Array]:
        if not self._decisions:  # Seeded by the step count, so a reloaded agent has new noise.
            self._acting_seed = seeds.derive(self.seed, "act", self.steps) % 2**31
        count, self._decisions = len(obs), self._decisions + 1
        self._was_masked = self._was_masked or masks[0] is not None
        keys = [(self._decisions % 2**32, self._acting_seed + row) for row in range(count)]
        inputs = *self._inputs(obs, masks, states), np.array(keys, np.uint32)
        chosen = np.empty(count, self.spec.decision_dtype(inputs[2].shape[1]))
        block = min(1 << (count - 1).bit_length(), LARGEST_BLOCK)  # Few sizes, so few compiles.
        decide(self.policy(), self.spec, inputs, deterministic, block, chosen)
        return self._codecs[1].decode(chosen["action"]), chosen["memory"]

    def _inputs(
        self, obs: Sequence[Any], masks: Sequence[Any], states: Any
    ) -> tuple[Observations, Array, Array]:
        codec, shape = self._codecs[0], (len(obs), self.history + self.memory)
        states = np.zeros(shape, np.float32) if states is None or not shape[1] else states
        if np.shape(states) != shape:
            raise InputError(
                f"The recurrent state has shape {np.shape(states)}, and {shape} is needed. Pass "
                "back what step returned, or call reset() when the number of envs changes."
            )
        try:
            batch = codec.stack(obs)
        except ShapeError as error:
            hint = "act takes one observation, and act_batch several."
            if self.wrappers:
                hint = "This agent was trained with wrappers, which agent.wrap(env) applies."
            raise InputError(f"{error} {hint}") from None
        return batch, np.array(list(map(codec.mask, obs, masks))), np.asarray(states, np.float32)

    def _loop_mistakes(
        self, buffer: Buffer, added: StagedSteps, updates: int | None
    ) -> Iterator[str]:
        """Warnings for mistakes in a hand-written loop that would silently harm learning."""
        cadence, rows = self.cadence, added.segment.rows
        if cadence.replay_size is None and buffer.new_steps == 1:
            yield "This algorithm learns little from one step. Add a rollout before each learn."
        if cadence.replay_size is None and buffer.new_steps > buffer.capacity:
            yield "Some steps left the buffer before they were learned. Raise its capacity."
        if not updates and buffer.steps <= cadence.warmup_steps <= self.steps:
            yield "A new buffer warms up again before any update. Keep one buffer for the run."
        if self._was_masked and not added.has_mask.any() and rows["mask"].all():
            yield "act was given masks, but add was not. Pass it mask and next_mask."
        has_ending = (rows["status"][:-1] > Status.MIDDLE).any()
        has_state = self._states is not None and self._states.size
        if has_state and has_ending and not self._was_reset:
            yield "This agent remembers earlier steps. Call agent.reset() when an episode begins."

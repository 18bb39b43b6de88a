"""Hindsight experience replay (arXiv:1707.01495): a step is replayed as if its goal had been one
that the agent reached later in the same episode."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from paceline.core.rows import Array, Status
from paceline.core.specs import Spec
from paceline.errors import InputError
from paceline.replay.links import NO_ROW
from paceline.replay.storage import ReplayStorage, Transitions
from paceline.settings.names import can_call
from paceline.settings.wrappers import env_attribute

ACHIEVED, DESIRED = "obs.achieved_goal", "obs.desired_goal"
_STEPS_TO_COMPARE = 16
_STEPS_WITHOUT_ENDING = 10_000


class GoalOutcomes(NamedTuple):
    reward: Array  # [N]
    terminated: Array | None  # [N], or None if the env has no `compute_terminated`


GoalFunction = Callable[[Array, Array], GoalOutcomes]
"""From N achieved goals and N desired ones."""


def require_goals(spec: Spec) -> None:
    achieved, desired = map(spec.inputs.get, (ACHIEVED, DESIRED))
    if not (achieved and desired and achieved.shape == desired.shape):
        raise InputError(
            "her needs a Dict observation with the keys achieved_goal and desired_goal, each one "
            f"array of the same shape. This env has {spec.observations}."
        )


def goal_function(env: Any) -> GoalFunction:
    compute_reward = env_attribute(env, "compute_reward")
    compute_terminated = env_attribute(env, "compute_terminated")
    if not can_call(compute_reward, None, None, None):
        raise InputError(
            "her needs the env to have a method compute_reward(achieved_goal, desired_goal, info)."
        )

    def outcomes(achieved: Array, desired: Array) -> GoalOutcomes:
        reward = _for_each(compute_reward, achieved, desired).astype(np.float32)
        if not np.isfinite(reward).all():
            raise InputError("compute_reward returned NaN or infinity. Return finite rewards.")
        if callable(compute_terminated):
            with contextlib.suppress(NotImplementedError):
                return GoalOutcomes(reward, _for_each(compute_terminated, achieved, desired) != 0)
        return GoalOutcomes(reward, None)

    return outcomes


def zero_rewards(achieved: Array, desired: Array) -> GoalOutcomes:
    """A `GoalFunction` that needs no env."""
    return GoalOutcomes(np.zeros(len(achieved), np.float32), None)


def _for_each(method: Any, achieved: Array, desired: Array) -> Array:
    """[N]. Some envs' methods take a batch, and others only one pair of goals."""
    # Padded, so that an answer for each element of a goal cannot pass as one for each goal.
    rows = np.arange(max(len(achieved), achieved[0].size + 1)) % len(achieved)
    with contextlib.suppress(Exception):
        answers = np.ravel(method(achieved[rows], desired[rows], np.array([{}] * len(rows))))
        if len(answers) == len(rows):
            return answers[: len(achieved)]
    try:
        answers = np.array([method(*pair, {}) for pair in zip(achieved, desired, strict=True)])
    except KeyError as error:
        raise InputError(
            f"{method.__name__} reads info[{error}], and her passes an empty info. Put that value "
            "in achieved_goal, or use info.get with a default."
        ) from None
    if answers.size != len(achieved):
        raise InputError(f"{method.__name__} should return one number for each pair of goals.")
    return answers.ravel()


def relabel(steps: Transitions, spec: Spec, chosen: Array, goals: Array, of: GoalFunction) -> None:
    """Give new `goals`, [M, *goal shape], to the M steps marked in `chosen`, in place.

    `spec` is that of `steps`, so it says whether they are stacks of frames.
    """

    def newest(name: str) -> Array:
        values = steps.next_obs[name][chosen]
        return np.asarray(values[:, -1] if spec.frames > 1 else values, spec.inputs[name].dtype)

    # A step that terminated did so either by reaching its own goal, or whatever the goal was.
    achieved, terminated = newest(ACHIEVED), steps.terminated[chosen]
    both = (achieved, achieved[terminated]), (goals, newest(DESIRED)[terminated])
    outcomes = of(*(np.concatenate(parts).astype(achieved.dtype) for parts in both))
    if outcomes.terminated is not None:
        terminated[terminated] = ~outcomes.terminated[len(goals) :]
        steps.terminated[chosen] = terminated | outcomes.terminated[: len(goals)]
    steps.reward[chosen, 0] = outcomes.reward[: len(goals)]
    for obs in steps.obs, steps.next_obs:
        obs[DESIRED][chosen] = goals[:, None] if spec.frames > 1 else goals


class RewardCheck:
    """Warns if, for real steps, `compute_reward` does not give the rewards that the env paid."""

    def __init__(self) -> None:
        self._differs: list[bool] = []

    def add(self, paid: Array, computed: Array) -> None:
        self._differs += (~np.isclose(paid, computed, rtol=1e-3, atol=1e-5)).ravel().tolist()
        if len(self._differs) < _STEPS_TO_COMPARE:
            return
        # A few may differ, at a threshold or for a penalty such as a collision's.
        share, self._differs = np.mean(self._differs), []
        if share >= 1 / 4:
            warnings.warn(
                "compute_reward does not give the rewards that the env pays, so her mixes two "
                "tasks. Make them agree. A wrapper that changes rewards needs its own "
                "compute_reward.",
                stacklevel=1,
            )


class EpisodeIndex:
    """Lists each finished episode's steps side by side, so that a later one is drawn at once.

    It follows from the stored rows, so checkpoints need not hold it.
    """

    def __init__(self) -> None:
        self._seen = self._listed = 0  # Row ids looked at, and entries ever put in `_steps`.
        self._steps: Array = np.zeros(0, np.int64)  # Circular. Each episode is last step first.

    def future_steps(self, storage: ReplayStorage, rng: np.random.Generator, ids: Array) -> Array:
        """For each step: itself or a later one of its episode, or NO_ROW if that has not ended."""
        self._add_finished_episodes(storage)
        if not self._listed and self._seen > _STEPS_WITHOUT_ENDING:
            warnings.warn(
                f"No episode has ended in {_STEPS_WITHOUT_ENDING:,} steps, so her has had no "
                "effect. If the env has no time limit, give it one with the wrapper TimeLimit.",
                stacklevel=1,
            )
        slots = ids % storage.slots
        is_listed = self._steps[self._positions[slots] % len(self._steps)] == ids
        back = (rng.random(ids.shape) * (self._later[slots] + 1)).astype(np.int64)
        drawn = self._steps[(self._positions[slots] - back) % len(self._steps)]
        return np.where(is_listed, drawn, NO_ROW)

    def _add_finished_episodes(self, storage: ReplayStorage) -> None:
        if not len(self._steps):
            # While a row is held, fewer than `slots` rows on either side of it can be listed.
            self._steps = np.full(2 * storage.slots, NO_ROW)
            self._positions = np.zeros(storage.slots, np.int64)
            self._later = np.zeros(storage.slots, np.int32)  # Steps after each, in its episode.
        new = np.arange(max(self._seen, storage.ids.start), storage.ids.stop)
        self._seen = storage.ids.stop
        ids = new[np.isin(storage.statuses(new), (Status.TERMINATED, Status.TRUNCATED))]
        episodes, found = np.arange(len(ids)), list[tuple[Array, Array, Array]]()
        while len(ids):  # Follow all of these episodes backwards together.
            found.append((ids, episodes, np.full(len(ids), len(found))))
            ids = storage.previous_rows(ids)
            ids, episodes = ids[ids != NO_ROW], episodes[ids != NO_ROW]
        if not found:
            return
        ids, episodes, later = map(np.concatenate, zip(*found, strict=True))
        order, positions = np.lexsort((later, episodes)), self._listed + np.arange(len(ids))
        self._steps[positions % len(self._steps)], slots = ids[order], ids[order] % storage.slots
        self._positions[slots], self._later[slots] = positions, later[order]
        self._listed += len(ids)

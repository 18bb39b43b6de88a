"""What an agent needs before its first step: a buffer that fits, and nothing left to compile."""

import contextlib
import math
import time

import numpy as np

from paceline.data.agent import Agent
from paceline.data.buffer import Buffer
from paceline.data.policy import Policy
from paceline.data.recording import Recording
from paceline.data.ring import LINK_BYTES, slots_for
from paceline.data.rows import Segment, Status
from paceline.data.specs import Spec
from paceline.errors import InputError, RunError
from paceline.runs import units
from paceline.training.recipe import Recipe
from paceline.training.seats import Seats
from paceline.workers import system

_USABLE_SHARE = 0.9
_REHEARSAL_STEPS = 64
_rehearsed: dict[object, float] = {}  # So that runs in a loop spend no updates on it.


def buffer_bytes(agent: Agent, recipe: Recipe) -> int:
    """As full as this run will make it."""
    return min(
        _bytes(agent, _capacity(agent, recipe)), _bytes(agent, recipe.settings.steps or 2**60)
    )


def buffer_for(agent: Agent, recipe: Recipe, episodes: Recording | None = None) -> Buffer:
    if recipe.settings.offline and episodes is not None:
        return Buffer(len(episodes.rows))
    capacity, available = _capacity(agent, recipe), system.usable_memory()
    needed = _bytes(agent, capacity)
    setting = "rollout_steps" if agent.cadence.replay_size is None else "replay_size"
    if needed > _USABLE_SHARE * available:
        asked = agent.cadence.replay_size or agent.cadence.segment_steps
        fits = int(available / 2 / needed * min(asked, capacity))
        raise InputError(
            f"The buffer needs {units.size(needed)} of memory, and this machine has "
            f"{units.size(available)}. Lower {setting}: {fits:,} would take half."
        )
    if capacity < (least := 4 * recipe.envs * (agent.spec.open_ended or agent.spec.max_agents)):
        raise InputError(
            f"{setting} is too small for {recipe.envs} envs. Make it at least {least}."
        )
    return Buffer(capacity)


def blank_segment(spec: Spec, memory: int, steps: int = 0) -> Segment:
    """One episode of zeros."""
    rows = np.zeros(steps + 1, spec.row_dtype)
    rows["status"][1:], rows["mask"] = Status.MIDDLE, True
    decisions = np.zeros(steps + 1, spec.decision_dtype(memory))
    decisions["round"] = np.arange(steps + 1)
    return Segment(rows, decisions)


def rehearse_acting(
    policy: Policy, spec: Spec, memory: int, envs: int, deterministic: bool
) -> None:
    """`spec` is the env's, which may have more agents than the policy was trained with."""
    Seats(spec, envs, memory, 0).decide(policy, blank_segment(spec, memory), deterministic)


def rehearse_learning(twin: Agent, with_pictures: bool = False) -> float:
    """Compile the update, on an agent that can be spoiled. Returns seconds per gradient step."""
    algorithm = twin.algorithm
    if not algorithm.is_built_in() or algorithm.parts():
        return _rehearse(twin, with_pictures)
    key = algorithm.name, algorithm.model_dump_json(), twin.spec, twin.spec.max_group, with_pictures
    if key not in _rehearsed:
        _rehearsed[key] = _rehearse(twin, with_pictures)
    return _rehearsed[key]


def _rehearse(twin: Agent, with_pictures: bool) -> float:
    usual = math.ceil(twin.cadence.segment_steps * twin.cadence.updates_per_step)
    fresh = twin.arrays()
    for updates in (1, usual):
        twin.restore(fresh)
        buffer = Buffer(2 * _REHEARSAL_STEPS)
        buffer.extend(blank_segment(twin.spec, twin.memory, _REHEARSAL_STEPS))
        began = time.perf_counter()
        progress = None
        with contextlib.suppress(RunError):  # What it makes of zeros says nothing of the real run.
            progress = next((p for p in twin.update(buffer, updates) if p.updates), None)
    seconds = (time.perf_counter() - began) / max(1, progress.updates if progress else 1)
    if with_pictures:
        twin.pictures(buffer)
    return seconds


def _capacity(agent: Agent, recipe: Recipe) -> int:
    replay_size, steps = agent.cadence.replay_size, recipe.settings.steps
    overshoot = 4 * recipe.envs * agent.spec.max_agents
    if replay_size is None:
        return 2 * agent.cadence.segment_steps + overshoot  # A resume brings part of a rollout.
    field = type(agent.algorithm).model_fields.get("replay_size")
    is_too_large = _bytes(agent, replay_size) > _USABLE_SHARE * system.usable_memory()
    if steps and is_too_large and field and replay_size == field.default:
        return min(replay_size, 2 * steps + overshoot)  # This run could never fill the default.
    return replay_size


def _bytes(agent: Agent, steps: int) -> int:
    row = agent.spec.row_dtype.itemsize + agent.spec.decision_dtype(agent.memory).itemsize
    return slots_for(steps, row) * (row + LINK_BYTES)

"""What an agent needs before its first step: a buffer that fits, and nothing left to compile."""

import contextlib
import math
import time

import numpy as np

from paceline.data.agent import Agent
from paceline.data.buffer import LINK_BYTES, Buffer
from paceline.data.rows import Segment, Status
from paceline.errors import InputError, RunError
from paceline.runs import units
from paceline.training.collector import Seats
from paceline.training.recipe import Recipe
from paceline.workers import system
from paceline.workers.pool import Pool

_USABLE_SHARE = 0.9
_REHEARSAL_STEPS = 64


def new_agent(recipe: Recipe, pool: Pool) -> tuple[str, Agent]:
    """The env's behaviour, and an untrained agent for it."""
    (behaviour, spec), *others = pool.description.specs.items()
    if others:
        raise InputError("This env has several behaviours, and a run trains only one.")
    return behaviour, recipe.algorithm.create(spec, recipe.settings.seed)


def buffer_bytes(agent: Agent, recipe: Recipe) -> int:
    """As full as this run will make it."""
    return min(_capacity(agent, recipe), recipe.settings.steps or 2**63) * _row_bytes(agent)


def buffer_for(agent: Agent, recipe: Recipe) -> Buffer:
    capacity, available = _capacity(agent, recipe), system.usable_memory()
    needed = capacity * _row_bytes(agent)
    setting = "rollout_steps" if agent.cadence.replay_size is None else "replay_size"
    if needed > _USABLE_SHARE * available:
        asked = agent.cadence.replay_size or agent.cadence.segment_steps
        fits = int(available / 2 / needed * min(asked, capacity))
        raise InputError(
            f"The buffer needs {units.size(needed)} of memory, and this machine has "
            f"{units.size(available)}. Lower {setting}: {fits:,} would take half."
        )
    if capacity < (least := 4 * recipe.envs * agent.spec.max_agents):
        raise InputError(
            f"{setting} is too small for {recipe.envs} envs. Make it at least {least}."
        )
    return Buffer(capacity)


def blank_segment(agent: Agent, steps: int = 0) -> Segment:
    """One episode of zeros."""
    rows = np.zeros(steps + 1, agent.spec.row_dtype)
    rows["status"][1:], rows["mask"] = Status.MIDDLE, True
    return Segment(rows, np.zeros(steps + 1, agent.spec.decision_dtype(agent.memory)))


def rehearse_acting(agent: Agent, envs: int, deterministic: bool) -> None:
    Seats(agent.spec, envs, agent.memory, 0).decide(
        agent.policy(), blank_segment(agent), deterministic
    )


def rehearse_learning(agent: Agent) -> float:
    """Compile the update, on a twin that is then thrown away. Returns seconds per gradient step."""
    twin, buffer = agent.algorithm.create(agent.spec, agent.seed), Buffer(4 * _REHEARSAL_STEPS)
    usual = math.ceil(agent.cadence.segment_steps * agent.cadence.updates_per_step)
    fresh = twin.arrays()
    for updates in (1, usual):
        twin.restore(fresh)
        buffer.extend(blank_segment(agent, _REHEARSAL_STEPS))
        began = time.perf_counter()
        progress = None
        with contextlib.suppress(RunError):  # What it makes of zeros says nothing of the real run.
            progress = next((p for p in twin.update(buffer, updates) if p.updates), None)
    return (time.perf_counter() - began) / max(1, progress.updates if progress else 1)


def _capacity(agent: Agent, recipe: Recipe) -> int:
    def rows_for(steps: int) -> int:
        """Enough even if each step is a whole episode, with room to overshoot."""
        return 2 * steps + 4 * recipe.envs * agent.spec.max_agents

    replay_size, steps = agent.cadence.replay_size, recipe.settings.steps
    if replay_size is None:
        return rows_for(agent.cadence.segment_steps)
    is_default = replay_size == getattr(type(agent.algorithm)(), "replay_size", None)
    is_too_large = replay_size * _row_bytes(agent) > _USABLE_SHARE * system.usable_memory()
    # A default that the run could never fill is no reason to refuse it.
    return (
        min(replay_size, rows_for(steps)) if steps and is_default and is_too_large else replay_size
    )


def _row_bytes(agent: Agent) -> int:
    spec = agent.spec
    return spec.row_dtype.itemsize + spec.decision_dtype(agent.memory).itemsize + LINK_BYTES

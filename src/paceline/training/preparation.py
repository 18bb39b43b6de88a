"""What an agent needs before its first step: a buffer that fits, and nothing left to compile."""

import math
import time

import numpy as np

from paceline.data.agent import Agent
from paceline.data.buffer import LINK_BYTES, Buffer
from paceline.data.rows import Segment, Status
from paceline.errors import InputError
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


def buffer_bytes(agent: Agent, envs: int) -> int:
    """When it is full."""
    return _capacity(agent, envs) * _row_bytes(agent)


def buffer_for(agent: Agent, envs: int) -> Buffer:
    needed, available = buffer_bytes(agent, envs), system.usable_memory()
    setting = "rollout_steps" if agent.cadence.replay_size is None else "replay_size"
    if needed > _USABLE_SHARE * available:
        fits = int(
            available / 2 / needed * (agent.cadence.replay_size or agent.cadence.segment_steps)
        )
        raise InputError(
            f"The buffer needs {units.size(needed)} of memory, and this machine has "
            f"{units.size(available)}. Lower {setting}: {fits:,} would take half."
        )
    least = 4 * envs * agent.spec.max_agents
    if _capacity(agent, envs) < least:
        raise InputError(f"{setting} is too small for {envs} envs. Make it at least {least}.")
    return Buffer(_capacity(agent, envs))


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
        progress = next((p for p in twin.update(buffer, updates) if p.updates), None)
    return (time.perf_counter() - began) / max(1, progress.updates if progress else 1)


def _capacity(agent: Agent, envs: int) -> int:
    """Without replay: one segment, even if each step is a whole episode, with room to overshoot."""
    seats = envs * agent.spec.max_agents
    return agent.cadence.replay_size or 2 * agent.cadence.segment_steps + 4 * seats


def _row_bytes(agent: Agent) -> int:
    spec = agent.spec
    return spec.row_dtype.itemsize + spec.decision_dtype(agent.memory).itemsize + LINK_BYTES

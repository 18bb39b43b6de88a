"""The size of an agent's buffer for a run, checked against the machine's memory."""

from paceline.agents.agent import Agent
from paceline.config.run_config import RunConfig
from paceline.display import units
from paceline.errors import InputError
from paceline.replay.buffer import Buffer
from paceline.replay.storage import LINK_BYTES, slots_for
from paceline.workers import system

_USABLE_SHARE = 0.9


def buffer_bytes(agent: Agent, config: RunConfig) -> int:
    """Its size when it is as full as this run will make it."""
    return _bytes(agent, min(_capacity(agent, config), config.settings.steps or 2**60))


def buffer_for(agent: Agent, config: RunConfig) -> Buffer:
    capacity, available = _capacity(agent, config), system.usable_memory()
    needed = _bytes(agent, capacity)
    setting = "rollout_steps" if agent.cadence.replay_size is None else "replay_size"
    if needed > _USABLE_SHARE * available:
        asked = agent.cadence.replay_size or agent.cadence.segment_steps
        fits = int(available / 2 / needed * min(asked, capacity))
        raise InputError(
            f"The buffer needs {units.size(needed)} of memory, and this machine has "
            f"{units.size(available)}. Lower {setting}: {fits:,} would take half."
        )
    agents = 1 if agent.spec.has_sparse_slots else agent.spec.max_agents
    if capacity < (least := 4 * config.envs * agents):
        message = f"{setting} is too small for {config.envs} envs. Make it at least {least}."
        raise InputError(message)
    return Buffer(capacity)


def _capacity(agent: Agent, config: RunConfig) -> int:
    replay_size, steps = agent.cadence.replay_size, config.settings.steps
    frames = getattr(agent.algorithm, "frame_stack", 1)  # A stack reaches back over this many rows.
    overshoot = (3 + frames) * config.envs * agent.spec.max_agents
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

"""The state of a resumed run, from its newest checkpoint that is neither damaged nor diverged."""

from collections.abc import Callable
from typing import NamedTuple

from paceline.actors.buffers import buffer_for
from paceline.config.run_config import RunConfig
from paceline.core import archive
from paceline.core.archive import Archive, DamagedError
from paceline.core.events import Event, Notify
from paceline.core.rows import blank_segment
from paceline.replay.buffer import Buffer
from paceline.runs.checkpoints import Checkpoints
from paceline.runs.divergence import has_diverged, newest_working
from paceline.training.policy_map import PolicyMap


class Restored(NamedTuple):
    checkpoint: Archive
    policy_map: PolicyMap
    buffers: dict[str, Buffer]
    """For the policies whose replay was saved, unless the run has no steps left."""


def restore(
    config: RunConfig, store: Checkpoints, notify: Notify, heartbeat: Callable[[], None]
) -> Restored | None:
    """None if there is no checkpoint. `heartbeat` is called between blocks of the replay."""

    def warn(message: str) -> None:
        notify(Event("damaged_checkpoint", message))

    def load(checkpoint: Archive) -> Restored:
        policy_map, buffers = PolicyMap.restored(config, checkpoint), {}
        if policy_map.steps_left(checkpoint.header["run"]["policy_steps"]):
            if has_diverged(checkpoint) and (step := newest_working(store)) is not None:
                text = f"The newest weights have diverged, so the run goes back to step {step:,}."
                notify(Event("diverged", text, facts={"at": step}))
                store.set_aside_after(step, "diverged")
                return load(archive.read(store.path(step)))
            for name in checkpoint.header.get("replay", ()):
                agent = policy_map.agents[name]
                buffers[name] = buffer_for(agent, config)
                blank = blank_segment(agent.spec, agent.memory)
                store.restore_buffer(checkpoint, name, buffers[name], blank, heartbeat)
            store.set_aside_after(checkpoint.header["run"]["steps"])
        return Restored(checkpoint, policy_map, buffers)

    try:
        return store.newest_undamaged(load, warn)
    except DamagedError:
        # Checkpoints share their replay blocks, so one bad block can spoil them all.
        checkpoint = store.newest_undamaged(lambda state: state, lambda text: None)
        if checkpoint is None or not checkpoint.header.pop("replay", None):
            raise
    warn("The saved replay is damaged. It is left out, and will fill again.")
    return load(checkpoint)

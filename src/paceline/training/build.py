"""Builds or restores what a run trains with: envs, agents, buffers and collector, all compiled."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from paceline.actors.agent_slots import compile_acting
from paceline.actors.buffers import buffer_for
from paceline.actors.collector import Collector
from paceline.actors.evaluator import match_agents
from paceline.actors.factory import CollectorFactory
from paceline.agents.agent import Agent
from paceline.config.run_config import RunConfig
from paceline.core import allocator, archive
from paceline.core.archive import Archive, DamagedError
from paceline.core.events import Event, Notify
from paceline.core.rows import blank_segment
from paceline.core.specs import Spec
from paceline.errors import DivergedError, InputError
from paceline.replay import hindsight
from paceline.replay.buffer import Buffer
from paceline.runs.checkpoints import Checkpoints
from paceline.runs.divergence import has_diverged, newest_working
from paceline.runs.folder import RunFolder
from paceline.runs.logger import Logger
from paceline.supervision.control import Control
from paceline.supervision.threads import WatchedThread
from paceline.training.counters import Counters
from paceline.training.policy_learner import PolicyLearner
from paceline.training.policy_map import PolicyMap
from paceline.training.scheduling.curriculum import Curriculum
from paceline.training.scheduling.scheduler import Scheduler

_BLANK_STEPS = 64
_LARGE_UPDATE_SECONDS = 0.05
_seconds_per_update: dict[object, float] = {}  # So that runs in a loop need not time it again.


class RunContext(NamedTuple):
    """What exists from the first moment of a run, before anything has been started."""

    config: RunConfig
    folder: RunFolder | None
    control: Control
    logger: Logger
    envs: CollectorFactory
    counters: Counters
    acting_thread: WatchedThread
    learner_thread: WatchedThread

    def warn(self, kind: str, message: str) -> None:
        self.logger.event(Event(kind, message))


class Restored(NamedTuple):
    """The state of a resumed run."""

    checkpoint: Archive
    policy_map: PolicyMap
    buffers: dict[str, Buffer]
    """For the policies whose replay was saved, unless the run has no steps left."""


class Components(NamedTuple):
    policy_map: PolicyMap
    scheduler: Scheduler
    learners: dict[str, PolicyLearner]
    """For each policy that learns."""
    collector: Collector


def build(
    run: RunContext, restored: Restored | None, on_agents: Callable[[PolicyMap], None]
) -> Components:
    """Call on the acting thread. `on_agents` gets them early, in case a stop ends the compiling."""
    settings, counters = run.config.settings, run.counters
    checkpoint, buffers = (restored.checkpoint, restored.buffers) if restored else (None, {})
    curriculum = Curriculum(settings.env_params, run.logger.event)
    if checkpoint:  # Before the envs start, so that their first episodes are of the right lesson.
        curriculum.restore(checkpoint.header["curriculum"])
    agents = restored.policy_map.agents if restored else {}
    description = run.envs.start(curriculum.samplers, counters.steps, agents)

    run.acting_thread.begin("building the agent")
    on_agents(policy_map := _policy_map(run, description.specs, restored))
    scheduler = Scheduler(settings, policy_map, description, curriculum, run.logger.event)
    if checkpoint:
        scheduler.restore(checkpoint)
    for name, agent in policy_map.learning.items():
        buffers[name] = _buffer(run, name, agent, description.specs[name], buffers.get(name))
        run.envs.supply_goals(agent)

    # Learning and acting compile side by side.
    run.acting_thread.begin("compiling")
    clones = {name: agent.clone() for name, agent in policy_map.learning.items()}
    with_images = run.folder is not None
    timings = run.learner_thread.submit(
        "compiling", lambda: {name: compile_learning(x, with_images) for name, x in clones.items()}
    )
    policies = {name: agent.policy() for name, agent in policy_map.agents.items()}
    for name, agent in policy_map.agents.items() if settings.eval_every else ():
        compile_acting(policies[name], description.specs[name], agent.state_size, 1, True)
    try:
        snapshot = scheduler.snapshot(policies)
        collector = run.envs.collector(policy_map.agents, snapshot, counters.steps)
    except InputError:  # Python aborts if it exits while the learner is inside XLA's compiler.
        run.acting_thread.begin("waiting for the learner", is_timed=False)
        run.control.result(timings)
        raise
    run.acting_thread.begin("waiting for the learner", is_timed=False)
    seconds = run.control.result(timings)
    run.control.raise_if_halted()
    if max(seconds.values()) > _LARGE_UPDATE_SECONDS:
        allocator.touch_spare_memory()
    learners = {k: PolicyLearner(x, buffers[k], seconds[k]) for k, x in policy_map.learning.items()}
    return Components(policy_map, scheduler, learners, collector)


def compile_learning(clone: Agent, with_images: bool = False) -> float:
    """Run the update on zeros, in a throwaway agent. Returns the seconds for a gradient step."""
    algorithm = clone.algorithm
    clone.goal_function = hindsight.zero_rewards  # Zeros need not be a goal that the env accepts.
    if not algorithm.is_built_in() or algorithm.parts():
        return _time_update(clone, with_images)
    key = algorithm.name, algorithm.model_dump_json(), clone.spec, clone.spec.max_group, with_images
    if key not in _seconds_per_update:
        _seconds_per_update[key] = _time_update(clone, with_images)
    return _seconds_per_update[key]


def _time_update(clone: Agent, with_images: bool) -> float:
    usual = math.ceil(clone.cadence.segment_steps * clone.cadence.updates_per_step)
    fresh = clone.arrays()
    for updates in (1, usual):  # The first compiles, and the second is timed.
        clone.restore(fresh)
        buffer = Buffer(2 * _BLANK_STEPS)
        buffer.extend(blank_segment(clone.spec, clone.memory, _BLANK_STEPS))
        began, progress = time.perf_counter(), None
        with contextlib.suppress(DivergedError):  # Diverging on zeros says nothing of the real run.
            progress = next((p for p in clone.update(buffer, updates) if p.updates), None)
    seconds = (time.perf_counter() - began) / max(1, progress.updates if progress else 1)
    if with_images:
        clone.pictures(buffer)
    return seconds


def _policy_map(run: RunContext, specs: Mapping[str, Spec], restored: Restored | None) -> PolicyMap:
    if restored is None:
        policy_map = PolicyMap.new(run.config, specs, lambda text: run.warn("policies", text))
    elif list(match_agents(restored.policy_map.agents, specs).values()) == list(specs):
        policy_map = restored.policy_map
    else:
        raise InputError(f"The env's policies are now {', '.join(specs)}. Use the run's own env.")
    for agent in policy_map.agents.values() if run.folder else ():
        archive.checked(agent.arrays())  # Now, rather than at the first checkpoint.
    for agent in policy_map.learning.values():
        if (warmup := agent.cadence.warmup_steps) >= (policy_map.length or math.inf):
            run.warn(
                "warmup",
                f"The run ends at step {policy_map.length:,}, before warmup_steps={warmup:,} is "
                "over, so nothing will be learned.",
            )
    return policy_map


def _buffer(
    run: RunContext, name: str, agent: Agent, env_spec: Spec, restored: Buffer | None
) -> Buffer:
    episodes = run.envs.read_demos(name, replace(env_spec, state=None))
    buffer = run.envs.new_buffer(agent, episodes) if restored is None else restored
    now = episodes.steps if episodes else 0
    if (before := run.counters.demo_steps.setdefault(name, now)) != now:
        run.warn("demos", f"demos had {before:,} steps when the run began, and now has {now:,}.")
    run.envs.supply_demos(name, agent, episodes, buffer)
    return buffer


def restore(
    config: RunConfig, store: Checkpoints, notify: Notify, heartbeat: Callable[[], None]
) -> Restored | None:
    """Load the newest checkpoint that is neither damaged nor diverged. None if there is none.

    `heartbeat` is called between blocks of the replay.
    """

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

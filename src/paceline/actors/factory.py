"""Where a run's steps come from: envs on this machine, envs on a cluster, or recordings."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from paceline.actors import buffers
from paceline.actors.agent_slots import compile_acting
from paceline.actors.cluster.remote_collector import RemoteCollector
from paceline.actors.cluster.remote_pool import RemotePool
from paceline.actors.collector import Collector, LocalCollector, OfflineCollector
from paceline.actors.compiled import CompiledCollector
from paceline.actors.goal_env import GoalEnv
from paceline.actors.policy_snapshot import PolicySnapshot
from paceline.agents.agent import Agent
from paceline.config import demos
from paceline.config.run_config import RunConfig
from paceline.core import seeds
from paceline.core.events import Event
from paceline.core.specs import Spec
from paceline.datasets import reading
from paceline.envs.gymnasium import BEHAVIOUR
from paceline.errors import InputError
from paceline.jax_envs.source import JaxSource
from paceline.nets.policy import CompiledPolicy
from paceline.replay.buffer import Buffer
from paceline.replay.recording import Recording
from paceline.supervision.threads import WatchedThread
from paceline.workers import system
from paceline.workers.faults import Supervision
from paceline.workers.pool import Pool
from paceline.workers.transport import EnvDescription

Agents = Mapping[str, Agent]
_ROUNDS_PER_STEP = 2**20  # A resumed run's rounds must number above those already in the replay.


class CollectorFactory(ABC):
    """Starts a run's envs, owns them, and makes its buffers and collector. Call from `thread`."""

    pool: Pool | RemotePool | None = None

    def __init__(self, config: RunConfig, supervision: Supervision, thread: WatchedThread) -> None:
        self._config, self._supervision, self._thread = config, supervision, thread
        self.goal_env: GoalEnv | None = None

    @abstractmethod
    def __str__(self) -> str:
        """What follows "Training ppo" in the run's first line of output."""

    @abstractmethod
    def start(self, env_params: Mapping[str, Any], steps: int, restored: Agents) -> EnvDescription:
        """`steps` is where the run starts. A resumed one has its agents already."""

    @abstractmethod
    def collector(self, agents: Agents, snapshot: PolicySnapshot, steps: int) -> Collector: ...

    def new_buffer(self, agent: Agent, episodes: Recording | None) -> Buffer:
        return buffers.buffer_for(agent, self._config)

    def read_demos(self, policy: str, spec: Spec | None) -> Recording | None:
        config = self._config
        if not (paths := config.demos(policy)):
            return None
        are_normalized = config.settings.actions_in_input_normalized
        if spec is not None and not config.source.name:
            # A resumed run with no env took its bounds from these files, so they are in no doubt.
            are_normalized = bool(are_normalized)

        def warn(message: str) -> None:
            self._supervision.notify(Event("demos", message))

        return reading.read(paths, spec, policy, are_normalized, warn, self.heartbeat)

    def supply_demos(
        self, name: str, agent: Agent, episodes: Recording | None, buffer: Buffer
    ) -> None:
        """Give the episodes to whatever uses them: the agent's imitation losses, or its replay."""
        config, settings, keys = self._config, self._config.settings, agent.algorithm.imitating_keys
        if episodes is None:
            demos.require_suitable(agent.algorithm, False, config)
            return
        replay_use = "the replay" if settings.prefill else ""
        if settings.offline:
            replay_use = "offline learning"
        if replay_use and agent.cadence.replay_size is None:
            raise InputError(
                f"{type(agent.algorithm).__name__} has no replay to put demonstrations in. Use bc, "
                "iql, dqn or sac, or have it imitate them: --set cloning=1, or --set gail=1."
            )
        if replay_use and agent.spec.state:
            raise InputError("Recordings hold no env.state(). Give critic_state keys in its place.")
        has_rewards = episodes.rows["reward"].any()
        if replay_use and not (keys or has_rewards) and hasattr(agent.algorithm, "gamma"):
            text = (
                "Every reward in demos is zero, so they teach no values. Use bc, cloning or gail."
            )
            self._supervision.notify(Event("demos", text))
        if keys:
            agent.add_demos(episodes)
        if replay_use and not len(buffer):
            buffer.add_episodes(episodes)
            buffer.attach(agent)
            if agent.steps:  # It has counted them before the resume.
                buffer.skip_new()
        if not (uses := " and ".join(filter(None, (*keys, replay_use)))):
            return
        message = (
            f"Read {episodes.steps:,} steps in {len(episodes.returns):,} episodes, mean return "
            f"{np.mean(episodes.returns):.4g}, for {uses}."
        )
        if not config.source.name:
            message += f" With no env, the agent has {episodes.spec}."
        elif settings.offline and not agent.algorithm.is_offline:
            message += " A new run with --set prefill=true would learn from the env as well."
        self._supervision.notify(Event("demos", message, "info", {"policy": name}))

    def supply_goals(self, agent: Agent) -> None:
        """With `her`, give the agent an env that computes rewards for other goals."""
        if not agent.algorithm.needs_goal_env:
            return
        if self.goal_env is None:
            self._thread.begin("starting the envs", is_timed=False)
            self.goal_env = GoalEnv(self._config, self._supervision)
            self.goal_env.open()
        self._thread.begin("setting up")
        self.goal_env.supply(agent)

    def heartbeat(self) -> None:
        """Call between two pieces of a long load, to restart the stall timeout."""
        self._thread.begin("loading steps")
        self._supervision.raise_if_halted()

    def pool_totals(self) -> tuple[int, float]:
        """The env restarts so far, and the longest that an env has waited, in seconds."""
        return (self.pool.restarts, self.pool.longest_wait) if self.pool else (0, 0.0)

    def close(self, is_hurried: bool = False) -> None:
        with contextlib.ExitStack() as stack:
            for envs in filter(None, (self.goal_env, self.pool)):
                stack.callback(envs.close, is_hurried)

    def _open(self, pool: Pool | RemotePool, env_params: Mapping[str, Any]) -> EnvDescription:
        config, notify = self._config, self._supervision.notify
        if (asked := config.settings.workers or 0) > (most := config.instances):
            message = f"workers={asked} is more than envs={most}, so {most} will run. Raise envs"
            if most < config.envs:
                message = (
                    f"workers={asked} is more than the vector env's instances, so {most} will run. "
                    "Lower envs_per_instance"
                )
            notify(Event("workers", f"{message} to use more."))
        self._thread.begin("starting the envs", is_timed=False)
        description = pool.open(env_params)
        if description.hint and config.envs > 1:
            notify(Event("hint", description.hint, "info"))
        return description

    def _seed(self, purpose: str, steps: int) -> int:
        """It follows from `steps`, so that a resumed run does not repeat its first episodes."""
        return seeds.derive(self._config.settings.seed, f"{purpose} from", steps)


class LocalEnvs(CollectorFactory):
    pool: Pool | None = None

    def __str__(self) -> str:
        config = self._config
        return f"on {config.source.name} with envs={config.envs}, workers={config.workers}"

    def start(self, env_params: Mapping[str, Any], steps: int, restored: Agents) -> EnvDescription:
        config, seed = self._config, self._seed("envs", steps)
        if config.workers > (cores := system.usable_cores()):
            message = (
                f"{config.workers} workers will share {cores} usable cores. The result is the "
                "same, but it is faster only if the env mostly waits."
            )
            self._supervision.notify(Event("workers", message))
        self.pool = Pool(config.source, config.envs, config.workers, seed, self._supervision)
        return self._open(self.pool, env_params)

    def collector(self, agents: Agents, snapshot: PolicySnapshot, steps: int) -> Collector:
        assert self.pool is not None
        pool, sizes = self.pool, {name: agent.state_size for name, agent in agents.items()}
        for name, spec in pool.description.specs.items():
            compile_acting(snapshot.policies[name], spec, sizes[name], pool.envs, False)
        seed, first_round = self._seed("actions", steps), steps * _ROUNDS_PER_STEP
        lockstep = self._config.settings.pace != "realtime"
        return LocalCollector(pool, sizes, snapshot, seed, self._thread, first_round, lockstep)


class CompiledEnvs(LocalEnvs):
    """A JAX env, in this process. Only a policy that is not JAX code needs it in workers."""

    def __str__(self) -> str:
        config = self._config
        compiled = f"on {config.source.name} with envs={config.envs}, in one compiled rollout"
        return compiled if self.pool is None else super().__str__()

    def start(self, env_params: Mapping[str, Any], steps: int, restored: Agents) -> EnvDescription:
        source = self._config.source
        assert isinstance(source, JaxSource)
        self._thread.begin("starting the envs")
        self._env = env = source.batched(self._config.envs)
        return EnvDescription({BEHAVIOUR: env.spec}, env.episode_limit, {BEHAVIOUR: (0,)})

    def collector(self, agents: Agents, snapshot: PolicySnapshot, steps: int) -> Collector:
        config, policy = self._config, snapshot.policies[BEHAVIOUR]
        if not isinstance(policy, CompiledPolicy):
            super().start({}, steps, {})
            return super().collector(agents, snapshot, steps)
        if config.instances > 1:
            raise InputError("A JAX env's rollout is one compiled call. Remove envs_per_instance.")
        if (asked := config.settings.workers or 0) > 1:
            message = f"workers={asked} has no effect: a JAX env is compiled with the policy."
            self._supervision.notify(Event("workers", message))
        seed, first_round = self._seed("envs", steps), steps * _ROUNDS_PER_STEP
        watchers = self._thread, self._supervision
        return CompiledCollector(self._env, agents[BEHAVIOUR], policy, seed, *watchers, first_round)


class ClusterEnvs(CollectorFactory):
    pool: RemotePool | None = None

    def __str__(self) -> str:
        return f"on {self._config.source.name} with envs={self._config.envs}, on a cluster"

    def start(self, env_params: Mapping[str, Any], steps: int, restored: Agents) -> EnvDescription:
        self.pool = RemotePool(self._config, self._seed("envs", steps), self._supervision)
        return self._open(self.pool, env_params)

    def collector(self, agents: Agents, snapshot: PolicySnapshot, steps: int) -> RemoteCollector:
        assert self.pool is not None
        sizes = {name: agent.state_size for name, agent in agents.items()}
        seed, first_round = self._seed("actions", steps), steps * _ROUNDS_PER_STEP
        return RemoteCollector(self.pool, sizes, snapshot, seed, self._thread, first_round)


class Recordings(CollectorFactory):
    """Offline learning. The only env is evaluation's, if there is even that."""

    def __init__(
        self,
        config: RunConfig,
        supervision: Supervision,
        thread: WatchedThread,
        describe_env: Callable[[], EnvDescription],
    ) -> None:
        super().__init__(config, supervision, thread)
        self._describe_env = describe_env
        self._read_early: dict[str, Recording | None] = {}

    def __str__(self) -> str:
        return "offline"

    def start(self, env_params: Mapping[str, Any], steps: int, restored: Agents) -> EnvDescription:
        if self._config.source.name:
            self._thread.begin("starting the envs", is_timed=False)
            return self._describe_env()._replace(is_dense=False)  # No worker will collect.
        if not (specs := {name: agent.spec for name, agent in restored.items()}):
            names = self._config.policies or [BEHAVIOUR]
            self._read_early = {name: self.read_demos(name, None) for name in names}
            specs = {name: x.spec for name, x in self._read_early.items() if x is not None}
        return EnvDescription(specs, None, dict.fromkeys(specs, (0,)))

    def collector(self, agents: Agents, snapshot: PolicySnapshot, steps: int) -> OfflineCollector:
        policy = self._config.policy
        return OfflineCollector({k: x for k, x in agents.items() if not policy(k).role.frozen})

    def new_buffer(self, agent: Agent, episodes: Recording | None) -> Buffer:
        return Buffer(len(episodes.rows) if episodes else 1)

    def read_demos(self, policy: str, spec: Spec | None) -> Recording | None:
        return self._read_early.pop(policy, None) or super().read_demos(policy, spec)


def collector_factory(
    config: RunConfig,
    supervision: Supervision,
    thread: WatchedThread,
    describe_evaluation_env: Callable[[], EnvDescription],
) -> CollectorFactory:
    if config.settings.offline:
        return Recordings(config, supervision, thread, describe_evaluation_env)
    if config.settings.cluster:
        return ClusterEnvs(config, supervision, thread)
    return local_envs(config, supervision, thread)


def local_envs(config: RunConfig, supervision: Supervision, thread: WatchedThread) -> LocalEnvs:
    kind = CompiledEnvs if config.source.capabilities.is_compiled else LocalEnvs
    return kind(config, supervision, thread)

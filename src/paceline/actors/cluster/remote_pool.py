"""Places a run's remote workers on nodes, calls them, and moves one whose node is lost."""

import collections
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from paceline.actors.cluster.ray_cluster import Cluster, NodeLost, Remote
from paceline.actors.cluster.remote_worker import RemoteStatus, RemoteWorker, RemoteWorkerConfig
from paceline.config.run_config import RunConfig
from paceline.core import seeds
from paceline.core.events import Event
from paceline.errors import InputError, RunError
from paceline.workers.env_factory import PickledEnvFactory
from paceline.workers.faults import Supervision
from paceline.workers.pool import split_envs
from paceline.workers.transport import EnvDescription

RemoteCall = tuple[str, bytes]
"""The name of a method of `RemoteWorker`, and its pickled arguments."""
Recover = Callable[[range], list[RemoteCall]]
_MAX_LOSSES = 3
_SHORTEST_TIMEOUT = 10.0


def remote_call(name: str, *arguments: Any) -> RemoteCall:
    try:
        return name, cloudpickle.dumps(arguments)
    except Exception as error:
        raise InputError(
            f"The policy cannot be sent to other nodes ({error}). Make it something that can be "
            "pickled, or leave out cluster."
        ) from None


def spread(workers: int, free_cpus: Mapping[str, int]) -> dict[str, int]:
    """Workers for each node that gets any, as evenly as the free CPUs allow."""
    turns = sorted((n / free, -free, node) for node, free in free_cpus.items() for n in range(free))
    return dict(sorted(collections.Counter(node for *_, node in turns[:workers]).items()))


@dataclass
class Shard:
    """One node's part of the envs."""

    config: RemoteWorkerConfig
    remote: Remote
    calls: list[RemoteCall] = field(default_factory=list)
    """The first is running."""
    result: Any = None
    losses: int = 0
    """How often its node was lost since it last completed its calls."""
    restarts: int = 0
    activity: list[dict[str, Any]] = field(default_factory=list)


class RemotePool:
    """Opened, watched and closed like a `Pool`, but each call plays many rounds."""

    description: EnvDescription

    def __init__(self, config: RunConfig, seed: int, supervision: Supervision) -> None:
        self.envs, self._settings, self._seed = config.envs, config.settings, seed
        self._env_factory, self._supervision = PickledEnvFactory.pack(config.source), supervision
        self._cluster: Cluster | None = None
        self._shards: list[Shard] = []
        self._lost_nodes: list[str] = []
        self.env_params: Any = None
        """For envs that have yet to start. The others get theirs with each policy snapshot."""
        self.restarts, self.longest_wait = 0, 0.0

    def open(self, env_params: Any) -> EnvDescription:
        self.env_params, settings, factory = env_params, self._settings, self._env_factory
        self._cluster = cluster = Cluster(str(settings.cluster), self._supervision.halt)
        instances = len(range(0, self.envs, factory.instance_size))
        asked = min(settings.workers or 1, instances)
        free = cluster.free_cpus(asked, f"This run, with workers={asked},")
        counts = spread(asked if settings.workers else instances, free)
        shares = split_envs(range(self.envs), factory.instance_size, list(counts.values()))
        for (node, workers), share in zip(counts.items(), shares, strict=True):
            config = RemoteWorkerConfig(
                factory, self.envs, share, workers, self._seed, settings.limits, settings.threads
            )
            self._shards.append(Shard(config, self._place(node, workers)))
        message = f"{sum(counts.values())} workers run on {len(counts)} of the cluster's nodes."
        self._supervision.notify(Event("cluster", message, "info", {"workers": counts}))
        calls = [remote_call("open", x.config, env_params) for x in self._shards]
        found: list[EnvDescription] = self.run(calls)
        if any(description != found[0] for description in found):
            raise InputError("The env's spaces differ between nodes. Give each the same code.")
        self.description = found[0]
        return self.description

    def run(self, calls: Sequence[RemoteCall], recover: Recover | None = None) -> list[Any]:
        """Each shard's result, in env order. A single call goes to all of them.

        If a shard has to move to another node, `recover` is given its envs, and returns the calls
        that replace its own. By default its own is repeated.
        """
        assert self._cluster is not None
        for shard, own in zip(self._shards, itertools.cycle(calls)):
            shard.calls = [own]
            shard.remote.send(*own)
        while busy := [shard for shard in self._shards if shard.calls]:
            self._cluster.wait([shard.remote for shard in busy], 0.1)
            self._supervision.raise_if_halted()
            for shard in busy:
                try:
                    if (status := shard.remote.answer()) is not None:
                        self._take(shard, status)
                except NodeLost as cause:
                    self._move(shard, cause, recover)
        return [shard.result for shard in self._shards]

    def activity(self) -> list[dict[str, Any]]:
        return [x | {"node": shard.remote.node} for shard in self._shards for x in shard.activity]

    def close(self, is_hurried: bool = False) -> None:
        if (cluster := self._cluster) is None:
            return
        closing = [shard.remote for shard in self._shards]
        deadline = time.monotonic() + 3 + (0 if is_hurried else self._settings.step_timeout)
        try:
            for remote in closing:
                remote.send(*remote_call("close", is_hurried))
            while closing and time.monotonic() < deadline:
                cluster.wait(closing, 0.1)
                closing = [remote for remote in closing if self._is_closing(remote)]
        finally:
            for shard in self._shards:
                shard.remote.end()
            self._cluster, self._shards = None, []
            cluster.leave()

    def _is_closing(self, remote: Remote) -> bool:
        try:
            if (status := remote.answer()) is None:
                return True
        except (NodeLost, RunError):
            return False
        self._forward(status)
        if not status.is_done:
            remote.send()
        return not status.is_done

    def _place(self, node: str, cpus: int) -> Remote:
        assert self._cluster is not None
        timeout = max(self._settings.step_timeout, _SHORTEST_TIMEOUT)
        return Remote(self._cluster, RemoteWorker, node, cpus, timeout)

    def _forward(self, status: RemoteStatus) -> None:
        for event in status.events:
            self._supervision.notify(event)
        if status.printed:
            self._supervision.show(status.printed)

    def _take(self, shard: Shard, status: RemoteStatus) -> None:
        self._forward(status)
        self.restarts += status.restarts - shard.restarts
        shard.restarts = status.restarts
        self.longest_wait = max(self.longest_wait, status.longest_wait)
        shard.activity = status.activity or shard.activity
        if status.error is not None:
            raise status.error
        if status.stuck[0] > (limit := self._settings.stall_timeout):
            raise RunError(
                f"Acting stalled on node {shard.remote.node[:8]}: no progress for {limit:g} s. "
                f"Raise stall_timeout if it needs that long.\n{status.stuck[1]}"
            )
        if status.is_done:
            shard.result, shard.calls = status.result, shard.calls[1:]
            shard.losses = shard.losses if shard.calls else 0
        if shard.calls:
            shard.remote.send(*(shard.calls[0] if status.is_done else ()))

    def _move(self, shard: Shard, cause: NodeLost, recover: Recover | None) -> None:
        """To the least loaded node, even if it has no CPUs to spare, so that the run goes on."""
        assert self._cluster is not None
        share, old = shard.config.share, shard.remote.node
        shard.remote.end()
        self._lost_nodes.append(old)
        shard.losses, shard.restarts, self.restarts = shard.losses + 1, 0, self.restarts + 1
        loss = f"Envs {share[0]} to {share[-1]} were lost on node {old[:8]}: {cause}".rstrip(".")
        if not (nodes := self._cluster.nodes()) or shard.losses > _MAX_LOSSES:
            raise RunError(
                f"{loss}. No node is left that can run them. See that each has this Paceline and "
                "the env's code, and resume."
            )

        def load(node: str) -> tuple[int, float]:
            workers = sum(x.config.workers for x in self._shards if x.remote.node == node)
            return self._lost_nodes.count(node), workers / nodes[node]

        shard.remote = self._place(min(nodes, key=load), cpus=0)
        seed = seeds.derive(self._seed, "moved", len(self._lost_nodes))
        shard.config = shard.config._replace(seed=seed)
        later = recover(share) if recover else [x for x in shard.calls[-1:] if x[0] != "open"]
        shard.calls = [remote_call("open", shard.config, self.env_params), *later]
        shard.remote.send(*shard.calls[0])
        facts = {"fault": "node", "cause": loss, "env": share[0], "node": old}
        message = f"{loss}. They start again on node {shard.remote.node[:8]}."
        self._supervision.notify(Event("fault", message, facts=facts))

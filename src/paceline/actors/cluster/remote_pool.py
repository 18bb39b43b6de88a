"""The trainer's side of a run's outposts: where each is, and moving one whose node is lost."""

import collections
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from paceline.actors.cluster.ray_cluster import Cluster, Lost, Remote
from paceline.actors.cluster.remote_worker import RemoteStatus, RemoteWorker, RemoteWorkerConfig
from paceline.config.run_config import RunConfig
from paceline.core import seeds
from paceline.core.events import Event
from paceline.errors import InputError, RunError
from paceline.workers.env_factory import PickledEnvFactory
from paceline.workers.faults import Halted, Supervision
from paceline.workers.transport import EnvDescription

Order = tuple[str, bytes]
_MOST_LOSSES = 3
_LEAST_PATIENCE = 10.0


def order(name: str, *arguments: Any) -> Order:
    try:
        return name, cloudpickle.dumps(arguments)
    except Exception as error:
        raise InputError(
            f"The policy cannot be sent to other nodes ({error}). Make it something that can be "
            "pickled, or leave out cluster."
        ) from None


def spread(workers: int, vacancies: Mapping[str, int]) -> dict[str, int]:
    """Workers for each node that gets any, as evenly as the free CPUs allow."""
    turns = sorted((n / free, -free, node) for node, free in vacancies.items() for n in range(free))
    return dict(sorted(collections.Counter(node for *_, node in turns[:workers]).items()))


@dataclass
class Shard:
    config: RemoteWorkerConfig
    remote: Remote
    orders: list[Order] = field(default_factory=list)
    """The first is being carried out."""
    result: Any = None
    losses: int = 0
    """In a row, with no order completed."""
    restarts: int = 0
    activity: list[dict[str, Any]] = field(default_factory=list)


class RemotePool:
    """Started, watched and closed like a `Pool`, but stepped by whole orders."""

    description: EnvDescription

    def __init__(self, resolved: RunConfig, seed: int, supervision: Supervision) -> None:
        self.envs, self._settings, self._seed = resolved.envs, resolved.settings, seed
        self._env_factory, self._supervision = PickledEnvFactory.pack(resolved.source), supervision
        self._cluster: Cluster | None = None
        self._shards: list[Shard] = []
        self._lost_nodes: list[str] = []
        self._notice: Any = None
        self.restarts, self.longest_wait = 0, 0.0

    def broadcast(self, letter: Any) -> None:
        """For envs that have yet to start. The others get theirs with each lineup."""
        self._notice = letter

    def open(self, env_params: Any) -> EnvDescription:
        self._notice, settings = env_params, self._settings
        self._cluster = cluster = Cluster(str(settings.cluster), self._supervision.halt)
        asked = min(settings.workers or 1, self.envs)
        free = cluster.vacancies(asked, f"This run, with workers={asked},")
        counts = spread(asked if settings.workers else self.envs, free)
        total = sum(counts.values())
        edges = (self.envs * n // total for n in itertools.accumulate(counts.values(), initial=0))
        for (node, workers), span in zip(counts.items(), itertools.pairwise(edges), strict=True):
            sizes = self.envs, range(*span), workers
            config = RemoteWorkerConfig(
                self._env_factory, *sizes, self._seed, settings.limits, settings.threads
            )
            self._shards.append(Shard(config, self._place(node, workers)))
        message = f"{total} workers run on {len(counts)} of the cluster's nodes."
        self._supervision.notify(Event("cluster", message, "info", {"workers": counts}))
        found: list[EnvDescription] = self.carry_out(
            [order("open", x.config, self._notice) for x in self._shards]
        )
        if any(description != found[0] for description in found):
            raise InputError("The env's spaces differ between nodes. Give each the same code.")
        self.description = found[0]
        return self.description

    def carry_out(
        self,
        orders: Sequence[Order],
        catch_up: Callable[[range], list[Order]] | None = None,
    ) -> list[Any]:
        """Each shard's result, in env order. A single order goes to all.

        For the share of envs that has had to move, `catch_up` gives the orders that take the
        place of its own. Without it, its own is repeated.
        """
        assert self._cluster is not None
        for shard, own in zip(self._shards, itertools.cycle(orders)):
            shard.orders = [own]
            shard.remote.send(*own)
        while busy := [shard for shard in self._shards if shard.orders]:
            self._cluster.wait([shard.remote for shard in busy], 0.1)
            if self._supervision.halt.is_set():
                raise Halted
            for shard in busy:
                try:
                    if (news := shard.remote.answer()) is not None:
                        self._take(shard, news)
                except Lost as cause:
                    self._move(shard, cause, catch_up)
        return [shard.result for shard in self._shards]

    def activity(self) -> list[dict[str, Any]]:
        return [x | {"node": shard.remote.node} for shard in self._shards for x in shard.activity]

    def close(self, is_hurried: bool = False) -> None:
        if (cluster := self._cluster) is None:
            return
        closing = [shard.remote for shard in self._shards]
        deadline = time.monotonic() + 3 + self._settings.step_timeout * (not is_hurried)
        try:
            for remote in closing:
                remote.send(*order("close", is_hurried))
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
            if (news := remote.answer()) is None:
                return True
        except (Lost, RunError):
            return False
        self._pass_on(news)
        if not news.is_done:
            remote.send()
        return not news.is_done

    def _place(self, node: str, cpus: int) -> Remote:
        assert self._cluster is not None
        patience = max(self._settings.step_timeout, _LEAST_PATIENCE)
        return Remote(self._cluster, RemoteWorker, node, cpus, patience)

    def _pass_on(self, news: RemoteStatus) -> None:
        for event in news.events:
            self._supervision.notify(event)
        if news.printed:
            self._supervision.show(news.printed)

    def _take(self, shard: Shard, news: RemoteStatus) -> None:
        self._pass_on(news)
        self.restarts, shard.restarts = (
            self.restarts + news.restarts - shard.restarts,
            news.restarts,
        )
        self.longest_wait = max(self.longest_wait, news.longest_wait)
        shard.activity = news.activity or shard.activity
        if news.error is not None:
            raise news.error
        if news.stuck[0] > (limit := self._settings.stall_timeout):
            raise RunError(
                f"Acting stalled on node {shard.remote.node[:8]}: no sign of life for {limit:g} s. "
                f"Raise stall_timeout if it needs that long.\n{news.stuck[1]}"
            )
        if news.is_done:
            shard.result, shard.orders = news.result, shard.orders[1:]
            shard.losses = shard.losses if shard.orders else 0
        if shard.orders:
            shard.remote.send(*(shard.orders[0] if news.is_done else ()))

    def _move(
        self, shard: Shard, cause: Lost, catch_up: Callable[[range], list[Order]] | None
    ) -> None:
        """To the least loaded node, even if it has no CPUs to spare, so that the run goes on."""
        assert self._cluster is not None
        share, old = shard.config.share, shard.remote.node
        shard.remote.end()
        self._lost_nodes.append(old)
        shard.losses, shard.restarts, self.restarts = shard.losses + 1, 0, self.restarts + 1
        loss = f"Envs {share[0]} to {share[-1]} were lost on node {old[:8]}: {cause}".rstrip(".")
        if not (nodes := self._cluster.nodes()) or shard.losses > _MOST_LOSSES:
            raise RunError(
                f"{loss}. No node is left that can run them. See that each has this Paceline and "
                "the env's code, and resume."
            )

        def burden(node: str) -> tuple[int, float]:
            workers = sum(x.config.workers for x in self._shards if x.remote.node == node)
            return self._lost_nodes.count(node), workers / nodes[node]

        shard.remote = self._place(min(nodes, key=burden), cpus=0)
        seed = seeds.derive(self._seed, "moved", len(self._lost_nodes))
        shard.config = shard.config._replace(seed=seed)
        later = catch_up(share) if catch_up else [x for x in shard.orders[-1:] if x[0] != "open"]
        shard.orders = [order("open", shard.config, self._notice), *later]
        shard.remote.send(*shard.orders[0])
        facts = {"fault": "node", "cause": loss, "env": share[0], "node": old}
        message = f"{loss}. They start again on node {shard.remote.node[:8]}."
        self._supervision.notify(Event("fault", message, facts=facts))

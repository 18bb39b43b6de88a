"""All use of Ray: joining a cluster, counting CPUs, and remote calls with timeouts."""

import contextlib
import logging
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import Any, ClassVar

from paceline.core.clock import AwakeClock
from paceline.errors import InputError, RunError, require_extra
from paceline.supervision.threads import WatchedThread
from paceline.workers.faults import Halted

_PROBE_SECONDS, _JOIN_SECONDS = 5.0, 60.0
_VACANCY_SECONDS = 10.0  # The CPUs of a job that has just ended come free a moment later.
_START_SECONDS = 120.0
_HEAD_SECONDS = 30.0


class Cluster:
    """A connection to a cluster that is running. It never starts one."""

    _lock: ClassVar[threading.Lock] = threading.Lock()
    _users: ClassVar[set[int]] = set()
    _joined: ClassVar[list[str]] = []  # The address, if the connection is ours to close.

    def __init__(self, address: str, halt: threading.Event) -> None:
        require_extra("ray", "ray")
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        import ray

        self.ray, self._address, self._halt = ray, address, halt
        context = ray.get_runtime_context
        with self._lock:
            if not ray.is_initialized():
                self._join()
                self._joined.append(address)
            elif address not in ("auto", *self._joined, at := context().gcs_address):
                raise InputError(
                    f"This process has joined the cluster at {at}, "
                    f"so it cannot join {address}. Give cluster=auto for the first."
                )
            self._users.add(id(self))

    def nodes(self) -> dict[str, int]:
        """The CPUs of each live node that has any."""
        alive = (node for node in _with_timeout(self.ray.nodes) if node["Alive"])
        counts = {node["NodeID"]: int(node["Resources"].get("CPU", 0)) for node in alive}
        return {node: count for node, count in sorted(counts.items()) if count}

    def free_cpus(self, needed: int, what: str, on_one_node: bool = False) -> dict[str, int]:
        """Each node's free CPUs, once there are `needed`. `what` needs them."""
        count, deadline = max if on_one_node else sum, time.monotonic() + _VACANCY_SECONDS
        where = "the cluster's largest node" if on_one_node else "the cluster"
        if needed > (total := count([0, *self.nodes().values()])):
            raise InputError(
                f"{what} needs {needed} CPUs, and {where} has {total}. Lower workers, or add nodes."
            )
        while needed > (free := count([0, *(found := self._free()).values()])):
            if time.monotonic() > deadline:
                raise RunError(
                    f"{what} needs {needed} CPUs, and {where} has {free} free, of {total}. Lower "
                    "workers, or wait for its other jobs."
                )
            if self._halt.wait(0.2):
                raise Halted
        return found

    def wait(self, remotes: Iterable["Remote"], seconds: float) -> None:
        """Until any of them has answered."""
        if calls := [remote.call for remote in remotes if remote.call is not None]:
            self.ray.wait(calls, timeout=seconds)

    def leave(self) -> None:
        with self._lock:
            self._users.discard(id(self))
            if self._joined and not self._users:
                self._joined.clear()
                with contextlib.suppress(RunError):
                    _with_timeout(self.ray.shutdown)

    def _free(self) -> dict[str, int]:
        # Ray has no public call for this. Without it, or as a client, only the totals are known.
        state = sys.modules.get("ray._private.state")
        by_node = getattr(state, "available_resources_per_node", None)
        if by_node is None or self._address.startswith("ray://"):
            return self.nodes()
        found = _with_timeout(by_node)
        free = {node: int(found.get(node, {}).get("CPU", 0)) for node in self.nodes()}
        return {node: count for node, count in free.items() if count}

    def _join(self) -> None:
        """Ray would retry a wrong address for many minutes."""
        address, fix = self._address, "Give the address that 'ray start --head' printed, or auto."
        if address != "auto":
            if not (parts := re.fullmatch(r"(?:ray://)?\[?(.+?)\]?:(\d{1,5})", address)):
                raise InputError(f"cluster should be HOST:PORT, not {address!r}. {fix}")
            try:
                socket.create_connection((parts[1], int(parts[2])), _PROBE_SECONDS).close()
            except (OSError, OverflowError) as error:
                raise InputError(f"No cluster answers at {address} ({error}). {fix}") from None
        options = {"log_to_driver": False, "logging_level": logging.ERROR}
        try:
            _with_timeout(lambda: self.ray.init(address, **options), self._halt, _JOIN_SECONDS)
        except RunError as error:
            raise InputError(f"Cannot join the cluster at {address}. {error} {fix}") from None


def _with_timeout(
    call: Callable[[], Any], halt: threading.Event | None = None, seconds: float = _HEAD_SECONDS
) -> Any:
    """A call to the head node, on a thread of its own. There Ray also leaves signals alone."""
    with contextlib.closing(WatchedThread("cluster", lambda error: None)) as thread:
        answer, deadline = thread.submit("asking the cluster", call), time.monotonic() + seconds
        while not futures.wait([answer], 0.1).done:
            if halt is not None and halt.is_set():
                raise Halted
            if time.monotonic() > deadline:
                raise RunError(f"The cluster's head has not answered in {seconds:g} s.")
    if (problem := answer.exception()) is not None:
        raise RunError(f"The cluster's head failed: {problem}")
    return answer.result()


class NodeLost(Exception):
    """A remote object has died or gone silent, usually with its node."""


class Remote:
    """An object on one node, whose method `exchange` always returns within a second."""

    def __init__(self, cluster: Cluster, kind: type, node: str, cpus: int, timeout: float) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self._ray, self.node, self._timeout = cluster.ray, node, timeout
        place = NodeAffinitySchedulingStrategy(node, soft=False)
        # Ray routes a request for no resources through any node, even one that has just died, and
        # any other request through ours. So this asks for one byte of memory.
        needs = {"num_cpus": cpus, "memory": 1}
        self._actor = self._ray.remote(kind).options(scheduling_strategy=place, **needs).remote()
        self.call: Any = None
        self._seconds_left, self._clock = max(timeout, _START_SECONDS), AwakeClock()

    def send(self, *arguments: Any) -> None:
        self.call, self._clock = self._actor.exchange.remote(*arguments), AwakeClock()

    def answer(self) -> Any:
        """None if it has not come yet. Raises NodeLost."""
        self._seconds_left -= self._clock.poll()
        try:
            answer = self._ray.get(self.call, timeout=0.001)
        except self._ray.exceptions.GetTimeoutError:
            if self._seconds_left < 0:
                raise NodeLost("it stopped answering") from None
            return None
        except self._ray.exceptions.RayTaskError as error:
            raise RunError(f"On node {self.node[:8]}: {error}") from None
        except self._ray.exceptions.RayError as error:
            raise NodeLost(str(error).strip().splitlines()[-1][:300]) from None
        self.call, self._seconds_left = None, self._timeout
        return answer

    def end(self) -> None:
        self.call = None
        with contextlib.suppress(RunError):
            _with_timeout(lambda: self._ray.kill(self._actor), seconds=5)

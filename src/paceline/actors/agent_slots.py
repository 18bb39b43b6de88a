"""What the trainer keeps for each agent between rounds, and how rows are batched for a policy."""

from typing import Any

import numpy as np

from paceline.actors.policy_snapshot import Matchmaker
from paceline.core import seeds
from paceline.core.batching import select
from paceline.core.noise import as_pairs
from paceline.core.policy import LARGEST_BLOCK, Policy, decide
from paceline.core.rows import (
    Array,
    Records,
    Segment,
    are_all_middle,
    blank_segment,
    completes_step,
    needs_action,
    observations,
)
from paceline.core.specs import Spec
from paceline.worker_rollouts.actor import RolloutChunk, RolloutRequest
from paceline.worker_rollouts.numpy_policy import NumpyPolicy

_SPARSE_BLOCK, _SPARSE_STRIDE = 32, 13


class AgentSlots:
    """One behaviour's agents across all envs: what each chose last, and its random keys."""

    def __init__(self, spec: Spec, envs: int, memory: int, seed: int) -> None:
        self._spec, self.count = spec, envs * spec.max_agents
        self._block = min(self.count, _SPARSE_BLOCK if spec.open_ended else LARGEST_BLOCK)
        self._last = np.zeros(self.count, spec.decision_dtype(memory))
        self._blank = np.zeros((), self._last.dtype)
        self._in_order = np.arange(self.count, dtype=np.int32).tobytes()
        # A game fills its lowest seats first, so each game's begin at another place.
        stride = _SPARSE_STRIDE if spec.open_ended else spec.max_agents
        self._places = np.add.outer(stride * np.arange(envs), np.arange(spec.max_agents)).ravel()
        self._places %= self._block
        # A key is its seat's own number plus a count of decisions, wherever the env runs.
        self._keys = np.array([seeds.derive(seed, seat) for seat in range(self.count)], np.uint64)

    def arrivals(self, rows: Records, round_number: int | Array) -> Segment:
        """`rows`, each with the decision that led to it."""
        decisions = self._last.take(self.index(rows))
        if not are_all_middle(rows):
            decisions[~completes_step(rows)] = self._blank
        decisions["round"] = round_number
        return Segment(rows, decisions)

    def decide(
        self,
        policy: Policy,
        arrived: Segment,
        deterministic: bool,
        matchmaker: Matchmaker | None = None,
    ) -> Records:
        """Actions for those rows that need one."""
        rows, led_here = arrived
        if not are_all_middle(rows):
            rows, led_here = select(arrived, needs_action(rows).nonzero()[0])
        chosen, seats = np.empty(len(rows), self._last.dtype), self.index(rows)
        if len(rows):
            keys = self._keys.take(seats) + 1
            self._keys.put(seats, keys)
            inputs = observations(rows), rows["mask"].copy(), led_here["memory"], as_pairs(keys)
            if matchmaker is None and len(rows) == self.count and self._are_in_order(seats):
                decide(policy, self._spec, inputs, deterministic, self._block, chosen)
            else:
                everyone = [(policy, list(range(len(rows))))]
                for player, own in matchmaker.players(seats, policy) if matchmaker else everyone:
                    self._decide_in_place(
                        player, np.array(own), seats, inputs, deterministic, chosen
                    )
            self._last.put(seats, chosen)
        actions: Records = chosen["action"]
        return actions

    def stint(self, policy: Policy) -> RolloutRequest:
        """After `decide`: what the workers need to go on deciding."""
        assert isinstance(policy, NumpyPolicy)
        return RolloutRequest(policy, self._keys, self._last["memory"])

    def catch_up(self, log: RolloutChunk, first_round: int) -> Segment:
        """As if each of the log's rounds had been through `arrivals` and `decide`."""
        own, count = slice(log.envs.start, log.envs.stop), len(log.envs)
        rows = np.frombuffer(log.rows, self._spec.row_dtype)
        made = np.frombuffer(self._last[own].tobytes() + log.decisions, self._last.dtype)
        # Each row that needs an action gets the next, and an episode's last row comes before one.
        acts = needs_action(rows)
        led_here: Array = np.cumsum(acts) - acts
        decisions: Records = made.take(led_here)
        decisions[~completes_step(rows)] = self._blank
        decisions["round"] = first_round + led_here // count
        self._last[own] = made[-count:]
        self._keys[own] += np.uint64(log.rounds)
        return Segment(rows, decisions)

    def _are_in_order(self, seats: Array) -> bool:
        return not self._spec.open_ended and seats.tobytes() == self._in_order

    def _decide_in_place(
        self,
        policy: Policy,
        rows: Array,
        seats: Array,
        inputs: tuple[Any, ...],
        deterministic: bool,
        into: Records,
    ) -> None:
        """Each seat keeps its own place in a block, since a row's last bits depend on that too.

        So its action is the same whichever other agents are deciding, here or on another node.
        """
        answers = np.empty(self._block, into.dtype)
        while len(rows):
            places, first = np.unique(self._places[seats[rows]], return_index=True)
            block = np.full(self._block, rows[0])
            block[places] = rows[first]
            padded = tuple(select(x, block) for x in inputs)
            decide(policy, self._spec, padded, deterministic, self._block, answers)
            into[rows[first]] = answers[places]
            rows = np.delete(rows, first)

    def index(self, rows: Records) -> Array:
        envs: Array = rows["env"]
        return envs if self._spec.max_agents == 1 else envs * self._spec.max_agents + rows["agent"]


def compile_acting(policy: Policy, spec: Spec, memory: int, envs: int, deterministic: bool) -> None:
    """`spec` is the env's, which may have more agents than the policy was trained with."""
    AgentSlots(spec, envs, memory, 0).decide(policy, blank_segment(spec, memory), deterministic)

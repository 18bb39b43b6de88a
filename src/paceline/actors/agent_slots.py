"""What the trainer keeps for each agent between rounds, and how rows are batched for a policy."""

from typing import Any

import numpy as np

from paceline.actors.policy_snapshot import Matchmaker
from paceline.core import seeds
from paceline.core.batching import select
from paceline.core.noise import as_pairs
from paceline.core.policy import LARGEST_BLOCK, Policy, StateSize, decide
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
    """One behaviour's agent slots in all envs: each one's last decision, and its random key."""

    def __init__(self, spec: Spec, envs: int, memory: int, seed: int) -> None:
        self._spec, self.count = spec, envs * spec.max_agents
        self._block = min(self.count, _SPARSE_BLOCK if spec.has_sparse_slots else LARGEST_BLOCK)
        self._last = np.zeros(self.count, spec.decision_dtype(memory))
        self._blank = np.zeros((), self._last.dtype)
        # When exactly these slots act, each is at its position already and no padding is needed.
        in_order = np.arange(self.count, dtype=np.int32).tobytes()
        self._in_order = None if spec.has_sparse_slots else in_order
        # Each slot has a fixed position in a batch of `_block` rows. Envs fill their lowest slots
        # first, so sparse envs start at staggered positions, where they seldom collide.
        stride = _SPARSE_STRIDE if spec.has_sparse_slots else spec.max_agents
        self._places = np.add.outer(stride * np.arange(envs), np.arange(spec.max_agents)).ravel()
        self._places %= self._block
        # A key is a seed for the slot plus its count of decisions, wherever the env runs.
        self._keys = np.array([seeds.derive(seed, slot) for slot in range(self.count)], np.uint64)

    def with_decisions(self, rows: Records, round_number: int | Array) -> Segment:
        """Pair `rows` with the decisions that led to them."""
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
        rows, previous = arrived
        if not are_all_middle(rows):
            rows, previous = select(arrived, needs_action(rows).nonzero()[0])
        chosen, slots = np.empty(len(rows), self._last.dtype), self.index(rows)
        if len(rows):
            keys = self._keys.take(slots) + 1
            self._keys.put(slots, keys)
            inputs = observations(rows), rows["mask"].copy(), previous["memory"], as_pairs(keys)
            if matchmaker is None and slots.tobytes() == self._in_order:
                decide(policy, self._spec, inputs, deterministic, self._block, chosen)
            else:
                everyone: list[tuple[Policy, Any]] = [(policy, np.arange(len(rows)))]
                for player, own in matchmaker.players(slots, policy) if matchmaker else everyone:
                    self._decide_padded(player, np.array(own), slots, inputs, deterministic, chosen)
            self._last.put(slots, chosen)
        actions: Records = chosen["action"]
        return actions

    def rollout_request(self, policy: Policy) -> RolloutRequest:
        """After `decide`: what the workers need to go on acting by themselves."""
        assert isinstance(policy, NumpyPolicy)
        return RolloutRequest(policy, self._keys, self._last["memory"])

    def add_chunk(self, chunk: RolloutChunk, first_round: int) -> Segment:
        """The same as `with_decisions` and `decide` for each of the chunk's rounds."""
        own = slice(chunk.envs.start, chunk.envs.stop)
        segment, self._last[own] = chunk.unpack(self._spec, self._last[own], first_round)
        self._keys[own] += np.uint64(chunk.rounds)
        return segment

    def _decide_padded(
        self,
        policy: Policy,
        rows: Array,
        slots: Array,
        inputs: tuple[Any, ...],
        deterministic: bool,
        into: Records,
    ) -> None:
        """Put each slot at its fixed position in a batch, since rounding depends on the position.

        So its action is the same whichever other agents are acting, here or on another node.
        """
        places = self._places[slots[rows]]
        order = places.argsort(kind="stable")
        rows, places = rows[order], places[order]
        blocks = np.arange(len(rows)) - places.searchsorted(places)  # The first with room.
        positions = blocks * self._block + places
        sources = np.full((blocks.max() + 1) * self._block, rows[0])
        sources[positions] = rows
        answers, padded = np.empty(len(sources), into.dtype), [select(x, sources) for x in inputs]
        decide(policy, self._spec, tuple(padded), deterministic, self._block, answers)
        into.put(rows, answers.take(positions))

    def index(self, rows: Records) -> Array:
        envs: Array = rows["env"]
        return envs if self._spec.max_agents == 1 else envs * self._spec.max_agents + rows["agent"]


def compile_acting(
    policy: Policy, spec: Spec, size: StateSize, envs: int, deterministic: bool
) -> None:
    """`spec` is the env's, which may have more agents than the policy was trained with."""
    slots = AgentSlots(spec, envs, size.total, 0)
    slots.decide(policy, blank_segment(spec, size.total), deterministic)

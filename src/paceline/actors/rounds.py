"""The loop that steps envs outside of training: for evaluation, watching and checking."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from paceline.actors.collector import LocalCollector, RolloutBatch
from paceline.actors.episodes import Episode, EpisodeTracker
from paceline.actors.policy_snapshot import PolicySnapshot
from paceline.core.policy import Policy, StateSize
from paceline.supervision.threads import WatchedThread
from paceline.workers.pool import Pool


class Round(NamedTuple):
    batch: RolloutBatch
    ended: list[Episode]
    """Each has its behaviour as `policy`."""
    trackers: dict[str, EpisodeTracker]
    """By behaviour. They have the episodes that are still running."""


def play_rounds(
    pool: Pool,
    policies: Mapping[str, Policy],
    state_sizes: Mapping[str, StateSize],
    seed: int,
    thread: WatchedThread,
    deterministic: bool = False,
) -> Iterator[Round]:
    """Yields the rows of a pool that was just opened or reset, and then each step's, endlessly."""
    snapshot, trackers = PolicySnapshot(policies), {name: EpisodeTracker() for name in policies}
    collector = LocalCollector(
        pool, state_sizes, snapshot, seed, thread, deterministic=deterministic
    )
    while True:
        batch = collector.take_batch()
        ended = []
        for name, tracker in trackers.items():
            ended += tracker.add(batch.segments[name].rows, 0, name, batch.infos_by_row(name))
        yield Round(batch, ended, trackers)
        pool.supervision.raise_if_halted()
        collector.play(snapshot)

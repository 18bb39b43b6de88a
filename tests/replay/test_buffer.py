import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from paceline.core.rows import Segment, Status
from paceline.core.specs import Spec
from paceline.errors import InputError
from paceline.replay import storage
from paceline.replay.buffer import Buffer
from paceline.replay.links import NO_ROW, Links
from paceline.replay.priorities import SumTree

SPEC = Spec.from_spaces(spaces.Box(0, 1e6, ()), spaces.Discrete(2))
F, M, END, CUT, LOST = Status.FIRST, Status.MIDDLE, Status.TERMINATED, Status.TRUNCATED, Status.LOST


def segment(*rows, first=0):
    """From (env, status) pairs. Each row's observation and reward is its own id."""
    records = np.zeros(len(rows), SPEC.row_dtype)
    records["env"], records["status"] = np.array(rows).T
    records["obs"] = records["reward"][:, 0] = first + np.arange(len(rows))
    return Segment(records, np.zeros(len(rows), SPEC.decision_dtype(0)))


def filled(capacity, *rows):
    buffer = Buffer(capacity)
    buffer.extend(segment(*rows))
    return buffer


def test_steps_join_each_envs_own_rows():
    buffer = filled(20, (0, F), (1, F), (0, M), (1, END), (1, F), (0, CUT), (0, F), (1, M))
    ids, continues = buffer.by_episode(buffer.take_new())
    steps = buffer.transitions(ids)
    assert steps.obs["obs"].tolist() == [0, 2, 1, 4]
    assert steps.next_obs["obs"].tolist() == [2, 5, 3, 7]
    assert steps.terminated.tolist() == [False, False, True, False]
    assert continues.tolist() == [True, False, False, False]
    assert (buffer.steps, buffer.new_steps, len(buffer.take_new())) == (4, 0, 0)


def test_a_lost_episode_leaves_no_terminal_and_no_step_across_the_gap():
    buffer = filled(20, (0, F), (0, M), (0, LOST), (0, F), (0, M))
    ids, continues = buffer.by_episode(buffer.take_new())
    assert (ids.tolist(), continues.any()) == ([1, 4], False)
    assert not buffer.transitions(ids).terminated.any()


def test_sequences_stop_at_the_end_of_an_episode():
    buffer = filled(20, (0, F), (1, F), (0, M), (1, M), (0, END), (0, F), (1, M), (0, M))
    assert buffer.successors(np.array([2, 3]), 3).tolist() == [[2, 4, NO_ROW], [3, 6, NO_ROW]]


def test_sampled_sequences_run_on_into_the_agent_slots_next_episode():
    episode = [(0, F), (1, F), (0, M), (1, M), (0, END), (1, LOST)]
    buffer = filled(1000, *episode * 100)
    ids, restarts = buffer.sample_sequences(np.random.default_rng(0), 2000, 4)
    first = ids[:, 0].tolist().index(2)
    assert (ids[first].tolist(), restarts[first].tolist()) == ([2, 4, 8, 10], [1, 0, 1, 0])
    assert np.bincount(ids.ravel() % 6) / ids.size == pytest.approx(
        [0, 0, 1 / 3, 1 / 3, 1 / 3], abs=0.03
    )


@given(
    st.lists(st.tuples(st.integers(0, 2), st.sampled_from([M, M, END, LOST])), max_size=60),
    st.integers(4, 30),
    st.integers(1, 40),
)
def test_the_storage_samples_exactly_the_steps_that_it_still_holds(moves, capacity, chunk):
    rows, latest, steps = [(env, F) for env in range(3)], {0: 0, 1: 1, 2: 2}, set()
    for env, status in moves:
        if status != LOST:
            steps.add((latest[env], len(rows)))
        rows += [(env, status)] + [(env, F)] * (status != M)
        latest[env] = len(rows) - 1
    buffer = Buffer(capacity)
    for at in range(0, len(rows), chunk):
        buffer.extend(segment(*rows[at : at + chunk], first=at))
    held = set(sorted(steps)[-capacity:])
    assert len(buffer) == len(held)
    if not held:
        with pytest.raises(InputError, match="no whole step"):
            buffer.sample(np.random.default_rng(0), 1)
        return
    for by_priority in (False, True):
        drawn = buffer.transitions(buffer.sample(np.random.default_rng(0), 600, by_priority))
        assert set(zip(drawn.obs["obs"], drawn.next_obs["obs"], strict=True)) == held


def test_priorities_set_the_probabilities_and_new_steps_get_the_highest():
    buffer = filled(8, (0, F), (0, M), (0, M))
    buffer.prioritize(np.array([1, 2]), np.array([1.0, 3.0]))
    buffer.extend(segment((0, M), first=3))
    drawn = buffer.sample(np.random.default_rng(0), 20_000, by_priority=True)
    assert np.bincount(drawn) / 20_000 == pytest.approx([0, 1 / 7, 3 / 7, 3 / 7], abs=0.01)


def test_the_sum_tree_never_draws_a_zero():
    tree = SumTree(5)
    tree.set(np.array([1, 4]), np.array([1e-12, 0.1]))
    assert set(tree.sample(np.random.default_rng(0), 1000)) <= {1, 4}


def test_a_snapshot_copies_only_what_is_about_to_be_overwritten(monkeypatch):
    row_bytes = SPEC.row_dtype.itemsize + SPEC.decision_dtype(0).itemsize
    monkeypatch.setattr(storage, "BLOCK_BYTES", 4 * row_bytes)
    monkeypatch.setattr(storage, "slots_for", lambda capacity, row_bytes: capacity)
    buffer = filled(12, (0, F), *[(0, M)] * 11)
    snapshot = buffer.snapshot()
    buffer.extend(segment((0, M), (0, M), first=12))

    is_view = [np.shares_memory(block._segment.rows, buffer._rows) for block in snapshot.blocks]
    assert is_view == [False, True, True]
    restored = Buffer(12)
    restored.restore(snapshot.counters, (block.read() for block in snapshot.blocks), None)
    assert restored.transitions(restored.take_new()).next_obs["obs"].tolist() == list(range(1, 12))
    assert [(b.start, b.stop) for b in buffer.snapshot().blocks] == [
        (2, 4),
        (4, 8),
        (8, 12),
        (12, 14),
    ]


def test_links_reach_across_the_storage_however_many_rows_have_passed():
    links, first = Links(slots=8), 2**40 + 5
    ids = first + np.arange(4)
    links[ids] = np.array([first + 7, NO_ROW, first - 5, 3])
    *near, far = links[ids]
    assert near == [first + 7, NO_ROW, first - 5]
    assert far <= ids[-1] - 8  # Too old to be held, like the row that it stands for.

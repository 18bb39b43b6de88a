"""Episode returns, against a plain loop over the rows."""

import numpy as np
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from paceline.actors.episodes import Episode, EpisodeTracker
from paceline.core.rows import Status
from paceline.core.specs import Spec

DTYPE = Spec.from_spaces(spaces.Discrete(2), spaces.Discrete(2)).row_dtype
ROW = st.tuples(
    *[st.integers(0, 2)] * 2, st.sampled_from([0, 1, 1, 1, 2, 3, 4]), st.integers(-9, 9)
)


@given(st.lists(st.lists(ROW, max_size=20), max_size=5))
def test_any_rows_give_the_episodes_of_a_plain_loop(segments):
    tracker, running, steps = EpisodeTracker(), {}, 0
    for segment in segments:
        rows, before, expected = np.zeros(len(segment), DTYPE), steps, []
        for row, (env, agent, status, reward) in zip(rows, segment, strict=True):
            row["env"], row["agent"], row["status"] = env, agent, status
            row["reward"], row["group_reward"] = reward, 1
            total, length, shared, began = running.pop((env, agent), (0, 0, 0, steps))
            steps += Status.FIRST < status < Status.LOST
            sums = total + reward, length + 1, shared + 1, began
            if status <= Status.MIDDLE:
                running[env, agent] = sums if status == Status.MIDDLE else (0, 0, 0, steps)
            elif status != Status.LOST:
                expected.append(Episode(*sums, steps, status == Status.TERMINATED, env, agent, "a"))
        assert tracker.add(rows, before, "a") == expected
        assert tracker.running == running

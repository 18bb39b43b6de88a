"""Corrects the statistics of returns for episodes that span several rollouts.

Rewards are scaled by the root mean square of the discounted returns. A rollout holds only part of
each return, and a smaller part the more envs share it. So two sums are kept for each unfinished
episode, from which its later rewards give the exact change in the squares of its earlier returns.

Below, G[t] is the return of step t so far, k is the number of steps from t to the episode's next
step, and S is the number of reward streams.
"""

from typing import NamedTuple

import numpy as np

from paceline.core.rows import Array
from paceline.replay.storage import StepOrigins


class OpenEpisodes(NamedTuple):
    slots: Array  # [E] int64, from the env and the agent
    returns: Array  # [E, S, S], the sum over t of G[t, i] * gamma[j] ** k
    discounts: Array  # [E, S, S], the sum over t of (gamma[i] * gamma[j]) ** k

    @classmethod
    def none(cls, streams: int) -> "OpenEpisodes":
        return cls(np.zeros(0, np.int64), *np.zeros((2, 0, streams, streams)))

    def extended(
        self,
        where: StepOrigins,
        continues: Array,  # [N], whether the next row is the next step of the same episode
        returns: Array,  # [N, S], of this rollout's rewards alone
        gamma: Array,  # [S]
    ) -> tuple["OpenEpisodes", Array]:
        """The episodes after this rollout, and the growth in the sum of G[t, i] * G[t, j] over
        their steps in earlier rollouts, [S, S]."""
        lasts = np.flatnonzero(~continues)  # Of the P parts of episodes in this rollout.
        firsts = np.append(0, lasts[:-1] + 1)
        lengths, returns = lasts + 1 - firsts, returns.astype(np.float64)
        slots = where.env[firsts].astype(np.int64) << 32 | where.agent[firsts]

        earlier, discounts = np.zeros((2, len(firsts), len(gamma), len(gamma)))  # [P, S, S]
        _, old, new = np.intersect1d(self.slots, slots, return_indices=True)
        goes_on = ~where.is_first[firsts[new]]
        old, new = old[goes_on], new[goes_on]
        earlier[new], discounts[new] = self.returns[old], self.discounts[old]

        # Each earlier return grows by gamma ** k times the first return of the new part.
        gain_i, gain_j = returns[firsts, :, None], returns[firsts, None, :]
        cross = (earlier * gain_j).sum(axis=0)
        growth = cross + cross.T + (discounts * gain_i * gain_j).sum(axis=0)

        powers = gamma ** (np.repeat(lasts + 1, lengths) - np.arange(len(returns)))[:, None]
        decay = gamma ** lengths[:, None]  # [P, S]
        earlier = (earlier + discounts * gain_i) * decay[:, None, :]
        earlier += np.add.reduceat(returns[:, :, None] * powers[:, None, :], firsts)
        discounts = discounts * decay[:, :, None] * decay[:, None, :]
        discounts += np.add.reduceat(powers[:, :, None] * powers[:, None, :], firsts)

        is_absent, is_open = ~np.isin(self.slots, slots), where.is_open[lasts]
        parts = zip(self, (slots, earlier, discounts), strict=True)
        return OpenEpisodes(*(np.concatenate([a[is_absent], b[is_open]]) for a, b in parts)), growth

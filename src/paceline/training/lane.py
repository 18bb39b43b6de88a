"""One learning policy, as the learner's thread sees it.

With several policies, one's long update must not hold up another's short ones. So the run goes in
short ticks, and an update is spread over the ticks in which its next segment is collected.
Step counts alone say how far it gets in each, so the result does not depend on the machine.
"""

import math
import time
from collections.abc import Generator, Iterator

from paceline.data.agent import Agent, Progress
from paceline.data.buffer import Buffer
from paceline.data.tally import Tally


class Lane:
    def __init__(self, agent: Agent, buffer: Buffer, seconds_per_update: float) -> None:
        self.agent, self.buffer, self.seconds_per_update = agent, buffer, seconds_per_update
        self.policy, self.version = agent.policy(), 0
        """The policy after the latest whole update, and how many there have been."""
        self.metrics = Tally()
        self.settings = agent.live_settings()
        """The live ones, as the latest update had them."""
        self._update: Generator[Progress, None, None] | None = None
        self._share, self._done, self._remaining, self._seconds = 0.0, 0, 0, 0.0

    def begin(self, clock: int, acted_with: int) -> None:
        """Start an update on the new steps, which the version `acted_with` collected.

        `clock` is the count that its schedules follow.
        """
        if not self.buffer.new_steps:
            return
        self.agent.steps_elsewhere = clock - self.agent.steps - self.buffer.new_steps
        self.settings = self.agent.live_settings()
        self.metrics.add("policy_lag", self.version - acted_with)
        self._update = self.agent.advance(self.buffer)
        self._share, self._done, self._remaining, self._seconds = 0.0, 0, 0, 0.0

    def skip(self) -> None:
        """The new steps earn no updates."""
        self.agent.steps += self.buffer.skip_new()

    def work(self, portion: float) -> Iterator[float]:
        """Do `portion` more of the update. Yields the seconds that this may yet take."""
        self._share, is_first = self._share + portion, True
        # Preparations count as no gradient steps, so they go on by one piece in each tick.
        while self._update and (
            self._owed > 0 or not self._remaining or (is_first and not self._done)
        ):
            began, is_first = time.monotonic(), False
            progress = next(self._update, None)
            self._seconds += time.monotonic() - began
            if progress is None:
                self._finish()
                return
            self._done, self._remaining = self._done + progress.updates, progress.remaining
            for key, value in progress.metrics.items():
                self.metrics.add(key, value, progress.updates)
            yield max(0, self._owed) * self.seconds_per_update

    @property
    def _owed(self) -> int:
        share = min(1.0, self._share + 1e-9)
        return math.floor(share * (self._done + self._remaining)) - self._done

    def abandon(self) -> bool:
        """Returns whether an update was under way."""
        update, self._update = self._update, None
        if update is not None:
            update.close()
        return update is not None

    def _finish(self) -> None:
        if self._done:
            self.seconds_per_update = self._seconds / self._done
        self._update, self.policy, self.version = None, self.agent.policy(), self.version + 1

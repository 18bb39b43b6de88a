"""The hook that counts a task's steps and episodes, for the hooks that come after it."""

from paceline.training.counters import Counters
from paceline.training.hooks.callbacks import Callbacks
from paceline.training.scheduling.scheduler import Scheduler
from paceline.training.task import Hook, LearnerTask


class CountingHook(Hook):
    def __init__(self, counters: Counters, callbacks: Callbacks, scheduler: Scheduler) -> None:
        self._counters, self._callbacks, self._scheduler = counters, callbacks, scheduler

    def after_update(self, task: LearnerTask) -> None:
        episodes = self._counters.add(task.batch, task.policy_steps)
        self._callbacks.episodes(episodes)
        self._callbacks.messages(task.batch.messages)
        self._scheduler.observe(task, episodes)

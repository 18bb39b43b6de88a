"""Plain deep Q-learning (arXiv:1312.5602) with a target network: DQN with its extensions off."""

from paceline.algos.dqn import DQN
from paceline.settings.values import Count


class SimpleQ(DQN):
    n_step: Count = 1
    double: bool = False
    dueling: bool = False

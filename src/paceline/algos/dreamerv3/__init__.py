"""DreamerV3 (Hafner et al., Nature 2025; arXiv:2301.04104): an actor-critic in a world model.

Read `agent.py` first, then `rssm.py` for the model and `losses.py` for what is minimised.
"""

from paceline.algos.dreamerv3.agent import DreamerV3

__all__ = ["DreamerV3"]

"""DreamerV3 (Hafner et al., Nature 2025; arXiv:2301.04104): an agent that learns by imagining.

Read `agent.py` first, then `world.py` for the model and `losses.py` for what is minimised.
"""

from paceline.algos.dreamerv3.agent import DreamerV3

__all__ = ["DreamerV3"]

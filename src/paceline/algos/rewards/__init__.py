"""Reward models. Each computes a reward for steps, and is trained with a loss of its own."""

"""The replay buffer, which also holds the rollouts of on-policy algorithms."""

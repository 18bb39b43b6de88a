"""Experiment trackers. Each runs in a process of its own, so that it cannot stall a run."""

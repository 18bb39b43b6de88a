"""Rollouts that a worker collects by itself, with a NumPy copy of a small policy."""

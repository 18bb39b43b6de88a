"""Learned rewards. Each is a model that pays for steps, and has a loss of its own."""

"""Specs, rows, storage and the agent interface. NumPy only."""

"""The run folder, and what a run shows on the way: checkpoints, metrics, status, console."""

"""What happens between updates: edits, counting, evaluation, metrics, checkpoints and callbacks."""

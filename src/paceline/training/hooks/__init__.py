"""What happens between updates: edits, metrics, evaluation, checkpoints and callbacks."""

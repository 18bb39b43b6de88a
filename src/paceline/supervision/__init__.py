"""Deadlines, signals and clean exits for the trainer's own threads and process."""

"""Wrappers that give an env one more job: recording a video, being checked, taking commands."""

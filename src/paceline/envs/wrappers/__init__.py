"""Wrappers for Atari, and for giving an env one more job, such as recording a video."""

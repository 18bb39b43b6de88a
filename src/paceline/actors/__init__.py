"""Collecting experience: from local envs, from a cluster, or from recordings."""

"""One run's envs, spread over the nodes of a Ray cluster."""

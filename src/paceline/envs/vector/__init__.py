"""Gymnasium vector envs and EnvPool, which step many envs in one call."""

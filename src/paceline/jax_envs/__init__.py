"""Envs written in JAX, whose steps compile together with the policy."""

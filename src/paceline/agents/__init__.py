"""The interface between an algorithm and everything else: `Algorithm` and `Agent`."""

"""Spaces, specs, the row format, codecs and the array file format. NumPy only."""

"""Argument parsing and printing. Commands import the library only once they run."""

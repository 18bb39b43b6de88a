"""Adapters that give every kind of simulator one interface."""

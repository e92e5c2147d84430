"""Checks of a host, each with its remedy."""

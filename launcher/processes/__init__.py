"""Ends our processes, all of them, and nobody else's."""

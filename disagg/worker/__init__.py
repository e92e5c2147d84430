"""The process of one rank: its start, and the loops of an engine's leader and followers."""

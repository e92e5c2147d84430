"""One rank's process: its startup, and the loops of an engine's leader and followers."""

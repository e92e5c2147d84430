"""Moves KV between ranks as staged, checksummed frames. Knows no model and no request."""

"""Moves KV between ranks as staged, checksummed frames. It knows nothing of models or requests."""

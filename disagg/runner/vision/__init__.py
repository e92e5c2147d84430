"""Images on the device: the vision towers, their outputs, and what a batch with image tokens needs besides."""

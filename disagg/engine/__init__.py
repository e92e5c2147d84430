"""The built-in engine: a scheduler that plans steps, and ranks that run them and move their KV."""

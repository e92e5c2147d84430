"""Ray: a private one or the user's, its nodes, and the GPUs that we hold in it."""

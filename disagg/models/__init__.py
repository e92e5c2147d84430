"""One transformer, built from a ModelSpec, of which each rank holds its shard."""

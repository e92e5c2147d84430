"""The router's side of the built-in engine: connections, links, placement and retries."""

"""The HTTP API in front of the instances. It tokenizes, routes, coordinates KV transfers, retries and keeps metrics.

A request goes through `connections` and `http`, where `admission` enforces the shared `limits`, to a handler in `apis`.
The handler gives each choice to `dispatch`, which picks endpoints from the `pool` and runs the choice there through one
of the `backends`. The output goes back through the handler, and `response` writes it to the client.
"""

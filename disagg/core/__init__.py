"""An engine's logic, with no sockets, device or clock: events and the time go in, plans and messages come out."""

"""`disagg down`: end a deployment."""

import sys

from launcher.cli.port import DEFAULT_PORT, Port


def down(port: Port = DEFAULT_PORT) -> None:
    """Let requests finish, then end every process of a deployment."""
    from launcher.control.client import stop
    from launcher.control.record import find_running, none_on

    if record := find_running(port):
        stop(record)
    print(f"The deployment on port {port} has ended." if record else none_on(port), file=sys.stderr)

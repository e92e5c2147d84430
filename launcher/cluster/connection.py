"""Makes this process a Ray driver for a while."""

import logging
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import ray
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.exceptions import AuthenticationError

from topology.errors import Refused


@contextmanager
def connected(address: str, token: str | None = None) -> Iterator[str | None]:
    """Gives the dashboard's address, if there is one. Without `token`, Ray looks for the user's."""
    on_loopback = address != "auto" and _reach(address).startswith("127.")
    env = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_IGNORE_UNHANDLED_ERRORS": "1"}
    env |= {"RAY_AUTH_TOKEN": token} if token else {}
    with (
        patch.dict(os.environ, env),
        # Or Ray would swap a loopback address for the host's outward one.
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", not on_loopback),
        # Or it would report each actor's death on stdout, which may be for JSON.
        patch("ray._private.worker._worker_logs_enabled", False),
    ):
        AuthenticationTokenLoader.instance().reset_cache()  # it may hold an earlier deployment's
        try:
            yield _join(address)
        finally:
            ray.shutdown()


def _join(address: str) -> str | None:
    namespace = f"disagg-{secrets.token_hex(4)}"
    try:
        context = ray.init(address, namespace=namespace, log_to_driver=False, logging_level=logging.ERROR)
    except AuthenticationError:
        raise Refused(
            f"The Ray cluster at {address} did not accept this host's token. Put the cluster's in RAY_AUTH_TOKEN "
            "(`ray get-auth-token` on its head prints it), or set RAY_AUTH_MODE=disabled if it has none."
        ) from None
    except (ConnectionError, RuntimeError, ValueError) as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise Refused(
            f"Cannot join the Ray cluster at {address}: {reason}. Run this on one of its nodes, with the same Ray."
        ) from None
    return f"http://{context.dashboard_url}" if context.dashboard_url else None


def _reach(address: str) -> str:
    """The head's IP address. Ray itself would retry a wrong one for minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise Refused(f"--address {address!r} is not HOST:PORT. Give the address that `ray start --head` printed.")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), timeout=5) as connection:
            return str(connection.getpeername()[0])
    except (OSError, UnicodeError) as error:
        raise Refused(
            f"No Ray cluster answers at {address} ({error}). Check --address, or leave it out for a private Ray."
        ) from None

"""The server that `accuracy` and `bench` call: its URL, its API key, and the certificate to expect."""

import socket
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import psutil

from launcher.errors import Failed
from launcher.supervisor.record import call_launcher, find_running

WILDCARD_HOSTS = {"0.0.0.0": socket.AF_INET, "::": socket.AF_INET6}


@dataclass(frozen=True)
class Endpoint:
    url: str  # without /v1
    api_key: str | None = field(default=None, repr=False)
    certfile: str | None = None  # accept only this certificate; if None, the usual verification applies


def find_own_deployment(url: str) -> Endpoint | None:
    """This user's deployment on this host, if `url` names it.

    The result has the exact address that the deployment listens on. A name such as localhost may also resolve to other
    addresses, on which another user could listen on the same port.
    """
    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    if parts.path or not parts.hostname or not find_running(port):
        return None
    with suppress(Failed, OSError, UnicodeError):  # its launcher does not answer, or a name does not resolve
        status = call_launcher(port, "/status")
        settings = status["settings"]
        own = urlsplit(status["url"])
        addresses = _listening_addresses(settings["host"])
        named = [each[4][0] for each in socket.getaddrinfo(parts.hostname, port)]
        address = next((str(each) for each in named if each in addresses), None)
        if address and own.scheme == parts.scheme:
            host = f"[{address}]" if ":" in address else address
            return Endpoint(f"{own.scheme}://{host}:{port}", certfile=settings["ssl_certfile"])
    return None


def _listening_addresses(host: str) -> set[str]:
    if host in WILDCARD_HOSTS:
        local = (each for addresses in psutil.net_if_addrs().values() for each in addresses)
        return {host, *(each.address for each in local if each.family == WILDCARD_HOSTS[host])}
    family = socket.AF_INET6 if ":" in host else socket.AF_INET  # as the router chooses it
    return {str(socket.getaddrinfo(host, None, family)[0][4][0])}

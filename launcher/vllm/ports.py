"""vLLM cannot bind port 0 and report it, so each instance is given a block of ports."""

import errno
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from topology.errors import Refused

WIDTH = 128
FIRSTS = range(20480, 32768, WIDTH)  # above Ray's ports, and below those that the kernel hands out


@dataclass(frozen=True)
class Ports:
    first: int  # stays bound while the block is in use, which keeps every other instance and deployment off it

    def __getitem__(self, use: str) -> int:
        """The data-parallel master takes ten ports, the side channel one for each rank, and the rest count upwards."""
        return self.first + {"http": 1, "dp rpc": 2, "dp master": 3, "side channel": 16, "rest": 80}[use]


@contextmanager
def claimed_ports(host: str, after: int = 0) -> Iterator[Ports]:
    """The first free block beyond the port `after`. A stranger may still take one of its ports before vLLM does."""
    for first in FIRSTS:
        if first > after and (claim := _bind(host, first)):
            with claim:
                if all(_is_free(host, port) for port in range(first + 1, first + WIDTH)):
                    yield Ports(first)
                    return
    raise Refused(f"vLLM needs {WIDTH} free ports in a row from {FIRSTS.start} to {FIRSTS.stop - 1}. Free some.")


def _is_free(host: str, port: int) -> bool:
    if probe := _bind(host, port):
        probe.close()
    return probe is not None


def _bind(host: str, port: int) -> socket.socket | None:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return None

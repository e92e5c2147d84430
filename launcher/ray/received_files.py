"""Keeps a trainer's weights in a node's memory, so that an instance that restarts or is added loads them too."""

import os
from collections.abc import Collection

from disagg.settings import ReceivedFile
from topology.discovery import local_node
from topology.errors import Refused
from topology.inventory import format_size


class ReceivedFiles:
    """Each is an anonymous file, like a host cache's pool. Only this user's processes can open its path."""

    def __init__(self) -> None:
        self._descriptors: dict[str, int] = {}  # by name

    def create(self, name: str, num_bytes: int) -> ReceivedFile:
        free = local_node(with_gpus=False).memory
        if free is not None and free < num_bytes:
            raise Refused(
                f"The update needs {format_size(num_bytes)} of host memory, and {format_size(free)} is free. "
                "Lower --host-cache-memory."
            )
        descriptor = self._descriptors[name] = os.memfd_create(f"disagg-weights-{name}")
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, num_bytes)
        return ReceivedFile(f"/proc/{os.getpid()}/fd/{descriptor}", name, digest=0)

    def keep_only(self, names: Collection[str]) -> None:
        for name in self._descriptors.keys() - set(names):
            os.close(self._descriptors.pop(name))

"""The paths that frames can take. Each is a staging ring with a transport of its own.

The direct path's ring is on the cache's device. Between GPUs with neither CUDA IPC nor RDMA, UCX emulates a write with
a GPU copy for every 8 KiB. Such a link takes the host path, whose ring is in pinned host memory.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import msgspec
import torch
from torch import Tensor

from kv_transfer.layout import KVLayout
from kv_transfer.messages import Notification, PathName, RingMetadata, Written
from kv_transfer.staging import StagingRing
from kv_transfer.transport import Transport, Write

log = logging.getLogger(__name__)
_NOTIFICATIONS = msgspec.msgpack.Decoder(Notification)


@dataclass(frozen=True)
class Path:
    name: PathName
    ring: StagingRing
    transport: Transport

    def metadata(self) -> RingMetadata:
        return RingMetadata(self.transport.name, self.transport.metadata(), self.ring.frame_bytes, self.ring.slot_bytes)


@dataclass(eq=False)
class RingConnection:
    """A connection from one of this rank's staging rings to the ring of one rank of another engine."""

    peer: str
    path: Path
    remote: RingMetadata

    @property
    def frame_bytes(self) -> int:
        """The largest frame that fits both sides' slots."""
        return min(self.path.ring.frame_bytes, self.remote.frame_bytes)

    def notify(self, notification: Notification) -> None:
        self.path.transport.notify(self.remote.name, msgspec.msgpack.encode(notification))

    def write(self, slot: int, remote_slot: int, num_bytes: int, written: Written) -> Write:
        offsets = slot * self.path.ring.slot_bytes, remote_slot * self.remote.slot_bytes
        return self.path.transport.write(self.remote.name, *offsets, num_bytes, msgspec.msgpack.encode(written))


class Paths:
    """One rank's paths, and its connections over them."""

    def __init__(
        self, layouts: Sequence[KVLayout], device: torch.device, open_transport: Callable[[Tensor], Transport]
    ) -> None:
        self.device = device
        self._layouts = layouts
        self._open_transport = open_transport
        self._paths: dict[PathName, Path] = {}
        self._connections: dict[str, RingConnection] = {}  # by the name of the remote ring

    @property
    def slots_in_use(self) -> int:
        return sum(path.ring.in_use for path in self._paths.values())

    @property
    def peers(self) -> set[str]:
        return {connection.peer for connection in self._connections.values()}

    def open(self, name: PathName) -> Path:
        """Allocates the path's ring at its first use. Raises MemoryError if there is no room."""
        if name not in self._paths:
            ring = StagingRing(self._layouts, self.device, name)
            self._paths[name] = Path(name, ring, self._open_transport(ring.memory))
        return self._paths[name]

    def connect(self, peer: str, name: PathName, remote: RingMetadata) -> RingConnection:
        path = self.open(name)
        path.transport.connect(remote.name, remote.transport)
        connection = self._connections.setdefault(remote.name, RingConnection(peer, path, remote))
        connection.peer = peer
        return connection

    def connections_to(self, peer: str) -> list[RingConnection]:
        return [connection for connection in self._connections.values() if connection.peer == peer]

    def disconnect(self, connection: RingConnection) -> None:
        connection.path.transport.disconnect(connection.remote.name)
        del self._connections[connection.remote.name]

    def notifications(self) -> Iterator[tuple[RingConnection, Notification]]:
        """The notifications that have arrived. Calling this also drives the writes in progress."""
        arrived = [each for path in self._paths.values() for each in path.transport.notifications()]
        for remote, data in arrived:
            if remote not in self._connections:
                continue
            try:
                notification = _NOTIFICATIONS.decode(data)
            except (msgspec.DecodeError, ValueError, RecursionError) as error:
                log.warning("a malformed notification is ignored: %s", error)  # its frame will time out
                continue
            yield self._connections[remote], notification

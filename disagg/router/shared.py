"""What the routers of a deployment share: the listening sockets, and a table in shared memory.

The launcher creates both and keeps them open, so they outlive any router. Connections that no router has accepted yet
wait in the listen backlog. The table is an anonymous file, which disappears with the last process that has it open.

Each router writes only to its own row and its own mailboxes, and nothing is locked. So a router that is killed or
stopped at any point cannot block the others.
"""

import mmap
import os
import socket
import struct
import weakref
from dataclasses import dataclass
from enum import IntEnum
from typing import Generic, Self, TypeVar

import msgspec
from xxhash import xxh3_64_intdigest

from topology.errors import Refused

T = TypeVar("T")

LISTEN_BACKLOG = 8192  # the kernel lowers it to net.core.somaxconn
ROW_CELLS = 8192
ROW_BYTES = 8 * ROW_CELLS
BUFFER_BYTES = 16 << 20  # the file is sparse, so only the bytes that are written take memory
HEADER = struct.Struct("QQQ")  # a message's serial number, length and checksum


class Column(IntEnum):
    """Values that other routers must see immediately. Everything else goes through mailboxes."""

    HEARTBEAT = 0  # time.monotonic_ns() when the router's event loop last published; 0 if it is not serving
    CONNECTIONS = 1
    HELD_BYTES = 2
    PROTECTED_BYTES = 3
    CHOICES = 4  # unfinished choices, which count towards --max-queued-requests
    FIRST_TENANT = 5  # this column and the rest: CHOICES for each tenant, in the order of the API keys


class Topic(IntEnum):
    """Each router has one mailbox for each topic."""

    TOTALS = 0
    ATTEMPTS = 1
    SUSPECTS = 2


class RouterTable:
    """One row of integers for each router. `index` is the row of this process."""

    def __init__(self, descriptor: int, num_routers: int, index: int = 0) -> None:
        """Takes over the file descriptor."""
        self.descriptor = descriptor
        self.num_routers = num_routers
        self.index = index
        self._cells = memoryview(mmap.mmap(descriptor, num_routers * ROW_BYTES)).cast("q")
        self.own = self._row(index)
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def create(cls, num_routers: int = 1) -> Self:
        descriptor = os.memfd_create("disagg-routers")
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, num_routers * ROW_BYTES)
        return cls(descriptor, num_routers)

    def column(self, column: int) -> memoryview:
        """The column's value for each router."""
        return self._cells[column::ROW_CELLS]

    def total(self, column: int) -> int:
        return sum(self.column(column))

    def clear(self, index: int) -> None:
        """Releases a dead router's slots and memory. Its mailboxes stay, so its replacement can resume the totals."""
        self._row(index).cast("B")[:] = bytes(ROW_BYTES)

    def _row(self, index: int) -> memoryview:
        return self._cells[index * ROW_CELLS : (index + 1) * ROW_CELLS]


class Mailbox(Generic[T]):
    """One router's latest message on a topic. It alternates between two buffers, so one is always complete."""

    def __init__(self, table: RouterTable, index: int, topic: Topic, message_type: type[T]) -> None:
        self._table = table
        start = table.num_routers * ROW_BYTES + 2 * BUFFER_BYTES * (topic * table.num_routers + index)
        self._offsets = (start, start + BUFFER_BYTES)
        self._decoder = msgspec.msgpack.Decoder(message_type)
        self._serial = 0  # of the message that was last read
        self._message: T | None = None

    def write(self, message: T) -> None:
        data = msgspec.msgpack.encode(message)
        if HEADER.size + len(data) > BUFFER_BYTES:
            raise OverflowError(f"a {type(message).__name__} of {len(data)} bytes does not fit in its mailbox")
        serial = self._latest_header()[0] + 1
        offset = self._offsets[serial % 2]
        os.pwrite(self._table.descriptor, data, offset + HEADER.size)
        os.pwrite(self._table.descriptor, HEADER.pack(serial, len(data), xxh3_64_intdigest(data, serial)), offset)

    def read(self) -> T | None:
        """Returns None if nothing was ever written, and the same object each time until there is a new message."""
        while True:
            serial, length, checksum = self._latest_header()
            if serial == self._serial:
                return self._message
            data = os.pread(self._table.descriptor, length, self._offsets[serial % 2] + HEADER.size)
            if xxh3_64_intdigest(data, serial) == checksum:  # otherwise the writer has reused the buffer meanwhile
                self._serial, self._message = serial, self._decoder.decode(data)
                return self._message

    def _latest_header(self) -> tuple[int, ...]:
        headers = (os.pread(self._table.descriptor, HEADER.size, offset) for offset in self._offsets)
        return max(HEADER.unpack(header.ljust(HEADER.size, b"\0")) for header in headers)


@dataclass(frozen=True)
class SharedPort:
    """One process's handle on the API's listening sockets and on the routers' table."""

    table: RouterTable
    listeners: list[socket.socket]  # one for each address of the host name

    @classmethod
    def open(cls, host: str, port: int, num_routers: int = 1) -> Self:
        listeners = []
        try:
            addresses = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
            for family, *_, (ip, _, *scope) in dict.fromkeys(addresses):
                listeners.append(socket.create_server((ip, port, *scope), family=family, backlog=LISTEN_BACKLOG))
                port = listeners[0].getsockname()[1]
        except OSError as error:
            raise Refused(f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --port.") from None
        return cls(RouterTable.create(num_routers), listeners)

    @classmethod
    def receive(cls, connection: socket.socket) -> Self:
        """Receives the port from `send`, over a Unix socket."""
        data, descriptors, *_ = socket.recv_fds(connection, 64, maxfds=64)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        num_routers, index = msgspec.msgpack.decode(data)
        table, *listeners = descriptors
        return cls(RouterTable(table, num_routers, index), [socket.socket(fileno=each) for each in listeners])

    def send(self, connection: socket.socket, index: int) -> None:
        """Passes the file descriptors to the process that will be the router with this index."""
        descriptors = [self.table.descriptor, *(listener.fileno() for listener in self.listeners)]
        socket.send_fds(connection, [msgspec.msgpack.encode((self.table.num_routers, index))], descriptors)

    @property
    def number(self) -> int:
        return int(self.listeners[0].getsockname()[1])

    def close(self) -> None:
        for listener in self.listeners:
            listener.close()

"""Clients' connections, below HTTP: how many there are, what they buffer, and how long one may be kept waiting.

A pass is one iteration of the event loop. The work of each is bounded, and what exceeds that waits in line for a later
one, so that a crowd of clients cannot stall the streams or a health check.
"""

import asyncio
import ctypes
import fcntl
import resource
import socket
import ssl
import sys
import termios
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import cast

import msgspec
from aiohttp import web

from disagg.router import limits
from disagg.router.admission import AdmissionControl
from disagg.router.errors import ApiError
from disagg.router.memory import Account
from disagg.router.shared import Column

SWEEP_SECONDS = 1.0
CONNECTIONS_SLACK = 1.125  # a router stops accepting while it has this many times the connections of another
STAND_BACK_SECONDS = 0.001
STALLED_NANOSECONDS = 150_000_000  # no connection is left to a router whose heartbeat is older
ACCEPTS_PER_PASS = 256
# A pass starts this many new requests, and as many from the line. A health check takes about five passes.
REQUESTS_PER_PASS = 16
READ_BYTES = 256 << 10
READ_BYTES_PER_PASS = 2 << 20  # from all clients; beyond it, each gets a short read, and waits in line if that is full
SHORT_READ_BYTES = 4 << 10
SPARE_DESCRIPTORS = 1024  # for engines, logs, Ray, and connections that have just been accepted
MAX_HANDSHAKES = SPARE_DESCRIPTORS // 2

_LIBC = ctypes.CDLL(None)


def raise_descriptor_limit() -> int:
    """Raises the soft limit, which is often 1,024, to the hard one. Returns the limit that now applies."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _return_freed_memory() -> None:
    """glibc keeps what each thread has freed, so the peaks of unrelated requests would add up."""
    with suppress(AttributeError):  # another C library
        _LIBC.malloc_trim(0)


class Connections:
    """Makes a `Connection` for each client. At the limit, the one that has waited longest for its client is closed."""

    def __init__(
        self,
        http_server: web.Server,
        admission: AdmissionControl,
        health_paths: Sequence[str],
        get_tls: Callable[[], ssl.SSLContext | None],
    ) -> None:
        self._get_tls = get_tls
        self._handshakes: OrderedDict[asyncio.Task[None], None] = OrderedDict()  # the oldest first
        self._health_checks = tuple(f"{method} {path}".encode() for method in ("GET", "HEAD") for path in health_paths)
        self.http_server = http_server
        self.memory = admission.memory
        self._table = admission.table
        self._num_connecting = 0  # sockets that are being made a `Connection`
        self.open: set[Connection] = set()
        self.waiting: OrderedDict[Connection, None] = OrderedDict()  # for a request or its body; the longest first
        self.read_buffer = memoryview(bytearray(READ_BYTES))
        self._bytes_in_pass = 0
        self._readers_in_line: deque[Connection] = deque()
        self._requests_in_pass = 0
        self._requests_in_line: deque[Connection | socket.socket] = deque()
        self._sockets_in_line: set[socket.socket] = set()  # accepted, but not yet made a `Connection`
        self._is_pass_open = False
        self._listeners: list[socket.socket] = []
        self._tasks: set[asyncio.Task[None]] = set()

        descriptors = raise_descriptor_limit()
        # With vLLM, each choice has a connection to its server too.
        available = max(descriptors - SPARE_DESCRIPTORS - admission.num_places, descriptors // 2)
        in_deployment = max(limits.MAX_CONNECTIONS, 2 * admission.num_places)
        self.limit = min(in_deployment // self._table.num_routers, available)

    def listen(self, listeners: list[socket.socket]) -> None:
        """Every router accepts from these same sockets."""
        self._listeners = listeners
        for listener in listeners:
            listener.setblocking(False)
            self._watch(listener)
        self._start(self._sweep())

    def stop_listening(self) -> None:
        for listener in self._listeners:
            asyncio.get_running_loop().remove_reader(listener)
        self._listeners = []
        self._requests_in_line.clear()
        for client in self._sockets_in_line:
            client.close()
        for task in self._tasks:
            task.cancel()

    def add(self, connection: "Connection") -> None:
        self.open.add(connection)
        if len(self.open) > self.limit:
            stalled = (each for each in self.open if each.write_paused)
            oldest = next(iter(self.waiting), None) or next(stalled, connection)
            oldest.refuse(ApiError(429, f"The router has {self.limit} connections. Try again shortly."))
            oldest.close()

    def remove(self, connection: "Connection") -> None:
        self.open.discard(connection)
        self.waiting.pop(connection, None)
        self._publish_count()

    @property
    def read_size(self) -> int:
        return READ_BYTES if self._bytes_in_pass < READ_BYTES_PER_PASS else SHORT_READ_BYTES

    def count_read(self, connection: "Connection", num_bytes: int, new_request: bytes | None) -> bool:
        """Returns whether the bytes must wait in line, until the connection is given its turn.

        The loop reads all that every socket has before it does anything else, which from a crowd is gigabytes, or
        thousands of requests. Even refusing that many takes seconds. A small request does not wait for large ones, and
        a health check waits for nobody. `new_request` is what was read, if the connection is between requests.
        """
        must_wait = self._bytes_in_pass >= READ_BYTES_PER_PASS and num_bytes >= SHORT_READ_BYTES
        self._bytes_in_pass += num_bytes
        if must_wait:
            self._readers_in_line.append(connection)
        elif new_request:
            self._requests_in_pass += 1
            must_wait = self._requests_in_pass > REQUESTS_PER_PASS and not new_request.startswith(self._health_checks)
            if must_wait:
                self._requests_in_line.append(connection)
        if not self._is_pass_open:
            self._is_pass_open = True
            asyncio.get_running_loop().call_soon(self._end_pass)
        return must_wait

    def _end_pass(self) -> None:
        self._bytes_in_pass = self._requests_in_pass = 0
        for _ in range(min(len(self._readers_in_line), READ_BYTES_PER_PASS // READ_BYTES)):
            self._readers_in_line.popleft().resume_reading()
        if self._requests_in_line:
            self._begin_requests_in_line()
        self._is_pass_open = bool(self._readers_in_line or self._requests_in_line)
        if self._is_pass_open:
            asyncio.get_running_loop().call_soon(self._end_pass)

    def _begin_requests_in_line(self) -> None:
        for _ in range(min(len(self._requests_in_line), REQUESTS_PER_PASS)):
            client = self._requests_in_line.popleft()
            if isinstance(client, Connection):
                client.resume_reading()
            else:
                self._sockets_in_line.remove(client)
                self._begin_connecting(client)

    def _watch(self, listener: socket.socket) -> None:
        if listener in self._listeners:
            asyncio.get_running_loop().add_reader(listener, self._accept, listener)

    def _publish_count(self) -> None:
        self._table.own[Column.CONNECTIONS] = len(self.open) + len(self._sockets_in_line) + self._num_connecting

    def _is_another_router_emptier(self) -> bool:
        """The kernel wakes every router for a new connection, and the quickest would take a whole burst."""
        table = self._table
        own = table.own[Column.CONNECTIONS]
        return any(
            own > CONNECTIONS_SLACK * count and time.monotonic_ns() - heartbeat < STALLED_NANOSECONDS
            for count, heartbeat in zip(table.column(Column.CONNECTIONS), table.column(Column.HEARTBEAT), strict=True)
        )

    def _accept(self, listener: socket.socket) -> None:
        """Empties the kernel's queue quickly, as /health cannot pass a crowd there. uvloop takes one in each pass.

        A request that would only wait in line joins it as a bare socket, which costs far less than a `Connection`.
        """
        num_connected = 0
        while num_connected < (REQUESTS_PER_PASS if self._get_tls() else ACCEPTS_PER_PASS):  # a handshake takes 1 ms
            has_room = len(self.open) + len(self._sockets_in_line) < self.limit
            if self._sockets_in_line and not has_room:  # they hold descriptors too
                return
            if self._is_another_router_emptier():
                loop = asyncio.get_running_loop()
                loop.remove_reader(listener)
                loop.call_later(STAND_BACK_SECONDS, self._watch, listener)
                return
            try:
                client, _ = listener.accept()
            except OSError:  # usually, nobody else is waiting
                return
            if tls := self._get_tls():
                self._begin_handshake(client, tls)
                num_connected += 1
            elif self._requests_in_line and has_room and self._has_sent_ordinary_request(client):
                self._sockets_in_line.add(client)
                self._requests_in_line.append(client)
                self._publish_count()
            else:
                self._begin_connecting(client)
                num_connected += 1

    def _has_sent_ordinary_request(self, client: socket.socket) -> bool:
        try:
            start = client.recv(SHORT_READ_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError:  # it has sent nothing yet, so it may be a health check
            return False
        return not start.startswith(self._health_checks)

    def _begin_handshake(self, client: socket.socket, tls: ssl.SSLContext) -> None:
        """A client has no `Connection` until its TLS handshake is over, so those that never finish need a limit too."""
        task = self._begin_connecting(client, tls)
        self._handshakes[task] = None
        task.add_done_callback(lambda _: self._handshakes.pop(task, None))
        if len(self._handshakes) > MAX_HANDSHAKES:
            self._handshakes.popitem(last=False)[0].cancel()

    def _begin_connecting(self, client: socket.socket, tls: ssl.SSLContext | None = None) -> asyncio.Task[None]:
        def count(change: int) -> None:
            self._num_connecting += change
            self._publish_count()

        count(1)
        task = self._start(self._connect(client, tls))
        task.add_done_callback(lambda _: count(-1))
        return task

    async def _connect(self, client: socket.socket, tls: ssl.SSLContext | None) -> None:
        with suppress(OSError):
            await asyncio.get_running_loop().connect_accepted_socket(lambda: Connection(self), client, ssl=tls)

    def _start(self, coroutine: Coroutine[object, object, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            now = time.monotonic()
            for connection in list(self.open):
                connection.check_progress(now)
            await asyncio.to_thread(_return_freed_memory)


class Connection(asyncio.BufferedProtocol):
    """Stands between a socket and aiohttp's protocol, and accounts for the bytes that pass."""

    def __init__(self, connections: Connections) -> None:
        self.write_paused = False  # the client is behind with reading
        self._connections = connections
        self._http: web.RequestHandler | None = None
        self._in_request = False
        self._discarding = False
        self._read_paused = False  # by this class; aiohttp pauses for its own reasons too
        self._unparsed = b""  # what was read, while the connection waits in line
        self._header_room = limits.MAX_HEADER_BYTES  # what may still be read before the next request begins
        self._had_no_header_room = False  # at the last check
        self._last_progress = time.monotonic()
        self._buffered = 0  # output in the transport's buffer, at the last check
        self._unread = 0  # the same, with what the kernel has

    @staticmethod
    def of(request: web.Request) -> "Connection":
        if request.transport is None:
            raise ConnectionResetError
        return cast(Connection, request.transport.get_protocol())

    # From the transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._account = Account(self._connections.memory, self.refuse)
        self._http = self._connections.http_server()
        self._http.connection_made(transport)
        self._connections.add(self)
        self.set_waiting(True)

    def get_buffer(self, sizehint: int) -> memoryview:
        buffer = self._connections.read_buffer[: self._connections.read_size]
        return buffer if self._in_request or self._discarding else buffer[: max(self._header_room, 1)]

    def buffer_updated(self, nbytes: int) -> None:
        self._read_paused = False  # aiohttp resumes reading whenever a handler takes some of a body
        if not self._discarding:
            self._unparsed += self._connections.read_buffer[:nbytes]
            self._account.add(nbytes)
        if self._connections.count_read(self, nbytes, None if self._in_request else self._unparsed):
            self._pause_reading()
        else:
            self._parse()

    def pause_writing(self) -> None:
        self.write_paused = True
        if self._http:
            self._http.pause_writing()

    def resume_writing(self) -> None:
        self.write_paused = False
        self._last_progress = time.monotonic()
        if self._http:
            self._http.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.remove(self)
        self._account.close()
        if self._http:
            self._http.connection_lost(exc)
            self._http = None

    # Taking turns

    def resume_reading(self) -> None:
        if self._read_paused and not self._transport.is_closing():
            self._read_paused = False
            self._transport.resume_reading()
            self._parse()

    def _pause_reading(self) -> None:
        if self._transport.is_reading():
            self._read_paused = True
            self._transport.pause_reading()

    def _parse(self) -> None:
        data, self._unparsed = self._unparsed, b""
        if data and self._http and not self._discarding:  # it may have been evicted meanwhile
            self._http.data_received(data)
            if not self._in_request:
                self._header_room -= len(data)
                if self._header_room <= 0:  # either a request is about to begin, or `check_progress` refuses it
                    self._pause_reading()

    # From the request's handler

    def begin_request(self) -> None:
        self._in_request = True
        self._header_room = limits.MAX_HEADER_BYTES
        self._had_no_header_room = False
        self.resume_reading()
        self.set_waiting(False)

    def set_waiting(self, waiting: bool) -> None:
        if waiting and self in self._connections.open:
            self._connections.waiting[self] = None
        else:
            self._connections.waiting.pop(self, None)

    def consume(self, num_bytes: int) -> None:
        """These bytes have left aiohttp's buffers."""
        self._account.add(-num_bytes)

    def end_request(self, request: web.Request, response: web.StreamResponse) -> None:
        self._in_request = False
        self._last_progress = time.monotonic()
        self.set_waiting(True)
        header_bytes = sum(len(name) + len(value) for name, value in request.raw_headers)
        framing_bytes = 1024  # generous, so that a connection's account does not creep up
        self.consume(len(request.raw_path) + header_bytes + framing_bytes)
        with suppress(web.RequestPayloadError, ConnectionError):
            self.consume(len(request.content.read_nowait()))
        if not request.content.is_eof():
            # The rest of a refused body is dropped as it comes. Closing now would reset the client before it reads why.
            self._discarding = True
            response.force_close()

    # Ending it

    def refuse(self, error: ApiError) -> None:
        """Drops all that is buffered for the client, and tells it why unless a response may be under way."""
        if self._in_request or self._transport.get_write_buffer_size() or self._transport.is_closing():
            self.abort()
        elif self._http:
            self._discarding = True
            self._account.close()
            self._http.transport = None  # or it would close the socket
            self._http.connection_lost(None)
            self._http = None
            self._transport.resume_reading()
            self._transport.write(_raw_response(error))

    def close(self) -> None:
        self._connections.remove(self)
        self._transport.close()

    def abort(self) -> None:
        self._connections.remove(self)
        self._transport.abort()

    def check_progress(self, now: float) -> None:
        buffered = self._transport.get_write_buffer_size()
        self._account.add(buffered - self._buffered)
        self._buffered = buffered
        if self not in self._connections.open:
            return
        if self._had_no_header_room and not self._discarding:
            self.refuse(ApiError(431, f"The request's headers are larger than {limits.MAX_HEADER_BYTES >> 10} KiB."))
            return
        self._had_no_header_room = self._header_room <= 0 and not buffered

        # The kernel takes more only once much of its buffer is free, so a slow reader shows only in its count.
        unread = buffered + _unacknowledged_bytes(self._transport) if buffered else 0
        if unread < self._unread or (self._in_request and not self._unread):
            self._last_progress = now
        self._unread = unread
        if now - self._last_progress > (limits.UNREAD_SECONDS if unread else limits.IDLE_SECONDS):
            self.abort()


def _unacknowledged_bytes(transport: asyncio.Transport) -> int:
    try:
        count = fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
    except (OSError, ValueError):
        return 0
    return int.from_bytes(count, sys.byteorder)


def _raw_response(error: ApiError) -> bytes:
    body = msgspec.json.encode(error.body())
    lines = [
        f"HTTP/1.1 {error.status} {error.response().reason}",
        "Content-Type: application/json",
        f"Content-Length: {len(body)}",
        "Retry-After: 1",
        "Connection: close",
    ]
    return "\r\n".join(lines).encode() + b"\r\n\r\n" + body

"""Accepts clients for aiohttp's server, and adds the few limits on connections that aiohttp lacks.

The figures in comments are what the clients of `benchmarks.misbehaving_clients` did to the router without each limit.
"""

import asyncio
import resource
import socket
import ssl
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from aiohttp import EMPTY_PAYLOAD, StreamReader, web

from disagg.router import limits
from disagg.router.admission import AdmissionControl
from disagg.router.errors import ApiError
from disagg.router.memory import Account, out_of_memory
from disagg.router.request_log import private_logger
from disagg.router.shared import Column

log = private_logger("aiohttp.server")  # its parser's errors quote the request

ACCEPTS_PER_ITERATION = 256
TLS_ACCEPTS_PER_ITERATION = 16  # a handshake takes 1 ms of CPU time
SPARE_DESCRIPTORS = 1024  # for engines, logs, Ray, and connections that have just been accepted
MAX_IMBALANCE = 1.125  # a router stops accepting while it has this many times the connections of another
ACCEPT_PAUSE_SECONDS = 0.001
STALLED_NANOSECONDS = 150_000_000  # connections are not left to a router whose heartbeat is older
LINGER_SECONDS = 0.5  # closing at once would reset a client that is still sending, before it reads why
SMALL_READ_BYTES = 4 << 10
LARGE_READ_BYTES = 256 << 10
LARGE_READS_PER_ITERATION = 8


def raise_descriptor_limit() -> int:
    """Raises the soft limit, which is often 1,024, to the hard one. Returns the limit that now applies."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


class Connections:
    """One router's clients. Every router accepts from the same listening sockets."""

    def __init__(
        self, server: web.Server, admission: AdmissionControl, get_tls: Callable[[], ssl.SSLContext | None]
    ) -> None:
        self.server = server
        self.memory = admission.memory
        self.read_buffer = memoryview(bytearray(LARGE_READ_BYTES))
        self.open: set[Connection] = set()
        self.idle: OrderedDict[Connection, None] = OrderedDict()  # waiting for a request or its body; oldest first
        self._get_tls = get_tls
        self._table = admission.table
        self._uploaders: OrderedDict[Connection, None] = OrderedDict()  # waiting for a large read; oldest first
        self._listeners: list[socket.socket] = []
        self._connecting: dict[asyncio.Task[None], None] = {}  # accepted but not yet open; oldest first

        descriptors = raise_descriptor_limit()
        # With vLLM, each choice also has a connection to its vLLM server.
        available = max(descriptors - SPARE_DESCRIPTORS - admission.num_slots, descriptors // 2)
        in_deployment = max(limits.MAX_CONNECTIONS, 2 * admission.num_slots)
        self.limit = min(in_deployment // self._table.num_routers, available)

    def listen(self, listeners: list[socket.socket]) -> None:
        self._listeners = listeners
        for listener in listeners:
            listener.setblocking(False)
            self._watch(listener)

    def stop_listening(self) -> None:
        for listener in self._listeners:
            asyncio.get_running_loop().remove_reader(listener)
        self._listeners = []
        for task in self._connecting:
            task.cancel()

    def add(self, connection: "Connection") -> None:
        """Over the limit, closes the oldest idle connection, else one whose client reads nothing, else this one."""
        self.open.add(connection)
        if len(self.open) > self.limit:
            not_reading = (each for each in self.open if each.writing_paused)
            victim = next(iter(self.idle), None) or next(not_reading, connection)
            victim.refuse(ApiError(429, f"The router has {self.limit} connections. Try again shortly."), linger=0)
        connection.set_idle(True)

    def remove(self, connection: "Connection") -> None:
        self.open.discard(connection)
        self.idle.pop(connection, None)
        self._publish_count()

    def queue_large_read(self, connection: "Connection") -> None:
        """With a large read from every socket in each iteration, 2,000 uploads took 1.7 GiB and /health took 5.7 s."""
        if not self._uploaders:
            asyncio.get_running_loop().call_soon(self._allow_large_reads)
        self._uploaders[connection] = None

    def _allow_large_reads(self) -> None:
        for _ in range(min(len(self._uploaders), LARGE_READS_PER_ITERATION)):
            self._uploaders.popitem(last=False)[0].allow_large_read()
        if self._uploaders:
            asyncio.get_running_loop().call_soon(self._allow_large_reads)

    def _watch(self, listener: socket.socket) -> None:
        if listener in self._listeners:
            asyncio.get_running_loop().add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        """web.SockSite accepts one client per iteration on uvloop, so /health took 7.7 s behind 1,000 long prompts."""
        loop = asyncio.get_running_loop()
        tls = self._get_tls()
        for _ in range(TLS_ACCEPTS_PER_ITERATION if tls else ACCEPTS_PER_ITERATION):
            if self._is_another_router_emptier():
                loop.remove_reader(listener)
                loop.call_later(ACCEPT_PAUSE_SECONDS, self._watch, listener)
                return
            try:
                client, _ = listener.accept()
            except OSError:  # usually because no more clients are waiting
                return
            task = loop.create_task(self._connect(client, tls))
            task.add_done_callback(self._stop_connecting)
            self._connecting[task] = None
            self._publish_count()
            if tls and len(self._connecting) > limits.MAX_HANDSHAKES:
                oldest = next(iter(self._connecting))
                oldest.cancel()
                self._stop_connecting(oldest)

    def _is_another_router_emptier(self) -> bool:
        """The kernel wakes every router for a new connection, and the quickest would take a whole burst."""
        table = self._table
        own = table.own[Column.CONNECTIONS]
        return any(
            own > MAX_IMBALANCE * count and time.monotonic_ns() - heartbeat < STALLED_NANOSECONDS
            for count, heartbeat in zip(table.column(Column.CONNECTIONS), table.column(Column.HEARTBEAT), strict=True)
        )

    async def _connect(self, client: socket.socket, tls: ssl.SSLContext | None) -> None:
        with suppress(OSError):
            # The kernel closes the connection if the client's receive window stays full for this long.
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(1000 * limits.UNREAD_SECONDS))
            await asyncio.get_running_loop().connect_accepted_socket(self._make_protocol, client, ssl=tls)

    def _make_protocol(self) -> asyncio.BufferedProtocol:
        return cast(asyncio.BufferedProtocol, _Proxy(Connection(self)))

    def _stop_connecting(self, task: asyncio.Task[None]) -> None:
        self._connecting.pop(task, None)
        self._publish_count()

    def _publish_count(self) -> None:
        self._table.own[Column.CONNECTIONS] = len(self.open) + len(self._connecting)


class _Proxy:
    """uvloop ignores `get_buffer` on a subclass of asyncio.Protocol, which aiohttp's protocol is."""

    def __init__(self, target: object) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)


class Connection(web.RequestHandler):
    """aiohttp's protocol for one client, with limits on how much is read."""

    def __init__(self, connections: Connections) -> None:
        super().__init__(
            connections.server,
            loop=asyncio.get_running_loop(),
            logger=log,
            access_log=None,  # type: ignore[arg-type]  # documented, though not in aiohttp's annotation
            keepalive_timeout=limits.IDLE_SECONDS,
            lingering_time=limits.UPLOAD_SECONDS,  # a client may send its whole body before it reads a refusal
            read_bufsize=SMALL_READ_BYTES,
        )
        self._max_msg_queue_size = 2  # pipelined requests to read ahead; aiohttp's 32 could hold 2 MiB of headers
        self._connections = connections
        self._read_size = SMALL_READ_BYTES
        self._body: StreamReader = EMPTY_PAYLOAD  # of the latest request
        self._header_bytes = 0  # of a request whose headers are incomplete
        self._account = Account(connections.memory, self._on_evicted)

    @staticmethod
    def of(request: web.Request) -> "Connection":
        return cast(Connection, request.protocol)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._connections.add(self)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._connections.remove(self)
        self._account.close()
        self._body = EMPTY_PAYLOAD  # breaks a reference cycle
        super().connection_lost(exc)

    def get_buffer(self, sizehint: int) -> memoryview:
        buffer = self._connections.read_buffer[: self._read_size]
        return buffer[: max(limits.MAX_HEADER_BYTES - self._header_bytes, 1)] if self._body.is_eof() else buffer

    def buffer_updated(self, nbytes: int) -> None:
        """A client that fills a small read is paused until it is allowed a large one. Small requests never wait."""
        self._read_size = SMALL_READ_BYTES
        self.data_received(bytes(self._connections.read_buffer[:nbytes]))
        if nbytes >= SMALL_READ_BYTES and self.transport and self.transport.is_reading():
            self.transport.pause_reading()
            self._connections.queue_large_read(self)

    def allow_large_read(self) -> None:
        self._read_size = LARGE_READ_BYTES
        if self.transport and not (self._reading_paused or self._buffer_paused):  # unless aiohttp has paused it too
            self.transport.resume_reading()

    def data_received(self, data: bytes) -> None:
        """aiohttp limits each header but not their total, so 2,000 clients made it hold 1.7 GiB of them."""
        if self._close:
            return
        is_in_headers, num_requests = self._body.is_eof(), self._request_count
        super().data_received(data)
        if self._request_count > num_requests:
            self._header_bytes = 0
            self._body = self._messages[-1][1]
        elif is_in_headers:
            self._header_bytes += len(data)
        if self._header_bytes >= limits.MAX_HEADER_BYTES:
            self.refuse(ApiError(431, f"The request's headers are larger than {limits.MAX_HEADER_BYTES >> 10} KiB."))
        else:
            self._account.set("headers", 2 * self._header_bytes)  # aiohttp keeps them both as bytes and as text

    async def finish_response(
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> tuple[web.StreamResponse, bool]:
        """Half-closes after refusing a body. A client that reads until EOF would wait for the whole lingering time."""
        response, is_reset = await super().finish_response(request, resp, start_time)
        is_lingering = not response.keep_alive and not request.content.is_eof()
        if is_lingering and self.transport and not self.transport.is_closing() and self.transport.can_write_eof():
            self.transport.write_eof()
        return response, is_reset

    def set_idle(self, is_idle: bool) -> None:
        if is_idle and self in self._connections.open:
            self._connections.idle[self] = None
        else:
            self._connections.idle.pop(self, None)

    def refuse(self, error: ApiError, linger: float = LINGER_SECONDS) -> None:
        """Closes the connection, and says why unless a response may be under way."""
        self._connections.remove(self)
        self._account.close()
        self._header_bytes = 0
        if self.transport and (self._request_in_progress or self.transport.get_write_buffer_size()):
            self.transport.abort()
        elif self.transport:
            self.transport.write(error.raw_response())  # aiohttp can respond only to a request that it has parsed
            self.close()
            asyncio.get_running_loop().call_later(linger, self.force_close)

    def _on_evicted(self) -> None:
        self.refuse(out_of_memory())

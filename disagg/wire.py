"""Connections between routers and ranks. They use asyncio's streams, so a slow reader never blocks a sender.

The client first proves that it knows the deployment's secret. Both ends then send packets: a 4-byte length, followed by
a list of typed messages in MessagePack.
"""

import asyncio
import hmac
import secrets
import select
import socket
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import msgspec

from disagg.settings import Address

T = TypeVar("T")
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

HANDSHAKE_SECONDS = 60  # an engine at either end may be busy compiling a kernel
MAX_PACKET_BYTES = 1 << 30
_NONCE_BYTES = 16
_NAME_BYTES = 16
_PROOF_BYTES = 32
_LENGTH_BYTES = 4


class Channel(Generic[T]):
    """One end of a connection, which receives messages of the type `kind`."""

    def __init__(self, streams: Streams, kind: Any, peer: str) -> None:
        self._reader, self._writer = streams
        self._decoder: msgspec.msgpack.Decoder[list[T]] = msgspec.msgpack.Decoder(list[kind])
        self._peer = peer
        self._writer.transport.set_write_buffer_limits(high=0)  # so that `drain` waits for the last byte
        self._poll = select.poll()
        self._poll.register(self._writer.get_extra_info("socket"), select.POLLIN)

    @property
    def has_unread_bytes(self) -> bool:
        """Whether the kernel has bytes that the event loop has yet to fetch."""
        return not self._writer.is_closing() and bool(self._poll.poll(0))

    @property
    def unsent_bytes(self) -> int:
        return self._writer.transport.get_write_buffer_size()

    def send(self, messages: Sequence[object]) -> None:
        """Never blocks: what the socket cannot take now is buffered. If the peer has gone, `receive` raises."""
        if not self._writer.is_closing():
            body = msgspec.msgpack.encode(messages)
            self._writer.write(len(body).to_bytes(_LENGTH_BYTES) + body)

    async def drain(self) -> None:
        """Waits until the socket has taken all that was sent."""
        await self._writer.drain()

    async def receive(self) -> list[T]:
        """The next packet's messages. Raises ConnectionError if the peer has gone, or the packet is malformed."""
        try:
            length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
            if length > MAX_PACKET_BYTES:
                raise ValueError(f"it has {length} bytes, and the limit is {MAX_PACKET_BYTES}")
            return self._decoder.decode(await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, OSError):
            raise ConnectionError(f"{self._peer} is gone") from None
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise ConnectionError(f"{self._peer} sent a malformed packet: {error}") from None

    def close(self) -> None:
        self._writer.transport.abort()


async def connect(address: Address, secret: str, name: str) -> Streams:
    """Connects to a Listener, and tells it this caller's name. Waits for as long as the listener takes to start."""
    reader, writer = await asyncio.open_connection(*address)
    try:
        nonce = await reader.readexactly(_NONCE_BYTES)
    except BaseException as error:
        writer.close()
        if isinstance(error, asyncio.IncompleteReadError):
            raise ConnectionError("the connection closed during the handshake") from None
        raise
    caller = name.encode().ljust(_NAME_BYTES)
    writer.write(caller + _proof(secret, nonce, caller))
    return reader, writer


def keep_alive(streams: Streams, unacknowledged_seconds: int = 0) -> None:
    """Makes an idle connection fail within about a minute if the other host is gone.

    With `unacknowledged_seconds`, it also fails once sent bytes have waited that long, where Linux would wait for 15
    minutes.
    """
    sock = streams[1].get_extra_info("socket")
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 3}
    for option, value in (options | {socket.TCP_USER_TIMEOUT: 1000 * unacknowledged_seconds}).items():
        sock.setsockopt(socket.IPPROTO_TCP, option, value)


class Listener:
    """A server socket that is bound at once, and accepts connections after `start` is called in an event loop."""

    def __init__(self, host: str, secret: str) -> None:
        self._socket = socket.create_server((host, 0))
        self.secret = secret
        self._callers: asyncio.Queue[tuple[str, Streams]] = asyncio.Queue()
        self.address: Address = self._socket.getsockname()[:2]

    async def start(self) -> asyncio.Server:
        return await asyncio.start_server(self._handshake, sock=self._socket)

    def close(self) -> None:
        self._socket.close()

    async def accept(self) -> tuple[str, Streams]:
        """The next caller that knew the secret, with its name."""
        return await self._callers.get()

    async def _handshake(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # asyncio sets this only on sockets that it made itself.
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        nonce = secrets.token_bytes(_NONCE_BYTES)
        writer.write(nonce)
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                caller = await reader.readexactly(_NAME_BYTES)
                proof = await reader.readexactly(_PROOF_BYTES)
        except (asyncio.IncompleteReadError, OSError, asyncio.CancelledError):
            writer.close()
            return
        if hmac.compare_digest(proof, _proof(self.secret, nonce, caller)):
            self._callers.put_nowait((caller.decode().strip(), (reader, writer)))
        else:
            writer.close()


def _proof(secret: str, nonce: bytes, caller: bytes) -> bytes:
    return hmac.digest(secret.encode(), nonce + caller, "sha256")

"""Internal sockets: a caller proves that it knows the deployment's secret, then sends lists of typed messages."""

import hmac
import queue
import secrets
import select
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec

Address = tuple[str, int]
T = TypeVar("T")
HANDSHAKE_SECONDS = 10
_NONCE, _NAME, _PROOF = 16, 16, 32


def dial(address: Address, secret: str, name: str) -> socket.socket:
    sock = socket.create_connection(address, HANDSHAKE_SECONDS)
    caller = name.encode().ljust(_NAME)
    sock.sendall(caller + hmac.digest(secret.encode(), _read(sock, _NONCE) + caller, "sha256"))
    return _ready(sock)


class Listener:
    """Accepts on threads of its own, so that a silent stranger holds up nobody."""

    def __init__(self, host: str, secret: str) -> None:
        self._socket, self._secret = socket.create_server((host, 0)), secret
        self.address: Address = self._socket.getsockname()[:2]
        self.callers: queue.SimpleQueue[tuple[str, socket.socket]] = queue.SimpleQueue()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._admit, args=(self._socket.accept()[0],), daemon=True).start()

    def _admit(self, sock: socket.socket) -> None:
        with suppress(OSError):
            sock.settimeout(HANDSHAKE_SECONDS)
            sock.sendall(nonce := secrets.token_bytes(_NONCE))
            caller, proof = _read(sock, _NAME), _read(sock, _PROOF)
            if hmac.compare_digest(proof, hmac.digest(self._secret.encode(), nonce + caller, "sha256")):
                self.callers.put((caller.decode().strip(), _ready(sock)))
                return
        sock.close()


def packet(messages: Sequence[object]) -> bytes:
    body = msgspec.msgpack.encode(messages)
    return len(body).to_bytes(4) + body


class Unpacker(Generic[T]):
    def __init__(self, kind: Any) -> None:
        self._decoder: msgspec.msgpack.Decoder[list[T]] = msgspec.msgpack.Decoder(list[kind])
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[T]:
        self._buffer += data
        messages = []
        while len(self._buffer) >= (end := 4 + int.from_bytes(self._buffer[:4])):
            messages += self._decoder.decode(self._buffer[4:end])
            del self._buffer[:end]
        return messages


class Channel(Generic[T]):
    """An engine's end of a socket. Both methods raise ConnectionError once the other end is gone."""

    def __init__(self, sock: socket.socket, kind: Any, peer: str) -> None:
        self.socket, self._peer = sock, peer
        self._unpacker: Unpacker[T] = Unpacker(kind)

    def send(self, messages: Sequence[object]) -> None:
        self.socket.sendall(packet(messages))

    def receive(self) -> list[T]:
        """Whatever has come, without waiting."""
        try:
            data = self.socket.recv(1 << 18, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return []
        if not data:
            raise ConnectionError(f"{self._peer} is gone")
        return self._unpacker.feed(data)


def wait(channels: Sequence[Channel[Any]], seconds: float) -> None:
    """Until a channel has something to read, at most."""
    poller = select.poll()
    for channel in channels:
        poller.register(channel.socket, select.POLLIN)
    poller.poll(seconds * 1e3)


def _read(sock: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := sock.recv(size - len(data))):
            raise ConnectionError("the connection closed during the handshake")
        data += more
    return data


def _ready(sock: socket.socket) -> socket.socket:
    sock.settimeout(None)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock

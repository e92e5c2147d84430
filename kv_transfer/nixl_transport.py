"""The transport over NIXL and UCX."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
import nixl
from torch import Tensor

from kv_transfer.transport import TransportError, Write

logging.getLogger("nixl").setLevel(logging.WARNING)


class _Card(msgspec.Struct):
    metadata: bytes
    address: int
    device: int


class NixlTransport:
    """For one thread only. There is no progress thread, which would spin: `notices` does its work."""

    def __init__(self, ring: Tensor) -> None:
        self.name = uuid.uuid4().hex
        self._agent = nixl.nixl_agent(self.name, nixl.nixl_agent_config(enable_prog_thread=False, backends=[]))
        self._agent.create_backend("UCX", {"ucx_error_handling_mode": "peer"})
        self._agent.register_memory(ring)
        self._ring = ring
        self._memory = "VRAM" if ring.is_cuda else "DRAM"
        self._own = _Card(self._agent.get_agent_metadata(), ring.data_ptr(), max(0, ring.get_device()))
        self._cards: dict[str, _Card] = {}
        self._loaded: set[str] = set()

    def card(self) -> bytes:
        return msgspec.msgpack.encode(self._own)

    def connect(self, peer: str, card: bytes) -> None:
        self._cards[peer] = msgspec.msgpack.decode(card, type=_Card)
        self._load(peer)

    def disconnect(self, peer: str) -> None:
        self._cards.pop(peer, None)
        self._unload(peer)

    def notify(self, peer: str, notice: bytes) -> None:
        self._load(peer)
        with self.reaching(peer):
            self._agent.send_notif(peer, notice)

    def write(self, peer: str, offset: int, peer_offset: int, size: int, notice: bytes) -> Write:
        self._load(peer)
        local, remote = (
            self._agent.get_xfer_descs([(card.address + at, size, card.device)], self._memory)
            for card, at in ((self._own, offset), (self._cards[peer], peer_offset))
        )
        with self.reaching(peer):
            handle = self._agent.initialize_xfer("WRITE", local, remote, peer, notice)
            return _NixlWrite(self, self._agent, peer, handle, self._agent.transfer(handle))

    def notices(self) -> list[tuple[str, bytes]]:
        return [(peer, notice) for peer, notices in self._agent.get_new_notifs().items() for notice in notices]

    @contextmanager
    def reaching(self, peer: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # NIXL's exceptions share no base class
            self._unload(peer)  # the next use connects afresh
            raise TransportError(f"NIXL: {error}") from error

    def _load(self, peer: str) -> None:
        if peer not in self._cards:
            raise TransportError("the peer is not linked")
        if peer not in self._loaded:
            with self.reaching(peer):
                self._agent.add_remote_agent(self._cards[peer].metadata)
            self._loaded.add(peer)

    def _unload(self, peer: str) -> None:
        if peer in self._loaded:
            self._loaded.remove(peer)
            with suppress(Exception):  # NIXL has already forgotten a peer that it saw die
                self._agent.remove_remote_agent(peer)


class _NixlWrite:
    def __init__(self, transport: NixlTransport, agent: Any, peer: str, handle: Any, state: str) -> None:
        self._transport, self._agent, self._peer, self._handle, self._state = transport, agent, peer, handle, state

    def done(self) -> bool:
        if self._state == "PROC":
            with self._transport.reaching(self._peer):
                self._state = self._agent.check_xfer_state(self._handle)
        if self._state == "ERR":
            raise TransportError("NIXL: the write failed")
        return self._state == "DONE"

    def close(self) -> None:
        with suppress(Exception):  # a write to a dead peer cannot be cancelled
            self._handle.release()

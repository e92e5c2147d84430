"""The transport over NIXL and UCX."""

import logging
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
import nixl
from torch import Tensor

from kv_transfer.cuda_driver import IpcHandle, close_ipc_mapping
from kv_transfer.transport import TransportError, Write

logging.getLogger("nixl").setLevel(logging.WARNING)

PING = b"\0"  # no encoded notification is a single byte
PING_SECONDS = 1.0


class _NixlMetadata(msgspec.Struct):
    agent: bytes
    address: int
    device: int
    ipc_handle: IpcHandle | None


class NixlTransport:
    """Not thread-safe. NIXL's progress thread would spin, so it is off, and `notifications` drives progress."""

    def __init__(self, ring: Tensor) -> None:
        # UCX's cache would keep a dead rank's ring mapped, and its GPU memory taken, until this process ends. Without
        # the cache, UCX maps the ring for each write. That costs little while we hold a mapping of our own.
        if ring.is_cuda:  # a build without CUDA would warn of the variable
            os.environ.setdefault("UCX_CUDA_IPC_CACHE", "n")
        self._ipc_mappings: dict[str, int | None] = {}  # by remote; None if CUDA IPC cannot map its ring
        self.name = uuid.uuid4().hex
        self._agent = nixl.nixl_agent(self.name, nixl.nixl_agent_config(enable_prog_thread=False, backends=[]))
        self._agent.create_backend("UCX", {"ucx_error_handling_mode": "peer"})
        self._agent.register_memory(ring)
        self._ring = ring
        self._memory_type = "VRAM" if ring.is_cuda else "DRAM"
        ipc_handle = IpcHandle.of(ring.data_ptr()) if ring.is_cuda else None
        device = max(0, ring.get_device())
        self._local = _NixlMetadata(self._agent.get_agent_metadata(), ring.data_ptr(), device, ipc_handle)
        self._remotes: dict[str, _NixlMetadata] = {}
        self._added: set[str] = set()  # the remotes that the NIXL agent knows now
        self._next_ping = 0.0

    def metadata(self) -> bytes:
        return msgspec.msgpack.encode(self._local)

    def connect(self, remote: str, metadata: bytes) -> None:
        self._remotes[remote] = msgspec.msgpack.decode(metadata, type=_NixlMetadata)
        self._add_remote(remote)

    def disconnect(self, remote: str) -> None:
        """The NIXL agent keeps the remote until it dies, as UCX leaks a socket whenever a live remote is removed."""
        self._remotes.pop(remote, None)
        if address := self._ipc_mappings.pop(remote, None):
            close_ipc_mapping(address)
        self._next_ping = 0.0

    def notify(self, remote: str, notification: bytes) -> None:
        self._add_remote(remote)
        with self.translate_errors(remote):
            self._agent.send_notif(remote, notification)

    def write(self, remote: str, offset: int, remote_offset: int, size: int, notification: bytes) -> Write:
        self._add_remote(remote)
        ipc_handle = self._remotes[remote].ipc_handle
        if ipc_handle and self._ring.is_cuda and remote not in self._ipc_mappings:
            self._ipc_mappings[remote] = ipc_handle.open()
        source = self._describe(self._local, offset, size)
        target = self._describe(self._remotes[remote], remote_offset, size)
        with self.translate_errors(remote):
            handle = self._agent.initialize_xfer("WRITE", source, target, remote, notification)
            return _NixlWrite(self, self._agent, remote, handle)

    def notifications(self) -> list[tuple[str, bytes]]:
        by_remote = self._agent.get_new_notifs()
        self._remove_dead_remotes()
        return [(remote, each) for remote in by_remote for each in by_remote[remote] if each != PING]

    @contextmanager
    def translate_errors(self, remote: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # NIXL's exceptions share no base class
            self._remove_remote(remote)  # the next use connects afresh
            raise TransportError(f"NIXL: {error}") from error

    def _remove_dead_remotes(self) -> None:
        """Pings the disconnected remotes, since only a failed call shows that one has died."""
        if time.monotonic() < self._next_ping:
            return
        self._next_ping = time.monotonic() + PING_SECONDS
        for remote in self._added - self._remotes.keys():
            with suppress(TransportError), self.translate_errors(remote):
                self._agent.send_notif(remote, PING)

    def _describe(self, ring: _NixlMetadata, offset: int, size: int) -> Any:
        return self._agent.get_xfer_descs([(ring.address + offset, size, ring.device)], self._memory_type)

    def _add_remote(self, remote: str) -> None:
        if remote not in self._remotes:
            raise TransportError("the peer is not linked")
        if remote not in self._added:
            with self.translate_errors(remote):
                self._agent.add_remote_agent(self._remotes[remote].agent)
            self._added.add(remote)

    def _remove_remote(self, remote: str) -> None:
        if remote in self._added:
            self._added.remove(remote)
            with suppress(Exception):  # NIXL has already forgotten an agent that it saw die
                self._agent.remove_remote_agent(remote)


class _NixlWrite:
    def __init__(self, transport: NixlTransport, agent: Any, remote: str, handle: Any) -> None:
        self._transport = transport
        self._agent = agent
        self._remote = remote
        self._handle = handle
        self._state: str = agent.transfer(handle)

    def done(self) -> bool:
        if self._state == "PROC":
            with self._transport.translate_errors(self._remote):
                self._state = self._agent.check_xfer_state(self._handle)
        if self._state == "ERR":
            raise TransportError("NIXL: the write failed")
        return self._state == "DONE"

    def close(self) -> None:
        with suppress(Exception):  # a write to a dead rank cannot be cancelled
            self._handle.release()

"""The measurements that run in each of `disagg doctor`'s processes. They use the engine's code just as a rank does."""

import time
from array import array
from functools import cached_property
from multiprocessing.connection import Connection
from typing import Any

import torch

from disagg.worker.distributed import NcclCommunicator, dist, serve_store
from kv_transfer.connector import Connector
from kv_transfer.layout import KVLayout
from kv_transfer.messages import Link, Receive, Send, SendFrom
from kv_transfer.nixl_transport import NixlTransport
from kv_transfer.tensor import KVTensor

BLOCK_SIZE = 16
BLOCKS = 64
TOKENS = BLOCK_SIZE * BLOCKS
BLOCK_TABLES = (array("i", range(1, BLOCKS + 1)).tobytes(),)  # the connector reserves block 0
LAYOUT = KVLayout(layers=8, parts=2, heads=8, dim=128, dtype="bfloat16", tp=1)
LOOPBACK = "127.0.0.1"


class Probes:
    def __init__(self, device: str, peers: dict[int, Connection]) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise RuntimeError(
                f"torch {torch.__version__} cannot use the GPUs: install a CUDA build that suits the driver"
            )
        torch.set_num_threads(1)
        self._device = torch.device(device)
        self._peers = peers
        self._cache = KVTensor.allocate(LAYOUT, TOKENS + BLOCK_SIZE, self._device)
        self._kv = self._cache.values[..., BLOCK_SIZE:, :]
        self._expected = torch.randn(self._kv.shape, generator=torch.Generator().manual_seed(0)).to(self._kv)
        self._kept: list[object] = []  # destroying a communicator waits for its peers

    @cached_property
    def _connector(self) -> Connector:
        return Connector("doctor", [LAYOUT], [self._cache], 0, [BLOCK_SIZE], NixlTransport)

    def transfer(self, transfer_id: int, peer_rank: int, sending: bool) -> tuple[int, float, str | None]:
        """Returns the bytes moved, the link's bytes a second, and its path. Only the sender times the link."""
        connector, peer, name = self._connector, self._peers[peer_rank], str(peer_rank)
        # The receiver must link first, so it answers with its metadata only once it has.
        if sending:
            self._kv.copy_(self._expected)
            peer.send(connector.metadata)
            connector.apply(Link(name, (peer.recv(),), sending))
            link = self._next_event()
            connector.apply(Send(transfer_id, name, BLOCK_TABLES, (TOKENS,)))
            connector.apply(SendFrom(transfer_id, (0,)))
            connector.sender.on_layers_launched(transfer_id, [TOKENS], [LAYOUT.layers])
            size = self._next_event().num_bytes
            while not peer.poll(1e-3):  # our last notification may leave only while we poll
                connector.poll()
            peer.recv()
        else:
            self._kv.zero_()
            connector.apply(Link(name, (peer.recv(),), sending))
            peer.send(connector.metadata)
            link = self._next_event()
            connector.apply(Receive(transfer_id, name, BLOCK_TABLES, (0,), (TOKENS,)))
            size = self._next_event().num_bytes
            peer.send("received")
        if not torch.equal(self._kv, self._expected):
            raise ValueError("the KV that arrived differs from what was sent")
        return size, link.bytes_per_second or 0.0, link.path

    def _next_event(self) -> Any:
        while not (events := self._connector.poll()):
            time.sleep(1e-5)
        problem = getattr(events[0], "error", None) or getattr(events[0], "reason", None)
        if problem:
            raise ConnectionError(problem)
        return events[0]

    def open_store(self) -> int:
        """Returns the port of a rendezvous store for `time_all_reduce`."""
        store = serve_store(LOOPBACK)
        self._kept.append(store)
        return int(store.port)

    def time_all_reduce(self, port: int, rank: int, size: int, hidden_size: int) -> tuple[bool, str]:
        """Returns whether the custom all-reduce works, and then its timings or else the cause."""
        from disagg.worker.custom_all_reduce import CustomAllReduce, Unusable, format_timings  # it needs Triton

        group = NcclCommunicator(dist.TCPStore(LOOPBACK, port), rank, size)
        self._kept.append(group)
        try:
            custom = CustomAllReduce(group, hidden_size, torch.bfloat16, self._device)
        except Unusable as cause:
            return False, str(cause)
        custom.close()
        return True, format_timings(custom.timings)

"""One rank's end of every link and transfer. Nothing here blocks: the engine polls it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from kv_transfer import messages
from kv_transfer.block_copier import BlockCopier, TierStorage
from kv_transfer.codec import Codec, DeviceEvent, TorchCodec
from kv_transfer.flow_control import SendQueue
from kv_transfer.layout import KVLayout, Route, routes, wire_dtype
from kv_transfer.paths import Paths, RingConnection
from kv_transfer.probe import BANDWIDTH, LinkProbe
from kv_transfer.receiver import Receiver
from kv_transfer.sender import Destination, Sender
from kv_transfer.staging import StagedFrame
from kv_transfer.tensor import KVTensor
from kv_transfer.transport import Transport, TransportError

TIMEOUT = 20.0  # seconds without progress on a frame that is due
_OutgoingRoutes = list[list[tuple[Route, RingConnection, str]]]  # by cache group; the str is the dtype of its frames


class Connector:
    def __init__(
        self,
        model: str,
        layouts: Sequence[KVLayout],
        caches: Sequence[KVTensor],
        rank: int,
        block_sizes: Sequence[int],
        open_transport: Callable[[Tensor], Transport],
        timeout: float = TIMEOUT,
        tiers: TierStorage | None = None,
    ) -> None:
        """`model` is a fingerprint of the weights. Each cache group has a layout, a cache and a block size."""
        device = caches[0].values.device
        first_heads = [layout.heads_of(rank).start for layout in layouts]
        self._layouts = layouts
        self._rank = rank
        new_codec = partial(_codec_for(device), caches, block_sizes, first_heads)
        self._codec = new_codec()
        self._timeout = timeout
        self.paths = Paths(layouts, device, open_transport)
        self.metadata = messages.RankMetadata(self.paths.open("direct").metadata(), model, tuple(layouts))
        self._probes: dict[str, tuple[LinkProbe, _OutgoingRoutes]] = {}  # by peer
        self._events: list[messages.ConnectorEvent] = []
        self._send_queue = SendQueue(timeout)
        emit = self._events.append
        self.sender = Sender(layouts, rank, self._codec, self._send_queue, emit)
        self._receiver = Receiver(layouts, rank, self._codec, timeout, emit)
        # It has its own codec, and so its own CUDA stream, so that no hand-off waits for the tiers' copies.
        self._copier = BlockCopier(tiers, new_codec(), device, emit) if tiers else None

    @property
    def busy(self) -> bool:
        """Whether something is under way that frequent polling would speed up."""
        is_copying = self._copier is not None and self._copier.busy
        return bool(self._events or self._probes) or self._send_queue.busy or self._receiver.busy or is_copying

    @property
    def waits_for_disk(self) -> bool:
        """Whether the disk cache's threads are at work."""
        return bool(self._copier and self._copier.disk and self._copier.disk.busy)

    def set_model(self, model: str) -> None:
        """After new weights have been loaded. Open links stay, and a new one needs the same weights at both ends."""
        self.metadata = replace(self.metadata, model=model)

    def apply(self, command: messages.ConnectorCommand) -> None:
        match command:
            case messages.Link():
                self._link(command)
            case messages.Unlink(peer):
                self._unlink(peer)
            case messages.Send():
                self.sender.open(command)
            case messages.SendFrom():
                self.sender.start(command)
            case messages.Receive():
                self._receiver.open(command)
            case messages.StartDeadline(handoff):
                self._receiver.start_deadline(handoff)
            case messages.Release(handoff):
                self.sender.release(handoff)
                self._receiver.release(handoff)
            case messages.CopyBlocks():
                assert self._copier
                # Only blocks of finished steps are stored, and a step ends with a collective, so every rank has them.
                # A load fills free blocks, but an aborted hand-off may still be unpacking into them.
                ready = self._codec.record_event() if command.is_store else self._codec.record_copies()
                self._copier.start(command, ready)
            case messages.WriteSegment() | messages.UpdateSegments():
                assert self._copier and self._copier.disk
                self._copier.disk.apply(command)

    def poll(self) -> list[messages.ConnectorEvent]:
        """Advances every transfer as far as it can without waiting, and returns the events since the last call."""
        for remote, notification in self.paths.notifications():
            match notification:
                case messages.Offer():
                    self._receiver.queue.on_offer(remote, notification)
                case messages.Credit():
                    self._send_queue.on_credit(remote, notification)
                case messages.Written():
                    self._receiver.queue.on_written(remote, notification)
                case messages.OpenHostPath():
                    self._open_host_path(remote, notification.ring)
                case messages.HostPathOpened() if remote.peer in self._probes:
                    probe, _ = self._probes[remote.peer]
                    probe.on_host_path_opened(remote, notification)
        self._receiver.advance()
        self._send_queue.advance()
        for peer in list(self._probes):
            self._advance_probe(peer)
        if self._copier:
            self._copier.advance()
        events = self._events.copy()
        self._events.clear()
        return events

    def close(self) -> None:
        """Unmaps the peers' staging memory, which would otherwise stay allocated for as long as this process lives."""
        for peer in self.paths.peers:
            self._unlink(peer)

    def _link(self, link: messages.Link) -> None:
        if mismatch := self._mismatch(link.ranks[0]):
            self._events.append(messages.LinkReady(link.peer, error=f"the two sides hold different models: {mismatch}"))
            return
        try:
            if link.sending:
                self._connect_to_receivers(link.peer, link.ranks)
            else:
                self._connect_to_senders(link.peer, link.ranks)
        except TransportError as error:
            self._events.append(messages.LinkReady(link.peer, error=str(error)))

    def _unlink(self, peer: str) -> None:
        self._probes.pop(peer, None)
        self.sender.unlink(peer)
        self._receiver.unlink(peer)
        for remote in self.paths.connections_to(peer):
            self._send_queue.drop_remote(remote, "the peer is gone")
            self._receiver.queue.drop_remote(remote, "the peer is gone")
            self.paths.disconnect(remote)

    def _mismatch(self, other: messages.RankMetadata) -> str | None:
        if other.model != self.metadata.model:
            return f"model is {self.metadata.model} here and {other.model} there"
        if len(other.layouts) != len(self._layouts):
            return f"there are {len(self._layouts)} cache groups here and {len(other.layouts)} there"
        reasons = (ours.mismatch(theirs) for ours, theirs in zip(self._layouts, other.layouts, strict=True))
        return next(filter(None, reasons), None)

    def _connect_to_receivers(self, peer: str, ranks: Sequence[messages.RankMetadata]) -> None:
        by_group: _OutgoingRoutes = []
        for group, (source, target) in enumerate(zip(self._layouts, ranks[0].layouts, strict=True)):
            dtype = wire_dtype(source, target)
            own = [route for route in routes(source, target) if route.source == self._rank]
            by_group.append(
                [(each, self.paths.connect(peer, "direct", ranks[each.target].ring), dtype) for each in own]
            )
            self._compile_codec(group, dtype, unpack=False)
        remotes = dict.fromkeys(remote for own_routes in by_group for _, remote, _ in own_routes)
        self._probes[peer] = LinkProbe(remotes, self.paths, self._send_queue, self._timeout), by_group

    def _connect_to_senders(self, peer: str, ranks: Sequence[messages.RankMetadata]) -> None:
        for group, (source, target) in enumerate(zip(ranks[0].layouts, self._layouts, strict=True)):
            for route in routes(source, target):
                if route.target == self._rank:
                    self.paths.connect(peer, "direct", ranks[route.source].ring)
            self._compile_codec(group, wire_dtype(source, target), unpack=True)
        self._receiver.link(peer)

    def _advance_probe(self, peer: str) -> None:
        probe, by_group = self._probes[peer]
        try:
            if not probe.advance():
                return
        except TransportError as error:
            answer = messages.LinkReady(peer, error=str(error))
        else:
            self.sender.link(peer, [[_destination(probe, *each) for each in own_routes] for own_routes in by_group])
            answer = messages.LinkReady(peer)
            if probe.chosen:
                slowest = min(probe.chosen.values(), key=BANDWIDTH)
                answer = messages.LinkReady(peer, slowest.bytes_per_second, path=slowest.connection.path.name)
        del self._probes[peer]
        self._events.append(answer)

    def _open_host_path(self, direct: RingConnection, ring: messages.RingMetadata) -> None:
        try:
            answer = messages.HostPathOpened(self.paths.connect(direct.peer, "host", ring).path.metadata())
        except (TransportError, MemoryError) as error:
            answer = messages.HostPathOpened(None, str(error))
        with suppress(TransportError):  # the sender's own deadline ends its wait
            direct.notify(answer)

    def _compile_codec(self, group: int, dtype: str, unpack: bool) -> None:
        """Packs one token of the null block, so that no request waits for Triton to compile the kernel."""
        layout = self._layouts[group]
        head = layout.heads_of(self._rank).start
        frame = messages.Frame(
            handoff=0, group=group, layers=(0, 1), heads=(head, head + 1), tokens=(0, 1), dtype=dtype
        )
        ring = self.paths.open("direct").ring
        staged = StagedFrame(frame, layout, ring.memory.new_empty(64 * layout.dim + 1024))
        block_table = self._codec.upload_table(bytes(4))
        launched = self._codec.record_event()  # a running step may still be using the memory just allocated
        _wait(self._codec.pack(staged, block_table, launched))
        if unpack:
            _wait(self._codec.unpack(staged, block_table, ring.corrupt[0]))  # just packed, so no flag is set


def _destination(probe: LinkProbe, route: Route, direct: RingConnection, dtype: str) -> Destination:
    remote, bytes_per_second = probe.chosen[direct]
    return Destination(
        remote, bytes_per_second, route.layers, (route.heads.start, route.heads.stop), route.share, dtype
    )


def _wait(event: DeviceEvent) -> None:
    while not event.query():
        pass


def _codec_for(device: torch.device) -> Callable[[Sequence[KVTensor], Sequence[int], Sequence[int]], Codec]:
    if device.type == "cpu":
        return TorchCodec
    from kv_transfer.triton_codec import TritonCodec  # CPU installs have no Triton

    return TritonCodec

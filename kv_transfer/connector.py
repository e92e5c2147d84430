"""One rank's end of every link and hand-off. Nothing here blocks or runs by itself: the engine polls it."""

from collections.abc import Callable

import msgspec
import torch
from torch import Tensor

from kv_transfer.cache import KVTensor
from kv_transfer.codec import Codec, Fence, TorchCodec
from kv_transfer.frame import Frame, Span
from kv_transfer.layout import KVLayout, routes, wire_dtype
from kv_transfer.messages import Credit, Event, LinkReady, Notice, Offer, RankCard, TransferFailed, Written
from kv_transfer.outbox import Outbox
from kv_transfer.probe import LinkProbe
from kv_transfer.receiver import Receiver
from kv_transfer.sender import Lane, Sender
from kv_transfer.staged_frame import StagedFrame
from kv_transfer.staging import StagingRing
from kv_transfer.transport import Transport, TransportError

TIMEOUT = 20.0  # seconds without progress on a link that owes some
_NOTICES = msgspec.msgpack.Decoder(Notice)


class Connector:
    """A peer is the other side's TP group, known by a name and its ranks' cards."""

    def __init__(
        self,
        layout: KVLayout,
        rank: int,
        cache: KVTensor,
        block_size: int,
        open_transport: Callable[[Tensor], Transport],
        timeout: float = TIMEOUT,
    ) -> None:
        self._layout, self._rank, self._heads = layout, rank, layout.heads_of(rank)
        self._codec = _codec_for(cache.values.device)(cache, block_size, self._heads.start)
        self.ring = StagingRing(layout, cache.values.device)
        self._transport = transport = open_transport(self.ring.memory)
        self.card = RankCard(transport.name, transport.card(), layout, self.ring.frame_bytes, self.ring.slot_bytes)
        self._events: list[Event] = []
        self._outbox = Outbox(transport, self.ring, timeout)
        self._sender = Sender(layout, self._codec, self._outbox, self._events.append)
        self._receiver = Receiver(layout, self._heads, self._codec, transport, self.ring, timeout, self._events.append)
        self._lanes: dict[str, list[Lane]] = {}  # by the peers that this rank sends to
        self._sources: dict[str, list[str]] = {}  # by the peers that it receives from
        self._cards: dict[str, RankCard] = {}

    @property
    def busy(self) -> bool:
        """Whether something is under way that frequent polling would speed up."""
        return bool(self._events) or self._outbox.busy or self._receiver.busy

    def link(self, peer: str, cards: tuple[RankCard, ...], sending: bool) -> None:
        """Ends in a LinkReady. The receiving side links first; the sending side then times the link."""
        theirs = cards[0].layout
        if mismatch := self._layout.mismatch(theirs):
            self._events.append(LinkReady(peer, error=f"the two sides hold different models: {mismatch}"))
            return
        source, target = (self._layout, theirs) if sending else (theirs, self._layout)
        partners = [
            (cards[route.target if sending else route.source], (route.heads.start, route.heads.stop))
            for route in routes(source, target)
            if self._rank == (route.source if sending else route.target)
        ]
        try:
            for card, _ in partners:
                self._transport.connect(card.name, card.transport)
                self._cards[card.name] = card
        except TransportError as error:
            self._events.append(LinkReady(peer, error=str(error)))
            return
        dtype = wire_dtype(source, target)
        self._compile(dtype, sending)
        if sending:
            size = min(self.ring.frame_bytes, cards[0].frame_bytes)
            self._lanes[peer] = [Lane(card.name, heads, dtype, size) for card, heads in partners]
            LinkProbe(peer, self._lanes[peer], self._outbox, self._events.append).send_next()
        else:
            self._sources[peer] = [card.name for card, _ in partners]
            self._events.append(LinkReady(peer))

    def unlink(self, peer: str) -> None:
        for name in {lane.peer for lane in self._lanes.pop(peer, ())}.union(self._sources.pop(peer, ())):
            for part in (self._outbox, self._sender, self._receiver):
                part.drop(name, "the peer is gone")
            self._transport.disconnect(name)
            self._cards.pop(name, None)

    def send(self, handoff: int, peer: str, blocks: bytes, tokens: int) -> None:
        """Frames leave once `want` has said where to start, as `computed` makes them available."""
        if peer in self._lanes:
            self._sender.open(handoff, self._lanes[peer], blocks, tokens)
        else:
            self._events.append(TransferFailed(handoff, "the peer is not linked"))

    def want(self, handoff: int, start: int) -> None:
        self._sender.want(handoff, start)

    def computed(self, handoff: int, tokens: int, layers: int) -> None:
        self._sender.computed(handoff, tokens, layers)

    def receive(self, handoff: int, peer: str, blocks: bytes, tokens: Span) -> None:
        if peer in self._sources:
            self._receiver.open(handoff, self._sources[peer], blocks, tokens)
        else:
            self._events.append(TransferFailed(handoff, "the peer is not linked"))

    def expect(self, handoff: int) -> None:
        self._receiver.expect(handoff)

    def release(self, handoff: int) -> None:
        """Ends a hand-off at any stage, any number of times. Its blocks may then be reused."""
        self._sender.release(handoff)
        self._receiver.release(handoff)

    def poll(self) -> list[Event]:
        for peer, data in self._transport.notices():
            if peer not in self._cards:
                continue
            match _NOTICES.decode(data):
                case Offer() as offer:
                    self._receiver.inbox.on_offer(peer, offer)
                case Credit() as credit:
                    self._outbox.on_credit(peer, credit, self._cards[peer].slot_bytes)
                case Written() as written:
                    self._receiver.inbox.on_written(peer, written)
        self._receiver.advance()
        self._outbox.advance()
        events = self._events.copy()
        self._events.clear()
        return events

    def _compile(self, dtype: str, sending: bool) -> None:
        """Moves one token of block 0, which holds no sequence, so that no request waits for a compiler."""
        frame = Frame(0, (0, 1), (self._heads.start, self._heads.start + 1), (0, 1), dtype)
        scratch = self.ring.memory.new_empty(64 * self._layout.dim + 1024)
        staged, table = StagedFrame(frame, self._layout, scratch), self._codec.table(bytes(4))
        _await(self._codec.mark())  # the scratch memory may have just been a running step's
        _await(self._codec.pack(staged, table))
        if not sending:
            _await(self._codec.unpack(staged, table, self.ring.corrupt[0]))  # just packed, so the flag stays


def _await(fence: Fence) -> None:
    while not fence.query():
        pass


def _codec_for(device: torch.device) -> Callable[[KVTensor, int, int], Codec]:
    if device.type == "cpu":
        return TorchCodec
    from kv_transfer.triton_codec import TritonCodec  # CPU installs have no Triton

    return TritonCodec

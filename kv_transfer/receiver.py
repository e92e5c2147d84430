"""The receiving half of hand-offs: unpacks frames into reserved blocks until every row has come."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from kv_transfer.codec import Codec, Fence
from kv_transfer.frame import Frame, Span
from kv_transfer.inbox import Inbox
from kv_transfer.layout import KVLayout
from kv_transfer.messages import Event, TransferDone, TransferFailed
from kv_transfer.staged_frame import StagedFrame
from kv_transfer.staging import StagingRing
from kv_transfer.transport import Transport


@dataclass
class _Handoff:
    peers: list[str]
    table: Tensor
    tokens: Span
    missing_rows: int
    due_since: float | None = None  # None while the sender may still be queueing or computing
    size: int = 0


class Receiver:
    def __init__(
        self,
        layout: KVLayout,
        heads: range,
        codec: Codec,
        transport: Transport,
        ring: StagingRing,
        timeout: float,
        emit: Callable[[Event], None],
    ) -> None:
        self._layout, self._heads, self._codec, self._timeout, self._emit = layout, heads, codec, timeout, emit
        self._handoffs: dict[int, _Handoff] = {}
        self.inbox = Inbox(transport, ring, timeout, self._unpack, self._arrived)

    @property
    def busy(self) -> bool:
        return bool(self._handoffs) or self.inbox.busy

    def open(self, handoff: int, peers: list[str], blocks: bytes, tokens: Span) -> None:
        rows = self._layout.layers * len(self._heads) * (tokens[1] - tokens[0])
        self._handoffs[handoff] = _Handoff(peers, self._codec.table(blocks), tokens, rows)

    def expect(self, handoff: int) -> None:
        """The sender has computed everything: from now on, silence is a fault."""
        if record := self._handoffs.get(handoff):
            record.due_since = time.monotonic()

    def release(self, handoff: int) -> None:
        if self._handoffs.pop(handoff, None):
            self._codec.settle()  # its blocks may be reused at once

    def drop(self, peer: str, reason: str) -> None:
        self.inbox.drop(peer, reason)
        for handoff in [handoff for handoff, record in self._handoffs.items() if peer in record.peers]:
            self._fail(handoff, reason)

    def advance(self) -> None:
        self.inbox.advance()
        late = time.monotonic() - self._timeout
        for handoff, record in list(self._handoffs.items()):
            if record.due_since and max(record.due_since, *map(self.inbox.progress.__getitem__, record.peers)) < late:
                self._fail(handoff, f"no frame came for {self._timeout:g} s")

    def _unpack(self, frame: Frame, slot: Tensor, corrupt: Tensor) -> Fence | None:
        record = self._handoffs.get(frame.handoff)
        if record is None:
            return None
        bounds = ((0, self._layout.layers), (self._heads.start, self._heads.stop), record.tokens)
        spans = (frame.layers, frame.heads, frame.tokens)
        if not all(low <= start < end <= high for (start, end), (low, high) in zip(spans, bounds, strict=True)):
            self._fail(frame.handoff, "a frame lies outside the reserved blocks")
            return None
        staged = StagedFrame(frame, self._layout, slot)
        record.size += staged.size
        return self._codec.unpack(staged, record.table, corrupt)

    def _arrived(self, frame: Frame, fault: str | None) -> None:
        if fault:
            self._fail(frame.handoff, fault)
        elif record := self._handoffs.get(frame.handoff):
            record.missing_rows -= frame.rows
            if not record.missing_rows:
                del self._handoffs[frame.handoff]
                self._emit(TransferDone(frame.handoff, record.size))

    def _fail(self, handoff: int, reason: str) -> None:
        if handoff in self._handoffs:
            self.release(handoff)
            self._emit(TransferFailed(handoff, reason))

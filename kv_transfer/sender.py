"""The sending half of hand-offs: cuts KV into frames as the forward pass produces it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from kv_transfer.codec import Codec, Fence
from kv_transfer.frame import Frame, Span
from kv_transfer.layout import KVLayout
from kv_transfer.messages import Event, TransferDone, TransferFailed
from kv_transfer.outbox import Outbox, Parcel
from kv_transfer.staged_frame import StagedFrame

# Only the last frame is left to send when the forward pass ends, but each frame interrupts that pass. So a frame
# has an eighth of the layers, or more if the link can move more in a millisecond.
LAYER_GROUPS = 8
BRIEF_SECONDS = 1e-3


@dataclass
class Lane:
    """The heads that this rank owes one rank of a peer."""

    peer: str
    heads: Span
    dtype: str
    frame_bytes: int
    bytes_per_second: float = 0.0


@dataclass
class _Handoff:
    lanes: list[Lane]
    table: Tensor
    tokens: int
    wanted_from: int | None = None  # unknown until the receiver has reserved blocks
    cut_tokens: int = 0  # every layer of these is in a region
    cut_layers: int = 0  # and these layers of the chunk after them
    regions: list[tuple[Span, Span, Fence]] = field(default_factory=list)  # layers, tokens, when computed
    unsent: int = 0
    size: int = 0


class Sender:
    def __init__(self, layout: KVLayout, codec: Codec, outbox: Outbox, emit: Callable[[Event], None]) -> None:
        self._layout, self._codec, self._outbox, self._emit = layout, codec, outbox, emit
        self._handoffs: dict[int, _Handoff] = {}

    def open(self, handoff: int, lanes: list[Lane], blocks: bytes, tokens: int) -> None:
        self._handoffs[handoff] = _Handoff(lanes, self._codec.table(blocks), tokens)

    def want(self, handoff: int, start: int) -> None:
        if record := self._handoffs.get(handoff):
            record.wanted_from = start
            self._post(handoff, record)

    def computed(self, handoff: int, tokens: int, layers: int) -> None:
        """The work for the first `layers` layers of the first `tokens` tokens has been launched."""
        record = self._handoffs.get(handoff)
        if record is None:
            return
        last = layers == self._layout.layers
        if last or layers - record.cut_layers >= self._group(record, tokens - record.cut_tokens):
            record.regions.append(((record.cut_layers, layers), (record.cut_tokens, tokens), self._codec.mark()))
            record.cut_layers, record.cut_tokens = (0, tokens) if last else (layers, record.cut_tokens)
            self._post(handoff, record)

    def release(self, handoff: int) -> None:
        if self._handoffs.pop(handoff, None):
            self._outbox.cancel(handoff)

    def drop(self, peer: str, reason: str) -> None:
        for handoff, record in list(self._handoffs.items()):
            if any(lane.peer == peer for lane in record.lanes):
                self._fail(handoff, reason)

    def _group(self, record: _Handoff, tokens: int) -> int:
        """Layers to a frame."""
        fit = min((self._rows(lane, lane.frame_bytes) for lane in record.lanes), default=0)
        brief = min((self._rows(lane, int(lane.bytes_per_second * BRIEF_SECONDS)) for lane in record.lanes), default=0)
        return min(fit // tokens, max(brief // tokens, math.ceil(self._layout.layers / LAYER_GROUPS)))

    def _rows(self, lane: Lane, size: int) -> int:
        """Tokens times layers that come to this many bytes."""
        return size // ((lane.heads[1] - lane.heads[0]) * self._layout.row_bytes(lane.dtype))

    def _post(self, handoff: int, record: _Handoff) -> None:
        if record.wanted_from is None:
            return
        sent, failed = partial(self._sent, handoff), partial(self._fail, handoff)
        for layers, (start, end), ready in record.regions:
            for lane in record.lanes:
                step = self._rows(lane, lane.frame_bytes) // (layers[1] - layers[0])
                for first in range(max(start, record.wanted_from), end, step):
                    frame = Frame(handoff, layers, lane.heads, (first, min(end, first + step)), lane.dtype)
                    pack = partial(self._pack, frame, record.table)
                    self._outbox.post(lane.peer, Parcel(frame, ready, pack, sent, failed))
                    record.unsent += 1
        record.regions.clear()
        self._finish_if_sent(handoff, record)

    def _pack(self, frame: Frame, table: Tensor, slot: Tensor) -> tuple[Fence, int]:
        staged = StagedFrame(frame, self._layout, slot)
        return self._codec.pack(staged, table), staged.size

    def _sent(self, handoff: int, size: int, _seconds: float) -> None:
        if record := self._handoffs.get(handoff):
            record.unsent -= 1
            record.size += size
            self._finish_if_sent(handoff, record)

    def _finish_if_sent(self, handoff: int, record: _Handoff) -> None:
        if record.cut_tokens == record.tokens and not record.unsent:
            del self._handoffs[handoff]
            self._emit(TransferDone(handoff, record.size))

    def _fail(self, handoff: int, reason: str) -> None:
        if handoff in self._handoffs:
            self.release(handoff)
            self._emit(TransferFailed(handoff, reason))

"""Frames on their way in: lends slots to offers, in order, and takes each back once its frame is unpacked."""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from msgspec.msgpack import encode
from torch import Tensor

from kv_transfer.codec import Fence
from kv_transfer.frame import Frame
from kv_transfer.messages import Credit, Offer, Written
from kv_transfer.staging import StagingRing
from kv_transfer.transport import Transport, TransportError


@dataclass
class _Loan:
    frame: Frame | None
    slot: int
    since: float
    unpacked: Fence | None = None


class Inbox:
    def __init__(
        self,
        transport: Transport,
        ring: StagingRing,
        timeout: float,
        unpack: Callable[[Frame, Tensor, Tensor], Fence | None],  # None for a frame that nobody wants
        arrived: Callable[[Frame, str | None], None],  # with what was wrong with it, if anything
    ) -> None:
        self._transport, self._ring, self._timeout = transport, ring, timeout
        self._unpack, self._arrived = unpack, arrived
        self._offers: deque[tuple[str, Offer]] = deque()
        self._loans: dict[tuple[str, int], _Loan] = {}
        self.progress: dict[str, float] = defaultdict(float)  # when each peer's last frame landed

    @property
    def busy(self) -> bool:
        return bool(self._loans or self._offers)

    def on_offer(self, peer: str, offer: Offer) -> None:
        self._offers.append((peer, offer))

    def on_written(self, peer: str, written: Written) -> None:
        loan = self._loans.get((peer, written.serial))
        if loan is None or loan.unpacked is not None:
            return
        self.progress[peer] = now = time.monotonic()
        for (sender, serial), later in self._loans.items():
            if sender == peer and serial > written.serial:
                later.since = now  # a frame may wait behind earlier ones, but no others
        if loan.frame:
            corrupt = self._ring.corrupt[loan.slot].zero_()
            loan.unpacked = self._unpack(loan.frame, self._ring.slots[loan.slot], corrupt)
        if loan.unpacked is None:
            self._ring.free.append(self._loans.pop((peer, written.serial)).slot)

    def drop(self, peer: str, reason: str) -> None:
        self._offers = deque(entry for entry in self._offers if entry[0] != peer)
        self.progress.pop(peer, None)
        for key in [key for key, loan in self._loans.items() if key[0] == peer and loan.unpacked is None]:
            self._end(key, reason)

    def advance(self) -> None:
        now = time.monotonic()
        for key, loan in list(self._loans.items()):
            if loan.unpacked is None:
                if now > loan.since + self._timeout:
                    self._end(key, f"a frame was announced and did not come in {self._timeout:g} s")
            elif loan.unpacked.query():
                self._end(key, "a frame failed its checksum" if self._ring.corrupt[loan.slot][0] else None)
        while self._offers and self._ring.free:
            peer, offer = self._offers.popleft()
            with suppress(TransportError):  # the sender's own deadline ends that hand-off
                self._transport.notify(peer, encode(Credit(offer.serial, self._ring.free[-1])))
                self._loans[peer, offer.serial] = _Loan(offer.frame, self._ring.free.pop(), now)

    def _end(self, key: tuple[str, int], fault: str | None) -> None:
        loan = self._loans.pop(key)
        self._ring.free.append(loan.slot)
        if loan.frame:
            self._arrived(loan.frame, fault)

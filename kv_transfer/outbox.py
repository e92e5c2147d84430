"""Frames on their way out: packed into a slot, offered, and written once the peer lends a slot of its own."""

import itertools
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.msgpack import encode
from torch import Tensor

from kv_transfer.codec import Fence
from kv_transfer.frame import Frame
from kv_transfer.messages import Credit, Offer, Written
from kv_transfer.staging import StagingRing
from kv_transfer.transport import Transport, TransportError, Write


@dataclass(frozen=True)
class Parcel:
    frame: Frame | None
    computed: Fence  # it takes no slot before this, so slots are held only while bytes move
    pack: Callable[[Tensor], tuple[Fence, int]]  # fills a slot; gives when that is done, and the bytes to write
    sent: Callable[[int, float], None]  # bytes, seconds
    failed: Callable[[str], None]


@dataclass
class _Flight:
    parcel: Parcel
    peer: str
    slot: int
    packed: Fence
    size: int
    deadline: float
    since: float = 0.0  # when its write began
    peer_offset: int | None = None
    write: Write | None = None


class Outbox:
    def __init__(self, transport: Transport, ring: StagingRing, timeout: float) -> None:
        self._transport, self._ring, self._timeout = transport, ring, timeout
        self._window = len(ring.slots) // 2  # so that one stalled peer cannot hold a whole ring, on either side
        self._queues: dict[str, deque[Parcel]] = defaultdict(deque)
        self._flights: dict[int, _Flight] = {}
        self._serials = itertools.count()

    @property
    def busy(self) -> bool:
        return bool(self._flights) or any(self._queues.values())

    def post(self, peer: str, parcel: Parcel) -> None:
        self._queues[peer].append(parcel)

    def cancel(self, handoff: int) -> None:
        """Frames already offered still land, which gives the peer its slots back."""
        for queue in self._queues.values():
            for parcel in [parcel for parcel in queue if parcel.frame and parcel.frame.handoff == handoff]:
                queue.remove(parcel)

    def drop(self, peer: str, reason: str) -> None:
        lost = [self._land(serial) for serial, flight in list(self._flights.items()) if flight.peer == peer]
        for parcel in [flight.parcel for flight in lost] + list(self._queues.pop(peer, ())):
            parcel.failed(reason)

    def on_credit(self, peer: str, credit: Credit, slot_bytes: int) -> None:
        if (flight := self._flights.get(credit.serial)) and flight.peer == peer:
            flight.peer_offset = credit.slot * slot_bytes

    def advance(self) -> None:
        for peer in list(self._queues):
            try:
                self._advance(peer)
            except TransportError as error:
                self.drop(peer, str(error))

    def _advance(self, peer: str) -> None:
        flights = {serial: flight for serial, flight in self._flights.items() if flight.peer == peer}
        for serial, flight in flights.items():
            if flight.write is None and flight.peer_offset is not None and flight.packed.query():
                flight.since = time.monotonic()
                offset, notice = flight.slot * self._ring.slot_bytes, encode(Written(serial))
                flight.write = self._transport.write(peer, offset, flight.peer_offset, flight.size, notice)
            if flight.write and flight.write.done():
                now = time.monotonic()
                self._land(serial).parcel.sent(flight.size, now - flight.since)
                for later in (each for number, each in flights.items() if number > serial):
                    later.deadline = now + self._timeout  # a frame may wait behind earlier ones, but no others
            elif time.monotonic() > flight.deadline:
                raise TransportError(f"the peer took no frame for {self._timeout:g} s")
        queue, room = self._queues[peer], self._window - sum(serial in self._flights for serial in flights)
        for _ in range(min(len(queue), room, len(self._ring.free))):
            if not queue[0].computed.query():
                break
            parcel, slot, serial = queue.popleft(), self._ring.free.pop(), next(self._serials)
            packed, size = parcel.pack(self._ring.slots[slot])
            self._flights[serial] = _Flight(parcel, peer, slot, packed, size, time.monotonic() + self._timeout)
            self._transport.notify(peer, encode(Offer(serial, parcel.frame)))

    def _land(self, serial: int) -> _Flight:
        flight = self._flights.pop(serial)
        if flight.write:
            flight.write.close()
        self._ring.free.append(flight.slot)
        return flight

"""Moves single frames between two staging rings.

The sender packs a frame into a slot of its own and sends an Offer. The receiver answers with a Credit for one of its
slots. The sender writes the frame there, with a Written attached. The receiver unpacks it and frees the slot.
"""

import itertools
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from torch import Tensor

from kv_transfer.codec import DeviceEvent
from kv_transfer.messages import Credit, Frame, Offer, Written
from kv_transfer.paths import RingConnection
from kv_transfer.transport import TransportError, Write

EARLY_SECONDS = 5.0  # how long an offer waits for its hand-off to be opened


@dataclass(frozen=True)
class OutgoingFrame:
    frame: Frame | None  # None for a link's probe
    computed: DeviceEvent  # it is offered only after this, so a receiver's slot is never held during compute
    pack: Callable[[Tensor], tuple[DeviceEvent, int]]  # fills a slot; returns a completion event and the bytes used
    on_sent: Callable[[int, float], None]  # called with the bytes and the seconds of the write
    on_failed: Callable[[str], None]


@dataclass
class _PackedFrame:
    outgoing: OutgoingFrame
    remote: RingConnection
    slot: int
    ready: DeviceEvent
    num_bytes: int
    deadline: float | None = None  # set by the Offer
    remote_slot: int | None = None  # set by the Credit
    write: Write | None = None
    write_started: float = 0.0


class SendQueue:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._queued: dict[RingConnection, deque[OutgoingFrame]] = defaultdict(deque)
        self._packed: dict[int, _PackedFrame] = {}  # by serial
        self._serials = itertools.count()

    @property
    def busy(self) -> bool:
        return bool(self._packed) or any(self._queued.values())

    def put(self, remote: RingConnection, outgoing: OutgoingFrame) -> None:
        self._queued[remote].append(outgoing)

    def cancel(self, handoff: int) -> None:
        """Drops a hand-off's queued frames. Those already packed are still written, which frees the remote slots."""
        for queue in self._queued.values():
            for outgoing in list(queue):
                if outgoing.frame and outgoing.frame.handoff == handoff:
                    queue.remove(outgoing)

    def drop_remote(self, remote: RingConnection, reason: str) -> None:
        """Fails every frame for this remote."""
        lost = [self._retire(serial).outgoing for serial in self._serials_for(remote)]
        lost += self._queued.pop(remote, ())
        for outgoing in lost:
            outgoing.on_failed(reason)

    def on_credit(self, remote: RingConnection, credit: Credit) -> None:
        packed = self._packed.get(credit.serial)
        if packed and packed.remote == remote:
            packed.remote_slot = credit.slot

    def advance(self) -> None:
        for remote in list(self._queued):
            try:
                self._advance_writes(remote)
                self._pack_frames(remote)
                self._offer_frames(remote)
            except TransportError as error:
                self.drop_remote(remote, str(error))

    def _advance_writes(self, remote: RingConnection) -> None:
        serials = self._serials_for(remote)
        for index, serial in enumerate(serials):
            packed = self._packed[serial]
            if packed.write is None and packed.remote_slot is not None and packed.ready.query():
                packed.write_started = time.monotonic()
                packed.write = remote.write(packed.slot, packed.remote_slot, packed.num_bytes, Written(serial))
            if packed.write and packed.write.done():
                now = time.monotonic()
                self._retire(serial)
                packed.outgoing.on_sent(packed.num_bytes, now - packed.write_started)
                for later in serials[index + 1 :]:  # time spent behind earlier frames does not count against these
                    if self._packed[later].deadline:
                        self._packed[later].deadline = now + self._timeout
            elif packed.deadline and time.monotonic() > packed.deadline:
                raise TransportError(f"the peer accepted no frame for {self._timeout:g} s")

    def _pack_frames(self, remote: RingConnection) -> None:
        queue = self._queued[remote]
        ring = remote.path.ring
        window = len(ring.slots) // 2  # so that one stalled remote cannot hold a whole ring, on either side
        while queue and ring.free and len(self._serials_for(remote)) < window:
            # If the ring is idle, launch the pack early, so that it starts as soon as the KV has been computed.
            if self._packed and not queue[0].computed.query():
                break
            outgoing = queue.popleft()
            slot = ring.free.pop()
            ready, num_bytes = outgoing.pack(ring.slots[slot])
            self._packed[next(self._serials)] = _PackedFrame(outgoing, remote, slot, ready, num_bytes)

    def _offer_frames(self, remote: RingConnection) -> None:
        for serial in self._serials_for(remote):
            packed = self._packed[serial]
            if packed.deadline is None and packed.outgoing.computed.query():
                packed.deadline = time.monotonic() + self._timeout
                remote.notify(Offer(serial, packed.outgoing.frame))

    def _serials_for(self, remote: RingConnection) -> list[int]:
        return [serial for serial, packed in self._packed.items() if packed.remote == remote]

    def _retire(self, serial: int) -> _PackedFrame:
        packed = self._packed.pop(serial)
        if packed.write:
            packed.write.close()
        packed.remote.path.ring.free.append(packed.slot)
        return packed


@dataclass
class _CreditedFrame:
    frame: Frame | None
    slot: int
    deadline: float
    unpacked: DeviceEvent | None = None  # set once it has been written


@dataclass
class ReceiveQueue:
    timeout: float
    unpack: Callable[[Frame, Tensor, Tensor], DeviceEvent | None]  # (frame, slot, corrupt flag); returns None to drop
    on_done: Callable[[Frame, str | None], None]  # called with the error, if there is one
    is_known: Callable[[int], bool]  # whether this rank has a hand-off's Receive, which may arrive after its frames

    def __post_init__(self) -> None:
        self._offers: list[tuple[RingConnection, Offer, float]] = []  # waiting for a slot, with arrival times
        self._credited: dict[tuple[RingConnection, int], _CreditedFrame] = {}  # by remote and serial
        self.last_arrival: dict[str, float] = defaultdict(float)  # by peer

    @property
    def busy(self) -> bool:
        return bool(self._credited or self._offers)

    def on_offer(self, remote: RingConnection, offer: Offer) -> None:
        self._offers.append((remote, offer, time.monotonic()))

    def on_written(self, remote: RingConnection, written: Written) -> None:
        key = (remote, written.serial)
        credited = self._credited.get(key)
        if credited is None or credited.unpacked is not None:
            return
        now = time.monotonic()
        self.last_arrival[remote.peer] = now
        for (sender, serial), later in self._credited.items():
            if sender == remote and serial > written.serial:  # time spent behind earlier frames does not count
                later.deadline = now + self.timeout
        ring = remote.path.ring
        if credited.frame:
            corrupt = ring.corrupt[credited.slot].zero_()
            credited.unpacked = self.unpack(credited.frame, ring.slots[credited.slot], corrupt)
        if credited.unpacked is None:
            del self._credited[key]
            ring.free.append(credited.slot)

    def drop_remote(self, remote: RingConnection, reason: str) -> None:
        """Fails every frame that this remote has not written yet."""
        self._offers = [waiting for waiting in self._offers if waiting[0] != remote]
        self.last_arrival.pop(remote.peer, None)
        for (sender, serial), credited in list(self._credited.items()):
            if sender == remote and credited.unpacked is None:
                self._retire(remote, serial, reason)

    def advance(self) -> None:
        now = time.monotonic()
        for (remote, serial), credited in list(self._credited.items()):
            if credited.unpacked is None:
                if now > credited.deadline:
                    self._retire(remote, serial, f"a frame was announced but did not arrive within {self.timeout:g} s")
            elif credited.unpacked.query():
                corrupt = remote.path.ring.corrupt[credited.slot][0]
                self._retire(remote, serial, "a frame failed its checksum" if corrupt else None)
        offers, self._offers = self._offers, []
        for remote, offer, arrived in offers:
            free = remote.path.ring.free
            is_early = offer.frame and not self.is_known(offer.frame.handoff) and now - arrived < EARLY_SECONDS
            if not free or is_early:
                self._offers.append((remote, offer, arrived))
                continue
            with suppress(TransportError):  # the sender will time out
                remote.notify(Credit(offer.serial, free[-1]))
                self._credited[remote, offer.serial] = _CreditedFrame(offer.frame, free.pop(), now + self.timeout)

    def _retire(self, remote: RingConnection, serial: int, error: str | None) -> None:
        credited = self._credited.pop((remote, serial))
        remote.path.ring.free.append(credited.slot)
        if credited.frame:
            self.on_done(credited.frame, error)

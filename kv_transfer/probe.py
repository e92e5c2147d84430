"""Times a link with full frames, which also pays for first contact before any request does."""

from collections.abc import Callable
from functools import partial

from kv_transfer.codec import Passed
from kv_transfer.messages import Event, LinkReady
from kv_transfer.outbox import Outbox, Parcel
from kv_transfer.sender import Lane

ROUNDS = 3


class LinkProbe:
    """Sends one frame at a time, and reports the slowest lane's best rate."""

    def __init__(self, peer: str, lanes: list[Lane], outbox: Outbox, emit: Callable[[Event], None]) -> None:
        self._peer, self._outbox, self._emit = peer, outbox, emit
        self._todo = lanes * ROUNDS
        self._lanes = lanes

    def send_next(self) -> None:
        if not self._todo:
            self._emit(LinkReady(self._peer, min((lane.bytes_per_second for lane in self._lanes), default=None)))
            return
        lane = self._todo.pop()
        parcel = Parcel(None, Passed(), lambda _: (Passed(), lane.frame_bytes), partial(self._sent, lane), self._failed)
        self._outbox.post(lane.peer, parcel)

    def _sent(self, lane: Lane, size: int, seconds: float) -> None:
        lane.bytes_per_second = max(lane.bytes_per_second, size / seconds)
        self.send_next()

    def _failed(self, reason: str) -> None:
        self._emit(LinkReady(self._peer, error=reason))

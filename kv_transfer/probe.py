"""Times a link with full frames, which also pays for first contact before any request does."""

from collections.abc import Callable
from functools import partial

from kv_transfer.codec import Passed
from kv_transfer.messages import Event, LinkReady
from kv_transfer.outbox import Outbox, Parcel
from kv_transfer.sender import Lane

ROUNDS = 4


class LinkProbe:
    """Sends one frame at a time, and reports the slowest lane's best rate."""

    def __init__(self, peer: str, lanes: list[Lane], outbox: Outbox, emit: Callable[[Event], None]) -> None:
        self._peer, self._outbox, self._emit = peer, outbox, emit
        self._todo = lanes * ROUNDS
        self._best = dict.fromkeys(lanes, 0.0)

    def send_next(self) -> None:
        if not self._todo:
            self._emit(LinkReady(self._peer, min(self._best.values(), default=None)))
            return
        lane = self._todo.pop()
        parcel = Parcel(None, lambda _: (Passed(), lane.frame_bytes), partial(self._sent, lane), self._failed)
        self._outbox.post(lane.peer, parcel)

    def _sent(self, lane: Lane, size: int, seconds: float) -> None:
        self._best[lane] = max(self._best[lane], size / seconds)
        self.send_next()

    def _failed(self, reason: str) -> None:
        self._emit(LinkReady(self._peer, error=reason))

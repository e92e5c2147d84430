"""Times a link, which also pays for first contact before any request does."""

from collections.abc import Callable
from functools import partial

from kv_transfer.codec import Passed
from kv_transfer.messages import Event, LinkReady
from kv_transfer.outbox import Outbox, Parcel
from kv_transfer.sender import Lane

MEBIBYTES = (2, 2, 8, 32, 128, 128)  # a fast link shows its rate only on large frames
LONG_SECONDS = 0.1  # a slow one shows it on small frames, and is spared the rest


class LinkProbe:
    """Sends one frame at a time, and reports the slowest lane's best rate."""

    def __init__(self, peer: str, lanes: list[Lane], outbox: Outbox, emit: Callable[[Event], None]) -> None:
        self._peer, self._lanes, self._outbox, self._emit = peer, lanes, outbox, emit
        self._todo = [(lane, min(size << 20, lane.frame_bytes)) for lane in lanes for size in MEBIBYTES]

    def send_next(self) -> None:
        if not self._todo:
            self._emit(LinkReady(self._peer, min((lane.bytes_per_second for lane in self._lanes), default=None)))
            return
        lane, size = self._todo.pop(0)
        parcel = Parcel(None, Passed(), lambda _: (Passed(), size), partial(self._sent, lane), self._failed)
        self._outbox.post(lane.peer, parcel)

    def _sent(self, lane: Lane, size: int, seconds: float) -> None:
        if lane.bytes_per_second and seconds > LONG_SECONDS:  # and it was not first contact
            self._todo = [each for each in self._todo if each[0] is not lane]
        lane.bytes_per_second = max(lane.bytes_per_second, size / seconds)
        self.send_next()

    def _failed(self, reason: str) -> None:
        self._emit(LinkReady(self._peer, error=reason))

"""Measures a new link's bandwidth and chooses its path. This also warms up the connection for the first request."""

import logging
import time
from collections.abc import Generator, Iterable
from operator import attrgetter
from typing import NamedTuple, TypeVar

from kv_transfer.codec import CompletedEvent
from kv_transfer.flow_control import OutgoingFrame, SendQueue
from kv_transfer.messages import HostPathOpened, OpenHostPath
from kv_transfer.paths import Paths, RingConnection
from kv_transfer.transport import TransportError

log = logging.getLogger(__name__)
PROBE_MEBIBYTES = (2, 2, 8, 32, 128, 128)  # a fast link reaches its full bandwidth only with large frames
PROBE_ENOUGH_SECONDS = 0.1  # after a frame that takes this long, the larger ones are skipped
# Below this rate, the host path is timed too. An emulated write moves about 0.3 GB/s, and host memory 2 to 3.
SLOW_BYTES_PER_SECOND = {"cuda": 2e9, "cpu": 0.0}
BANDWIDTH = attrgetter("bytes_per_second")

T = TypeVar("T")
Polled = Generator[None, None, T]  # yields whenever it must wait for the connector's next poll


class TimedConnection(NamedTuple):
    connection: RingConnection
    bytes_per_second: float


class LinkProbe:
    """The sending side of one link, until it is ready."""

    def __init__(self, connections: Iterable[RingConnection], paths: Paths, queue: SendQueue, timeout: float) -> None:
        """`connections` are the direct ones, to each rank that this one sends to."""
        self.chosen: dict[RingConnection, TimedConnection] = {}  # by direct connection
        self._paths = paths
        self._queue = queue
        self._timeout = timeout
        self._answers: dict[RingConnection, HostPathOpened] = {}
        self._steps = self._choose_paths(connections)

    def advance(self) -> bool:
        """Returns whether it has finished. Raises TransportError if a direct connection fails."""
        return next(self._steps, True) is True

    def on_host_path_opened(self, direct: RingConnection, answer: HostPathOpened) -> None:
        self._answers[direct] = answer

    def _choose_paths(self, connections: Iterable[RingConnection]) -> Polled[None]:
        for direct in connections:
            self.chosen[direct] = yield from self._choose_path(direct)

    def _choose_path(self, direct: RingConnection) -> Polled[TimedConnection]:
        timed = yield from self._time(direct)
        slow = SLOW_BYTES_PER_SECOND[self._paths.device.type]
        if timed.bytes_per_second < slow:  # measure again, in case the first result was a brief stall
            timed = max(timed, (yield from self._time(direct)), key=BANDWIDTH)
        if timed.bytes_per_second < slow:
            try:
                through_host = yield from self._connect_through_host(direct)
                timed = max(timed, (yield from self._time(through_host)), key=BANDWIDTH)
            except (TransportError, MemoryError) as error:
                log.warning("a slow link cannot be staged in host memory: %s", error)
        return timed

    def _connect_through_host(self, direct: RingConnection) -> Polled[RingConnection]:
        direct.notify(OpenHostPath(self._paths.open("host").metadata()))
        deadline = time.monotonic() + self._timeout
        while direct not in self._answers:
            if time.monotonic() > deadline:
                raise TransportError(f"the peer did not answer in {self._timeout:g} s")
            yield
        answer = self._answers[direct]
        if answer.ring is None:
            raise TransportError(f"the peer could not open a host path: {answer.error}")
        return self._paths.connect(direct.peer, "host", answer.ring)

    def _time(self, connection: RingConnection) -> Polled[TimedConnection]:
        """The best rate of several frames, sent one at a time."""
        best = 0.0
        for mebibytes in PROBE_MEBIBYTES:
            is_first_contact = not best
            size = min(mebibytes << 20, connection.frame_bytes)
            seconds = yield from self._send(connection, size)
            best = max(best, size / seconds)
            if seconds > PROBE_ENOUGH_SECONDS and not is_first_contact:
                break
        return TimedConnection(connection, best)

    def _send(self, connection: RingConnection, size: int) -> Polled[float]:
        """Writes `size` arbitrary bytes. Returns the seconds that the write took."""
        durations: list[float] = []
        errors: list[str] = []
        outgoing = OutgoingFrame(
            frame=None,
            computed=CompletedEvent(),
            pack=lambda _slot: (CompletedEvent(), size),
            on_sent=lambda _size, seconds: durations.append(seconds),
            on_failed=errors.append,
        )
        self._queue.put(connection, outgoing)
        while not durations:
            if errors:
                raise TransportError(errors[0])
            yield
        return durations[0]

"""An engine's KV links. A link is a connection between two leaders, and a NIXL path between their ranks.

The sender opens a link when a request needs it, or when a router asks for it in advance:

1. The sender calls the receiver, and sends LinkRequest.
2. The receiver's ranks connect to the sender's, and it answers LinkAccepted.
3. The sender's ranks connect and measure the bandwidth, and it sends LinkTimed.

Each engine opens one link at a time, so that each is measured alone. A link is known by the name of its connection,
which is never used again. So a late event about an earlier link to the same peer has no effect.

`Stage` is what one end is doing. `LinkStatus.state` is what the sender tells the routers:

    opening -> up <-> suspect -> retrying -> down       retrying and down become up once a test hand-off has passed
"""

import itertools
import logging
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Generic, TypeVar

from msgspec.structs import replace

from disagg import protocol
from disagg.prompt import TOKEN_BYTES, Prompt
from disagg.protocol import AddRequest, EngineInfo, LinkStatus, Peer, PeerMessage, retry_delay
from disagg.scheduler.scheduler import Scheduler
from kv_transfer.messages import Link, LinkReady, TransferFailed, Unlink

log = logging.getLogger(__name__)

OPEN_SECONDS = 60.0  # a rank may first compile its packing kernels, and then waits 20 s for a silent peer
# When a connection closes, its hand-offs fail only after this delay. If the peer has crashed, the router must see that
# first, or its quarantine would miss the request that caused the crash.
LOST_SECONDS = 1.0
GRACE_SECONDS = 5.0  # from retrying to down; the router holds requests meanwhile, as the peer may be restarting
FORGET_SECONDS = 600.0  # a link that is down for this long is dropped, as its peer may never return
CONNECTION_LOST = "the connection between the engines failed"


def _test_request(handoff: int) -> AddRequest:
    """The request of a test hand-off, which checks a link without risking a client's request."""
    params = protocol.SamplingParams(max_tokens=2)
    prompt = Prompt(bytes(2 * TOKEN_BYTES), cache_salt=str(handoff))  # a new salt, so that no prefix cache is hit
    return AddRequest(handoff, "link-test", prompt, len(prompt), params, is_retry=True)


class Stage(Enum):
    QUEUED = auto()  # waiting for other links to finish opening
    WAITING = auto()  # for the other side's LinkAccepted or LinkTimed
    CONNECTING = auto()  # this engine's ranks are setting up
    OPEN = auto()
    TESTING = auto()  # open, and a test hand-off is under way
    LOST = auto()  # its connection has closed
    BACKING_OFF = auto()  # disconnected, until it is retried


@dataclass(eq=False)
class _Link:
    name: str = ""
    stage: Stage = Stage.QUEUED
    deadline: float = math.inf  # for leaving the current stage
    answers: list[LinkReady] = field(default_factory=list)  # from the ranks that have connected so far


LinkT = TypeVar("LinkT", bound=_Link)


class _Links(ABC, Generic[LinkT]):
    """What the two ends of a link have in common."""

    def __init__(self, scheduler: Scheduler, info: EngineInfo) -> None:
        self._scheduler = scheduler
        self._outbox = scheduler.outbox
        self.info = info
        self.by_name: dict[str, LinkT] = {}
        self._by_peer: dict[str, LinkT] = {}  # by the peer's key
        self._queue: list[LinkT] = []  # links to open, in order; the first is being opened
        self.next_deadline = math.inf  # `advance` has nothing to do before then

    @abstractmethod
    def _start_opening(self, link: LinkT, now: float) -> None: ...

    @abstractmethod
    def _on_ranks_connected(self, link: LinkT, answer: LinkReady, now: float) -> None: ...

    @abstractmethod
    def _on_deadline(self, link: LinkT, now: float) -> None: ...

    def advance(self, now: float) -> None:
        if now < self.next_deadline:
            return
        for link in list(self._by_peer.values()):
            if now >= link.deadline:
                self._on_deadline(link, now)
        self.next_deadline = min((link.deadline for link in self._by_peer.values()), default=math.inf)

    def on_connection_lost(self, name: str, now: float) -> None:
        link = self.by_name.get(name)
        if link and link.stage is not Stage.LOST:
            self._enter(link, Stage.LOST, now + LOST_SECONDS)
            self._leave_queue(link, now)

    def on_rank_connected(self, answer: LinkReady, now: float) -> None:
        """Once every rank has answered, the link takes the worst answer: an error, or else the lowest bandwidth."""
        link = self.by_name.get(answer.peer)
        if link and link.stage is Stage.CONNECTING:
            link.answers.append(answer)
            if len(link.answers) == self._scheduler.settings.engine_ranks:
                worst = min(link.answers, key=lambda each: (not each.error, each.bytes_per_second or math.inf))
                self._on_ranks_connected(link, worst, now)

    def _enter(self, link: LinkT, stage: Stage, deadline: float = math.inf) -> None:
        link.stage, link.deadline = stage, deadline
        self.next_deadline = min(self.next_deadline, deadline)

    def _join_queue(self, link: LinkT, now: float) -> None:
        self._enter(link, Stage.QUEUED)
        link.answers.clear()
        self._queue.append(link)
        if len(self._queue) == 1:
            self._start_opening(link, now)

    def _leave_queue(self, link: LinkT, now: float) -> None:
        if link in self._queue:
            was_first = link is self._queue[0]
            self._queue.remove(link)
            if was_first and self._queue:
                self._start_opening(self._queue[0], now)

    def _disconnect(self, link: LinkT, reason: str, now: float) -> None:
        """Closes the link and fails its transfers, so that their routers retry them elsewhere."""
        self._leave_queue(link, now)
        if self.by_name.pop(link.name, None):
            self._scheduler.abort_all(link.name)
            self._scheduler.handoffs.fail_all(link.name, reason)
            self._scheduler.fetches.fail_all(link.name, reason)
            self._scheduler.exports.cancel_all(link.name)
            self._outbox.to_connectors.append(Unlink(link.name))
            self._outbox.to_close.append(link.name)


@dataclass(eq=False, kw_only=True)
class _OutgoingLink(_Link):
    peer: Peer
    status: LinkStatus
    waiting: dict[int, tuple[AddRequest, str]] = field(default_factory=dict)  # with their routers, until it opens
    num_failures: int = 0  # consecutive failures since a client's hand-off last succeeded
    down_since: float | None = None
    test: int | None = None  # the id of the test hand-off


class OutgoingLinks(_Links[_OutgoingLink]):
    """The links over which this engine sends KV.

    A failed hand-off makes a link suspect, and a test hand-off follows. If that fails too, or the engines cannot
    connect, the link is down until it has been opened afresh and has passed the test.
    """

    def __init__(self, scheduler: Scheduler, info: EngineInfo) -> None:
        super().__init__(scheduler, info)
        self.changes: list[LinkStatus] = []  # status changes that the routers have yet to be sent
        self.has_routers = False
        self._serials = itertools.count()

    @property
    def statuses(self) -> list[LinkStatus]:
        return [link.status for link in self._by_peer.values()]

    def open(self, peer: Peer, now: float) -> _OutgoingLink:
        if peer.key not in self._by_peer:
            link = self._by_peer[peer.key] = _OutgoingLink(peer=peer, status=LinkStatus(peer.key, "opening"))
            self.changes.append(link.status)
            self._join_queue(link, now)
        return self._by_peer[peer.key]

    def close(self, receiver: str, now: float) -> None:
        if link := self._by_peer.get(receiver):
            self._forget(link, now)

    def add_request(self, request: AddRequest, router: str, now: float) -> None:
        """The scheduler gets the request once its link is open, as the link decides how its KV is cut into frames."""
        assert request.send_to
        link = self.open(request.send_to, now)
        if link.down_since is not None:
            self._outbox.send(router, TransferFailed(request.id, link.status.error or CONNECTION_LOST))
        elif link.stage in (Stage.OPEN, Stage.TESTING):
            self._scheduler.add_request(request, router, link.name)
        else:
            link.waiting[request.id] = request, router

    def abort(self, request_id: int) -> None:
        for link in self._by_peer.values():
            link.waiting.pop(request_id, None)

    def abort_all(self, router: str) -> None:
        for link in self._by_peer.values():
            link.waiting = {id: waiting for id, waiting in link.waiting.items() if waiting[1] != router}

    def revoke_all(self, now: float) -> None:
        """Ends all work on the links, as the engine is being suspended. Only one under test is closed."""
        for link in self._by_peer.values():
            for request, router in link.waiting.values():
                self._outbox.send(router, protocol.ReservationRevoked(request.id))
            link.waiting.clear()
            if link.stage is Stage.TESTING:
                self._fail(link, link.status.error or CONNECTION_LOST, now)

    def on_message(self, name: str, message: PeerMessage, now: float) -> None:
        link = self.by_name[name]
        match message:
            case protocol.LinkAccepted(error=str(error)):
                self._fail(link, error, now)
            case protocol.LinkAccepted() if link.stage is Stage.WAITING:
                self._enter(link, Stage.CONNECTING, link.deadline)
                self._outbox.to_connectors.append(Link(name, message.ranks, sending=True))
            case protocol.StartTransfer():
                self._scheduler.handoffs.on_start_transfer(message)
                self._scheduler.exports.on_start_transfer(message)
            case protocol.PrefixRequest():
                self._scheduler.exports.on_request(message, name, now, num_growing=len(self._scheduler.running))
            case protocol.Abort():
                self._scheduler.exports.cancel(message.id)
            case protocol.KVReceived(id=handoff) if handoff == link.test:
                self._mark_up(link)
            case protocol.KVReceived() if link.stage is Stage.OPEN:
                link.num_failures = 0
                self._mark_up(link)
            case protocol.ReservationRevoked(id=handoff) if handoff == link.test:  # that says nothing about the link
                self._scheduler.abort(handoff)
                self._start_test(link)
            case TransferFailed():
                self.on_transfer_failed(name, message, now)

    def on_transfer_failed(self, name: str, failure: TransferFailed, now: float) -> None:
        """A hand-off has failed, in this engine's ranks or in the receiver's."""
        link = self.by_name.get(name)
        if link and link.stage is Stage.TESTING and failure.id == link.test:
            self._fail(link, failure.reason, now)
        elif link and link.stage is Stage.OPEN and link.status.state == "up":
            # Back off exponentially if a link passes its tests but fails real requests.
            link.num_failures += 1
            self._enter(link, Stage.OPEN, now + retry_delay(link.num_failures))
            self._report(link, state="suspect", error=failure.reason)

    def advance(self, now: float) -> None:
        if now >= self.next_deadline:
            super().advance(now)
            for link in self._by_peer.values():
                if link.down_since is not None and link.status.state == "retrying":
                    if now >= link.down_since + GRACE_SECONDS:
                        self._report(link, state="down")
                    else:
                        self.next_deadline = min(self.next_deadline, link.down_since + GRACE_SECONDS)

    def _start_opening(self, link: _OutgoingLink, now: float) -> None:
        link.name = f"to-{next(self._serials)}"
        self.by_name[link.name] = link
        self._enter(link, Stage.WAITING, now + OPEN_SECONDS)
        self._outbox.to_call.append((link.name, link.peer.address))
        self._outbox.send(link.name, protocol.LinkRequest(self.info.key, link.peer.key, self.info.ranks))

    def _on_ranks_connected(self, link: _OutgoingLink, answer: LinkReady, now: float) -> None:
        if answer.error:
            self._fail(link, answer.error, now)
            return
        self._outbox.send(link.name, protocol.LinkTimed())
        self._leave_queue(link, now)
        had_opened = link.status.has_opened
        link.status = replace(link.status, has_opened=True, bytes_per_second=answer.bytes_per_second, path=answer.path)
        if had_opened:
            self._start_test(link)
        else:
            self._mark_up(link)

    def _on_deadline(self, link: _OutgoingLink, now: float) -> None:
        if link.status.error and not self.has_routers:  # a role change may be waiting for the engine to be idle
            self._forget(link, now)
        elif link.stage is Stage.OPEN:  # the backoff of a suspect link has ended
            self._start_test(link)
        elif link.stage is Stage.LOST and link.status.state in ("up", "suspect"):  # its peer has stopped or died
            self._forget(link, now)
        elif link.stage is Stage.LOST:
            self._fail(link, CONNECTION_LOST, now)
        elif link.stage is not Stage.BACKING_OFF:
            self._fail(link, f"the other engine did not answer within {OPEN_SECONDS:g} s", now)
        elif link.down_since is not None and now - link.down_since >= FORGET_SECONDS:
            self._forget(link, now)
        else:
            self._join_queue(link, now)

    def _start_test(self, link: _OutgoingLink) -> None:
        """Starts a test hand-off. The receiver acts as the router: on Scheduled, it adds its own sequence."""
        # The id is unique to this engine and this test, and negative, unlike those that routers give.
        serial = next(self._serials) % (1 << 14)
        link.test = ~(serial << 48 | int(self.info.key, 16))
        self._enter(link, Stage.TESTING)
        self._scheduler.add_request(replace(_test_request(link.test), send_to=link.peer), link.name, link.name)

    def _mark_up(self, link: _OutgoingLink) -> None:
        link.test = link.down_since = None
        self._enter(link, Stage.OPEN)
        self._report(link, state="up", error=None)
        for request, router in link.waiting.values():
            self._scheduler.add_request(request, router, link.name)
        link.waiting.clear()

    def _fail(self, link: _OutgoingLink, error: str, now: float) -> None:
        if link.down_since is None:
            log.warning("cannot send KV to %s:%d: %s", *link.peer.address, error)
            link.down_since = now
            self.next_deadline = min(self.next_deadline, now + GRACE_SECONDS)
        link.num_failures += 1
        self._report(link, state="down" if link.status.state == "down" else "retrying", error=error)
        self._disconnect(link, error, now)
        self._enter(link, Stage.BACKING_OFF, now + retry_delay(link.num_failures))

    def _forget(self, link: _OutgoingLink, now: float) -> None:
        self._report(link, state="closed")
        self._disconnect(link, CONNECTION_LOST, now)
        del self._by_peer[link.peer.key]

    def _disconnect(self, link: _OutgoingLink, reason: str, now: float) -> None:
        super()._disconnect(link, reason, now)
        for request, router in link.waiting.values():
            self._outbox.send(router, TransferFailed(request.id, reason))
        link.waiting.clear()
        link.test = None

    def _report(self, link: _OutgoingLink, **changes: object) -> None:
        status = replace(link.status, **changes)
        if status != link.status:
            link.status = status
            self.changes.append(status)


@dataclass(eq=False, kw_only=True)
class _IncomingLink(_Link):
    request: protocol.LinkRequest


class IncomingLinks(_Links[_IncomingLink]):
    """The links over which this engine receives KV. Their senders track their health, and retry them."""

    def add_request(self, request: AddRequest, router: str) -> None:
        """A router sends this only after prefill has scheduled the request, so the link should already be open."""
        link = self._by_peer.get(request.receive_from or "")
        if link and link.stage is not Stage.QUEUED:
            self._scheduler.add_request(request, router, link.name)
        else:
            self._outbox.send(router, TransferFailed(request.id, CONNECTION_LOST))

    def on_request(self, name: str, request: protocol.LinkRequest, now: float) -> None:
        if request.receiver != self.info.key:
            self._outbox.send(name, protocol.LinkAccepted(error="the other engine has restarted"))
            return
        if earlier := self._by_peer.get(request.sender):
            self._on_deadline(earlier, now)  # the sender has given up on it
        link = self.by_name[name] = self._by_peer[request.sender] = _IncomingLink(name, request=request)
        self._join_queue(link, now)

    def on_message(self, name: str, message: PeerMessage, now: float) -> None:
        link = self.by_name[name]
        match message:
            case protocol.LinkTimed() if link.stage is Stage.WAITING:
                self._enter(link, Stage.OPEN)
                self._leave_queue(link, now)
                self._scheduler.fetches.links[link.request.sender] = name
            case protocol.FirstToken():
                self._scheduler.handoffs.on_first_token(message)
            case protocol.PrefixOffer():
                self._scheduler.fetches.on_offer(message)
            case TransferFailed():
                self._scheduler.fetches.on_source_failed(message)
            # These are the outputs of the sender's sequence in a test hand-off.
            case protocol.Scheduled():
                request = replace(_test_request(message.id), receive_from=link.request.sender)
                self._scheduler.add_request(request, name, name)
            case protocol.TokenOutput(finish_reason=str(reason)):
                self._outbox.send(name, TransferFailed(message.id, f"the test hand-off ended with {reason}"))

    def _start_opening(self, link: _IncomingLink, now: float) -> None:
        self._enter(link, Stage.CONNECTING, now + OPEN_SECONDS)
        self._outbox.to_connectors.append(Link(link.name, link.request.ranks, sending=False))

    def _on_ranks_connected(self, link: _IncomingLink, answer: LinkReady, now: float) -> None:
        self._enter(link, Stage.WAITING, link.deadline)
        self._outbox.send(link.name, protocol.LinkAccepted(self.info.ranks, answer.error))

    def _on_deadline(self, link: _IncomingLink, now: float) -> None:
        self._disconnect(link, CONNECTION_LOST, now)
        del self._by_peer[link.request.sender]
        self._scheduler.fetches.links.pop(link.request.sender, None)

"""The loop of a TP group's first rank: it serves the router, schedules, and leads the other ranks.

One thread does everything. Sockets and transfers are served between layers too, so KV streams during a step.
"""

import logging
from collections import defaultdict, deque
from collections.abc import Callable
from copy import copy
from typing import Any

from msgspec.structs import replace

from disagg.engine.lockstep import Lockstep
from disagg.engine.rank import Rank
from disagg.engine.results import PendingResult
from disagg.engine.scheduler import Scheduler
from disagg.engine.step import Release, StepPlan
from disagg.protocol import Abort, Hello, Link, Order, Resume, Stats, Submit, Unlink, Want
from disagg.wire import Channel, Listener, wait
from kv_transfer.messages import Event, LinkReady, TransferDone, TransferFailed

log = logging.getLogger(__name__)
STEPS_IN_FLIGHT = 2  # the next step is planned and queued while the GPU runs this one


class Leader:
    def __init__(
        self,
        rank: Rank,
        scheduler: Scheduler,
        hello: Hello,
        listener: Listener,
        followers: list[Channel[Event]],
        lockstep: Lockstep | None,
        beat: Callable[[], None],
    ) -> None:
        self._rank, self._scheduler, self._hello, self._listener = rank, scheduler, hello, listener
        self._followers, self._lockstep, self._beat = followers, lockstep, beat
        self._router: Channel[Order] | None = None
        self._planned: StepPlan | None = None
        self._launched: deque[tuple[StepPlan, PendingResult]] = deque()
        self._sizes: dict[int, list[int]] = defaultdict(list)  # of the ranks that have finished each hand-off
        self._links: dict[str, list[LinkReady]] = {}  # the ranks' answers so far
        self._stats = Stats()

    def run(self) -> None:
        try:
            self._loop()
        finally:
            self._forget_router()

    def _loop(self) -> None:
        while True:
            self._serve()
            if len(self._launched) < STEPS_IN_FLIGHT and (plan := self._next_plan()):
                self._flush()
                for follower in self._followers:
                    follower.send([plan])
                self._launched.append((plan, self._rank.launch(plan, self._serve)))
            else:
                self._flush()
                channels: list[Channel[Any]] = [*self._followers, *(self._lockstep.peers if self._lockstep else ())]
                wait([*channels, *filter(None, [self._router])], self._rank.patience(bool(self._launched)))

    def _next_plan(self) -> StepPlan | None:
        if self._lockstep is None:
            return self._scheduler.schedule()
        self._planned = self._planned or self._scheduler.schedule() or (StepPlan(()) if self._lockstep.called else None)
        if plan := self._planned and self._lockstep.agree(self._planned):
            self._planned = None
        return plan

    def _serve(self) -> None:
        if not self._launched:  # a step that never ends must not look alive
            self._beat()
        while self._launched and self._launched[0][1].done.query():
            plan, result = self._launched.popleft()
            self._scheduler.finish(plan, result.read())
            self._beat()
        for order in self._orders():
            self._obey(order)
        self._scheduler.reserve()
        self._flush()
        if events := self._rank.connector.poll() + [event for each in self._followers for event in each.receive()]:
            for event in events:
                self._note(event)
            self._flush()

    def _orders(self) -> list[Order]:
        if not self._listener.callers.empty():
            self._forget_router()
            self._router = Channel(self._listener.callers.get()[1], Order, "the router")
            self._scheduler.reports.append(self._hello)
        try:
            return self._router.receive() if self._router else []
        except ConnectionError:
            self._forget_router()
            return []

    def _obey(self, order: Order) -> None:
        match order:
            case Submit():
                job = "prefill" if order.send_to else "decode" if order.receive_from else "prefill and decode"
                log.info("request %s: %s, %d tokens", order.label, job, len(order.tokens) // 4)
                self._scheduler.submit(order)
            case Want():
                self._scheduler.want(order)
            case Resume(id, token):
                self._scheduler.resume(id, token)
            case Abort(id):
                self._scheduler.end(id)
            case Link(peer):
                self._links[peer] = []
                self._scheduler.commands.append(order)
            case Unlink(peer):
                self._links.pop(peer, None)
                self._scheduler.commands.append(order)

    def _note(self, event: Event) -> None:
        """A hand-off or a link is done when every rank's part is, and has failed when any has."""
        scheduler, ranks = self._scheduler, 1 + len(self._followers)
        match event:
            case TransferDone(id, size) if id in scheduler.sequences and not scheduler.sequences[id].ended:
                self._sizes[id].append(size)
                if len(self._sizes[id]) == ranks:
                    scheduler.transferred(id, sum(self._sizes.pop(id)))
            case TransferFailed(id, reason) if id in scheduler.sequences:
                log.warning("request %s: the KV transfer failed: %s", scheduler.sequences[id].label, reason)
                scheduler.end(id)
                scheduler.reports.append(event)
            case LinkReady(peer) if peer in self._links:
                self._links[peer].append(event)
                if len(self._links[peer]) == ranks:
                    worst = min(self._links.pop(peer), key=lambda e: (not e.error, e.bytes_per_second or float("inf")))
                    scheduler.reports.append(worst)

    def _flush(self) -> None:
        scheduler = self._scheduler
        if commands := scheduler.commands:
            scheduler.commands = []
            for follower in self._followers:
                follower.send(commands)
            for command in commands:
                self._rank.apply(command)
                if isinstance(command, Release):
                    self._sizes.pop(command.id, None)
        reports, scheduler.reports = scheduler.reports, []
        staging = self._rank.connector.ring.in_use
        stats = Stats(scheduler.pool.free, len(scheduler.running), len(scheduler.waiting), staging, scheduler.totals)
        if stats != self._stats:
            self._stats = replace(stats, totals=copy(scheduler.totals))
            reports.insert(0, stats)
        if reports and self._router:
            try:
                self._router.send(reports)
            except ConnectionError:
                self._forget_router()

    def _forget_router(self) -> None:
        """Its clients went with it, so their sequences end."""
        if self._router:
            self._router.socket.close()
        self._router, self._stats = None, Stats()
        for id in list(self._scheduler.sequences):
            self._scheduler.end(id)

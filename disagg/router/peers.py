"""Makes several routers look like one. Each publishes its state in its mailboxes (shared.py), and reads the others'.

/status and /metrics are computed only from published numbers, and a router publishes its own before it answers. So a
counter never decreases, whichever router is asked next.
"""

import asyncio
import time
from typing import Any, NoReturn, TypeVar

from msgspec import Struct

from disagg.router.admission import AdmissionControl
from disagg.router.metrics import Totals
from disagg.router.pool import EngineTotals, InstancePool, PoolLoad
from disagg.router.quarantine import AttemptSummary, SuspectList
from disagg.router.shared import Column, Mailbox, RouterTable, Topic

T = TypeVar("T")

EXCHANGE_SECONDS = 0.05  # an exchange takes about 0.5 ms in a busy router
LONE_EXCHANGE_SECONDS = 1.0  # with one router, the only reader is its replacement after a crash


class Published(Struct):
    time: float
    active_requests: int
    load: PoolLoad
    engines: EngineTotals
    metrics: Totals


class DeploymentView(Struct):
    """The sum over all routers. A dead router's counters are included, but its load is not."""

    active_requests: int
    load: PoolLoad
    engines: EngineTotals
    metrics: Totals


class Peers:
    def __init__(
        self, table: RouterTable, admission: AdmissionControl, pool: InstancePool[Any], metrics: Totals
    ) -> None:
        """Resumes the counters of the router that had this row before. Call it before the pool has any instance."""

        def mailboxes(topic: Topic, message_type: type[T]) -> list[Mailbox[T]]:
            return [Mailbox(table, index, topic, message_type) for index in range(table.num_routers)]

        self._table = table
        self._admission = admission
        self._pool = pool
        self._metrics = metrics
        self._totals = mailboxes(Topic.TOTALS, Published)
        self._attempts = mailboxes(Topic.ATTEMPTS, AttemptSummary)
        self._suspects = mailboxes(Topic.SUSPECTS, SuspectList)
        self._merged_suspects: dict[int, SuspectList] = {}  # by router

        if predecessor := self._totals[table.index].read():
            metrics.add(predecessor.metrics)
        for published in sorted(filter(None, map(Mailbox.read, self._totals)), key=lambda each: each.time):
            pool.engine_totals.catch_up(published.engines)

    def view(self) -> DeploymentView:
        self._publish_totals()
        view = DeploymentView(0, PoolLoad(), EngineTotals(), Totals())
        for index, mailbox in enumerate(self._totals):
            if published := mailbox.read():
                view.engines.catch_up(published.engines)
                view.metrics.add(published.metrics)
                if index == self._table.index or self._is_serving(index):
                    view.active_requests += published.active_requests
                    view.load.add(published.load)
        return view

    async def keep_exchanging(self) -> NoReturn:
        while True:
            await asyncio.sleep(EXCHANGE_SECONDS if self._table.num_routers > 1 else LONE_EXCHANGE_SECONDS)
            self.exchange()

    def exchange(self) -> None:
        """Publishes this router's state and reads the others'. The first call marks this router as serving."""
        self._publish_totals()
        self._table.own[Column.HEARTBEAT] = time.monotonic_ns()
        self._exchange_quarantine()
        self._admission.memory.make_room()  # another router may need memory that this one has borrowed

    def _publish_totals(self) -> None:
        pool = self._pool
        own = Published(
            time.monotonic(), self._admission.active_requests, pool.load(), pool.engine_totals, self._metrics
        )
        self._totals[self._table.index].write(own)

    def _exchange_quarantine(self) -> None:
        quarantine = self._pool.quarantine
        own = self._table.index
        for index, mailbox in enumerate(self._suspects):
            suspects = mailbox.read()
            if suspects and suspects is not self._merged_suspects.get(index):
                self._merged_suspects[index] = suspects
                quarantine.merge(suspects)
        if changed := quarantine.take_changed_suspects():
            self._suspects[own].write(changed)
            self._merged_suspects[own] = self._suspects[own].read() or changed

        # A router that is down will read our published reservations before it serves, so those count as confirmed.
        published = self._attempts[own].read() or AttemptSummary()
        absent = AttemptSummary(confirmed=set(published.reservations.values()))
        others = [
            (mailbox.read() or AttemptSummary()) if self._is_serving(index) else absent
            for index, mailbox in enumerate(self._attempts)
            if index != own
        ]
        quarantine.set_other_routers(others)
        self._attempts[own].write(quarantine.summary())

    def _is_serving(self, index: int) -> bool:
        return bool(self._table.column(Column.HEARTBEAT)[index])

"""Admission control: the limits on queued choices and on router memory, which all requests share.

Only the edges of the router use it. `http` admits a request and counts its body and its unsent response, and the back
ends count the prompts that they are given and the output that they return.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from itertools import cycle

from disagg.router import limits
from disagg.router.errors import ApiError
from disagg.router.memory import Account, MemoryBudget, out_of_memory
from disagg.router.shared import ROW_CELLS, Column, RouterTable
from disagg.router.tenants import Tenant, Tenants


class AdmissionControl:
    """Each unfinished choice takes one slot of --max-queued-requests. The slots are shared by all routers."""

    def __init__(self, num_slots: int, tenants: Tenants, table: RouterTable) -> None:
        self.table = table
        self.draining = False
        self.tickets: set[Ticket] = set()
        self.sending: set[Ticket] = set()  # all their choices have finished, but the response is still being sent
        self.memory = MemoryBudget(table)
        self._slots_by_tenant: Counter[str] = Counter()  # in this router
        self.configure(num_slots, tenants)

    def configure(self, num_slots: int, tenants: Tenants) -> None:
        self.num_slots = num_slots
        self.tenants = tenants
        self.memory.num_tenants = max(len(tenants.names), 1)
        self._columns = dict(zip(tenants.names or [""], cycle(range(Column.FIRST_TENANT, ROW_CELLS))))
        for name, column in self._columns.items():  # rotating the API keys moves tenants to other columns
            self.table.own[column] = self._slots_by_tenant[name]

    @property
    def active_requests(self) -> int:
        """A graceful shutdown waits for this to reach 0."""
        return self.table.own[Column.CHOICES] + len(self.sending)

    def add_slots(self, tenant: Tenant, count: int) -> None:
        self._slots_by_tenant[tenant.name] += count
        self.table.own[Column.CHOICES] += count
        if column := self._columns.get(tenant.name):  # its key may have been revoked since the request began
            self.table.own[column] = self._slots_by_tenant[tenant.name]

    def check_room(self, tenant: Tenant, num_choices: int = 1) -> None:
        """A tenant may use any free slots. Even when the queue is full, it is admitted up to an equal share."""
        if num_choices > limits.MAX_CHOICES:
            raise ApiError(400, f"Prompts times n is {num_choices}; the limit is {limits.MAX_CHOICES}.", "n")
        if self.draining:
            raise ApiError(503, "The server is shutting down.")
        taken = self.table.total(Column.CHOICES)
        # An idle server also admits a request that exceeds the limit by itself, as it could never be served otherwise.
        if not taken or taken + num_choices <= self.num_slots:
            return
        column = self._columns.get(tenant.name)
        share = max(self.num_slots // self.memory.num_tenants, 1)
        if column is None or self.table.total(column) + num_choices > share:
            raise ApiError(429, f"The queue is full: {taken} of {self.num_slots} slots are taken. Try again shortly.")


class Ticket:
    """One request's queue slots and memory. Close it when the request ends."""

    def __init__(self, admission: AdmissionControl, tenant: Tenant) -> None:
        self.input = Account(admission.memory, self._on_evicted, tenant.name)  # the body and the prompts
        self.output = Account(admission.memory, self._on_evicted, tenant.name)  # from the engines, not yet formatted
        self.unsent = Account(admission.memory, self._on_evicted, tenant.name)  # the response, until it is written
        self.on_finish = ExitStack()  # unwinds when the request no longer needs any engine
        self.interruption: ApiError | None = None
        self._admission = admission
        self._tenant = tenant
        self._slots = 0
        self._scope: asyncio.Timeout | None = None
        admission.tickets.add(self)

    def take_slots(self, num_choices: int) -> None:
        self._admission.check_room(self._tenant, num_choices)
        self._add_slots(num_choices)

    def finish_choices(self, num_choices: int) -> None:
        """Frees their slots, whether or not the client has read their output."""
        if self._slots:
            self._add_slots(-min(num_choices, self._slots))
            if not self._slots:
                self._admission.sending.add(self)
                self.input.close()
                self.output.close()
                self.on_finish.close()

    def interrupt(self, error: ApiError) -> None:
        """Cancels the code inside `interruptible`, which then raises the error."""
        if not self.interruption:
            self.interruption = error
            if self._scope:
                self._scope.reschedule(0)

    @asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(0 if self.interruption else None) as self._scope:
                yield
        except TimeoutError:
            self.raise_if_interrupted()
            raise
        finally:
            self._scope = None

    def raise_if_interrupted(self) -> None:
        """Raises a copy, as a traceback on the stored error would keep the request alive in a reference cycle."""
        if error := self.interruption:
            raise ApiError(error.status, str(error), code=error.code) from None

    def close(self) -> None:
        self._add_slots(-self._slots)
        self._free_memory()
        self.on_finish.close()
        self._admission.sending.discard(self)
        self._admission.tickets.discard(self)

    def _add_slots(self, count: int) -> None:
        self._slots += count
        self._admission.add_slots(self._tenant, count)

    def _on_evicted(self) -> None:
        own_bytes = self.input.size + self.output.size + self.unsent.size
        self.interrupt(out_of_memory(own_bytes, self._admission.memory.max_bytes))
        self._free_memory()

    def _free_memory(self) -> None:
        for account in (self.input, self.output, self.unsent):
            account.close()

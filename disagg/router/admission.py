"""Admission control. Requests share three things: places in the queue, the router's memory, and its event loop."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import cycle

from disagg.router import limits
from disagg.router.errors import ApiError
from disagg.router.memory import Account, MemoryBudget
from disagg.router.shared import ROW_CELLS, Column, RouterTable
from disagg.router.tenants import Tenant, Tenants

TURN_SECONDS = 0.1  # long enough that new requests get their share while a thousand streams are flowing
WOKEN_PER_TURN = 128
IN_LINE_PER_REQUEST = 16  # of its choices, so that a request with a thousand does not fill the line


class Turns:
    """Lets long work onto the event loop a little at a time. Between two turns, the loop serves every socket.

    A thread would not do: parsing, validating and encoding hold the GIL.
    """

    def __init__(self) -> None:
        self._line: deque[asyncio.Future[None]] = deque()
        self._passed_over: deque[asyncio.Future[None]] = deque()  # woken for a turn that was over before they ran
        self._busy = False
        self._turn_ends: float | None = None  # None until someone uses the turn

    @property
    def has_time_left(self) -> bool:
        """Whether a turn is under way that `take` would join at once."""
        return self._busy and self._turn_ends is not None and time.monotonic() < self._turn_ends

    async def take(self) -> None:
        """Returns at once if the loop is free, or if the current turn has time left."""
        loop = asyncio.get_running_loop()
        if not self._busy:
            self._busy = True
            self._begin_turn()
            loop.call_soon(self._wake_next)

        line = self._line
        while self._turn_ends is not None and time.monotonic() >= self._turn_ends:
            waiter = loop.create_future()
            line.append(waiter)
            await waiter
            line = self._passed_over
        if self._turn_ends is None:
            self._turn_ends = time.monotonic() + TURN_SECONDS

    def _begin_turn(self) -> None:
        self._turn_ends = None

    def _wake_next(self) -> None:
        """Schedules a turn for the loop's next pass."""
        num_waiting = len(self._passed_over) + len(self._line)
        if not num_waiting:
            self._busy = False
            return
        loop = asyncio.get_running_loop()
        loop.call_soon(self._begin_turn)
        for _ in range(min(num_waiting, WOKEN_PER_TURN)):
            waiter = (self._passed_over or self._line).popleft()
            if not waiter.cancelled():
                waiter.set_result(None)
        loop.call_soon(self._wake_next)


class AdmissionControl:
    """The queue's limit and the tenants' shares of it count the requests of every router in the table."""

    def __init__(self, num_places: int, tenants: Tenants, table: RouterTable) -> None:
        self.table = table
        self._places_by_tenant: Counter[str] = Counter()  # in this router; one for each unfinished choice
        self.num_delivering = 0  # requests whose choices have all finished, but whose response is not yet out
        self.draining = False
        self.tickets: set[Ticket] = set()
        self.memory = MemoryBudget(table)
        self.turns = Turns()
        self.configure(num_places, tenants)

    def configure(self, num_places: int, tenants: Tenants) -> None:
        self.num_places = num_places
        self.tenants = tenants
        self.memory.num_tenants = max(len(tenants.names), 1)
        self._columns = dict(zip(tenants.names or [""], cycle(range(Column.FIRST_TENANT, ROW_CELLS))))
        for name, column in self._columns.items():  # a rotation of the keys moves tenants to other columns
            self.table.own[column] = self._places_by_tenant[name]

    @property
    def active(self) -> int:
        """What a shutdown must wait for."""
        return self.table.own[Column.CHOICES] + self.num_delivering

    def add_places(self, tenant: Tenant, count: int) -> None:
        self._places_by_tenant[tenant.name] += count
        self.table.own[Column.CHOICES] += count
        if column := self._columns.get(tenant.name):  # its key may have been revoked meanwhile
            self.table.own[column] = self._places_by_tenant[tenant.name]

    def check_room(self, tenant: Tenant, num_choices: int = 1) -> None:
        """A tenant may borrow the places that others leave free. It gets its own share even when the queue is full."""
        if num_choices > limits.MAX_CHOICES:
            raise ApiError(400, f"Prompts times n is {num_choices}; the limit is {limits.MAX_CHOICES}.", "n")
        if self.draining:
            raise ApiError(503, "The server is shutting down.")
        taken = self.table.total(Column.CHOICES)
        # An idle server admits even a request that is over the limit by itself, or it could never be served.
        if not taken or taken + num_choices <= self.num_places:
            return
        column = self._columns.get(tenant.name)
        share = max(self.num_places // self.memory.num_tenants, 1)
        if column is None or self.table.total(column) + num_choices > share:
            raise ApiError(429, f"The queue is full: {taken} of {self.num_places} places are taken. Try again shortly.")

    @contextmanager
    def ticket(self, tenant: Tenant) -> Iterator["Ticket"]:
        """Surrounds one request, in its task."""
        with closing(Ticket(self, tenant)) as ticket, ticket.interruptible():
            yield ticket


class Ticket:
    """One request's share of the places, the memory and the loop."""

    def __init__(self, admission: AdmissionControl, tenant: Tenant) -> None:
        self.tenant = tenant
        self.version: int | None = None  # of the model; all of the request's choices and attempts use the same
        self.fingerprint: str | None = None  # of that version's weights, once an instance has loaded them
        self.interruption: ApiError | None = None
        self._in_progress: Counter[int] | None = None  # where it is counted under that version
        self._admission = admission
        self._task = asyncio.current_task()  # None once the request has ended
        self._has_cancelled_task = False
        self._account = Account(admission.memory, self.interrupt, tenant.name)
        self._places = 0
        self._has_begun = False
        self._delivering = False
        self._in_line = asyncio.Semaphore(IN_LINE_PER_REQUEST)
        admission.tickets.add(self)

    def take_places(self, num_choices: int) -> None:
        self._admission.check_room(self.tenant, num_choices)
        self._add_places(num_choices)

    @contextmanager
    def one_place(self) -> Iterator[None]:
        """For a wait that comes before the request's choices are known."""
        self.take_places(1)
        try:
            yield
        finally:
            self._add_places(-1)

    def bind(self, version: int, in_progress: Counter[int]) -> None:
        """The request is counted in `in_progress` until it has no more need of an engine."""
        self.version = version
        self._in_progress = in_progress
        in_progress[version] += 1

    def begin_answer(self) -> None:
        """Call it before each choice's first output. From then on, only unsent output can get the request evicted."""
        if not self._has_begun:
            self._has_begun = True
            self._account.protect()
            self._raise_if_interrupted()

    def finish_choices(self, num_choices: int) -> None:
        """Gives up their places, whether or not the client has read their output."""
        if self._places:
            self._add_places(-num_choices)
            if not self._places:
                self._delivering = True
                self._admission.num_delivering += 1
                self._account.add_protected(-self._account.protected)  # the prompts are about to be freed
                self._leave_version()

    def hold(self, num_bytes: int) -> None:
        """Counts memory until it is released or the request ends. Where possible, call it before allocating."""
        self._account.add(num_bytes)
        self._raise_if_interrupted()

    def release(self, num_bytes: int) -> None:
        self._account.add(-num_bytes)

    def keep(self, num_bytes: int) -> None:
        """Counts memory that an answer needs until its end, however quickly it is read. It may be negative."""
        if self._places:
            self._account.add_protected(num_bytes)

    async def take_turn(self) -> None:
        """Call it before each piece of work that grows with the request."""
        turns = self._admission.turns
        if not turns.has_time_left or self._in_line.locked():
            async with self._in_line:
                await turns.take()

    def interrupt(self, error: ApiError) -> None:
        """Cancels the request's work. The innermost `interruptible` then raises the error."""
        if not self.interruption:
            self.interruption = error
            asyncio.get_running_loop().call_soon(self._cancel_task)  # not now, as this may be the request's own task

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        try:
            yield
        except asyncio.CancelledError:
            if self._task and self._has_cancelled_task and self._task is asyncio.current_task():
                self._has_cancelled_task = False
                if not self._task.uncancel():  # otherwise the client has left too
                    self._raise_if_interrupted()
            raise

    def close(self) -> None:
        self._task = None
        self._account.close()
        self._add_places(-self._places)
        self._admission.num_delivering -= self._delivering
        self._admission.tickets.discard(self)
        self._leave_version()

    def _add_places(self, count: int) -> None:
        self._places += count
        self._admission.add_places(self.tenant, count)

    def _leave_version(self) -> None:
        if self._in_progress is not None and self.version is not None:
            self._in_progress[self.version] -= 1
            self._in_progress = None

    def _cancel_task(self) -> None:
        if self._task:
            self._has_cancelled_task = self._task.cancel()

    def _raise_if_interrupted(self) -> None:
        if self.interruption:  # a new error each time, as a traceback that the ticket kept would keep the body
            raise ApiError(self.interruption.status, str(self.interruption), code=self.interruption.code) from None

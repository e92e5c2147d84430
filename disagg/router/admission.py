"""Admission control. Requests share three things: places in the queue, the router's memory, and its event loop."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from disagg.router import limits
from disagg.router.errors import ApiError

TURN_SECONDS = 0.1  # long enough that new requests get their share while a thousand streams are flowing
WOKEN_PER_TURN = 128
IN_LINE_PER_REQUEST = 16  # of its choices, so that a request with a thousand does not fill the line


class MemoryBudget:
    """Bounds the bytes that the router holds for clients. When they exceed it, whoever holds the most is evicted.

    So neither stalled uploads nor unread responses can keep a small request out. Sizes are compared by their power of
    two, as a search of every account for each client in a crowd would stall the loop for seconds.
    """

    def __init__(self) -> None:
        self.used = 0
        self._by_magnitude: list[dict[Account, None]] = [{} for _ in range(64)]  # by the bit length of their size

    def resize(self, account: "Account", size: int) -> None:
        old, new = account.size.bit_length(), size.bit_length()
        if old != new:
            self._by_magnitude[old].pop(account, None)
            if size:
                self._by_magnitude[new][account] = None
        self.used += size - account.size
        account.size = size

    def make_room(self) -> None:
        while self.used > limits.MAX_HELD_BYTES:
            largest = next(filter(None, reversed(self._by_magnitude)))
            next(reversed(largest)).evict()  # among equals, those that came first stay


class Account:
    """The bytes that are held for one connection or one request."""

    def __init__(self, budget: MemoryBudget, on_evict: Callable[[ApiError], None]) -> None:
        self.size = 0
        self._budget = budget
        self._on_evict: Callable[[ApiError], None] | None = on_evict  # None once the account is closed

    def add(self, num_bytes: int) -> None:
        """A negative number gives bytes back. A closed account counts nothing."""
        if self._on_evict:
            self._budget.resize(self, max(self.size + num_bytes, 0))
            self._budget.make_room()

    def evict(self) -> None:
        budget = f"{limits.MAX_HELD_BYTES >> 20} MiB"
        if self.size > limits.MAX_HELD_BYTES:
            error = ApiError(400, f"The request and its answer need more than {budget}. Ask for less at once.")
        else:
            error = ApiError(429, f"The router's {budget} for requests are full. Try again shortly.")
        on_evict = self._on_evict
        assert on_evict  # a closed account has no size, so it is never chosen
        self.close()
        on_evict(error)

    def close(self) -> None:
        self._on_evict = None  # it refers to the owner, which would otherwise wait for the garbage collector
        self._budget.resize(self, 0)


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
    def __init__(self, num_places: int) -> None:
        self.num_places = num_places
        self.places_taken = 0  # one for each unfinished choice
        self.num_delivering = 0  # requests whose choices have all finished, but whose response is not yet out
        self.draining = False
        self.memory = MemoryBudget()
        self.turns = Turns()

    @property
    def active(self) -> int:
        """What a shutdown must wait for."""
        return self.places_taken + self.num_delivering

    def check_room(self, num_choices: int = 1) -> None:
        if num_choices > limits.MAX_CHOICES:
            raise ApiError(400, f"Prompts times n is {num_choices}; the limit is {limits.MAX_CHOICES}.", "n")
        if self.draining:
            raise ApiError(503, "The server is shutting down.")
        # An idle server admits even a request that is over the limit by itself, or it could never be served.
        if self.places_taken and self.places_taken + num_choices > self.num_places:
            message = f"The queue is full: {self.places_taken} of {self.num_places} places are taken."
            raise ApiError(429, f"{message} Try again shortly.")

    @asynccontextmanager
    async def ticket(self) -> AsyncIterator["Ticket"]:
        """Surrounds one request. If the request is evicted, its work is cancelled, and this raises the reason."""
        interrupt = asyncio.timeout(None)
        ticket = Ticket(self, interrupt)
        try:
            async with interrupt:
                yield ticket
        except TimeoutError:
            ticket.raise_if_evicted()
            raise
        finally:
            ticket.close()


class Ticket:
    """One request's share of the places, the memory and the loop."""

    def __init__(self, admission: AdmissionControl, interrupt: asyncio.Timeout) -> None:
        self.version: int | None = None  # of the model; all of the request's choices and attempts use the same
        self._in_progress: Counter[int] | None = None  # where it is counted under that version
        self._eviction: ApiError | None = None
        self._admission = admission
        self._interrupt = interrupt
        self._account = Account(admission.memory, self._on_evict)
        self._places = 0
        self._delivering = False
        self._in_line = asyncio.Semaphore(IN_LINE_PER_REQUEST)

    def take_places(self, num_choices: int) -> None:
        self._admission.check_room(num_choices)
        self._places += num_choices
        self._admission.places_taken += num_choices

    @contextmanager
    def one_place(self) -> Iterator[None]:
        """For a wait that comes before the request's choices are known."""
        self.take_places(1)
        try:
            yield
        finally:
            self._places -= 1
            self._admission.places_taken -= 1

    def bind(self, version: int, in_progress: Counter[int]) -> None:
        """The request is counted in `in_progress` until it has no more need of an engine."""
        self.version = version
        self._in_progress = in_progress
        in_progress[version] += 1

    def finish_choices(self, num_choices: int) -> None:
        """Gives up their places, whether or not the client has read their output."""
        if self._places:
            self._places -= num_choices
            self._admission.places_taken -= num_choices
            if not self._places:
                self._delivering = True
                self._admission.num_delivering += 1
                self._leave_version()

    def hold(self, num_bytes: int) -> None:
        """Counts memory until it is released or the request ends. Where possible, call it before allocating."""
        self._account.add(num_bytes)
        self.raise_if_evicted()

    def raise_if_evicted(self) -> None:
        if self._eviction:  # a new error each time, as a traceback that the ticket kept would keep the body
            raise ApiError(self._eviction.status, str(self._eviction))

    def release(self, num_bytes: int) -> None:
        self._account.add(-num_bytes)

    async def take_turn(self) -> None:
        """Call it before each piece of work that grows with the request."""
        turns = self._admission.turns
        if not turns.has_time_left or self._in_line.locked():
            async with self._in_line:
                await turns.take()

    def close(self) -> None:
        self._account.close()
        self._admission.places_taken -= self._places
        self._admission.num_delivering -= self._delivering
        self._places = 0
        self._leave_version()

    def _leave_version(self) -> None:
        if self._in_progress is not None and self.version is not None:
            self._in_progress[self.version] -= 1
            self._in_progress = None

    def _on_evict(self, error: ApiError) -> None:
        self._eviction = error
        self._interrupt.reschedule(0)

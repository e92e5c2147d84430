"""The router's connection to one engine: a TP group with its scheduler."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Callable
from itertools import takewhile
from typing import Protocol, cast

from msgspec.structs import asdict

from disagg.prefix import PrefixKeys
from disagg.protocol import Hello, Order, Progress, Report, Stats
from disagg.router.member import Member
from disagg.wire import Unpacker, packet
from kv_transfer.messages import LinkReady, TransferFailed


class Listener(Protocol):
    def heard(self, engine: "EngineClient", report: Progress) -> None: ...

    def lost(self, engine: "EngineClient") -> None: ...


class EngineClient(asyncio.Protocol):
    def __init__(self, key: str, member: Member, rank: int, count: Callable[["EngineClient"], None]) -> None:
        self.key, self.member, self.rank, self._count = key, member, rank, count
        loop = asyncio.get_running_loop()
        self.greeted: asyncio.Future[Hello] = loop.create_future()
        self.closed = asyncio.Event()
        self.stats = Stats()
        self.listeners: dict[int, Listener] = {}
        self.link_answers: dict[str, asyncio.Future[LinkReady]] = {}
        self.linking = asyncio.Lock()  # a link is timed alone
        self.backlog: dict[int, int] = {}  # tokens that it has been given, and has yet to compute or reserve
        self.chosen_at = 0
        self._prefixes: OrderedDict[bytes, None] = OrderedDict()
        self._unpacker: Unpacker[Report] = Unpacker(Report)

    @property
    def name(self) -> str:
        return f"{self.member.name}/{self.rank}" if len(self.member.addresses) > 1 else self.member.name

    @property
    def hello(self) -> Hello:
        return self.greeted.result()

    @property
    def totals(self) -> Counter[str]:
        return Counter(asdict(self.stats.totals) if self.stats.totals else {})

    def answers_to(self, pin: str | None) -> bool:
        return pin in (None, self.member.name, f"{self.member.name}/{self.rank}")

    def send(self, order: Order) -> None:
        if not self._transport.is_closing():
            self._transport.write(packet([order]))

    def close(self) -> None:
        self._transport.abort()

    def cached(self, keys: PrefixKeys, tokens: int) -> int:
        """How many of the tokens its prefix cache probably holds, judging by what it was given."""
        known = takewhile(self._prefixes.__contains__, keys.between(0, tokens - 1))
        return sum(1 for _ in known) * self.hello.block_size

    def remember(self, keys: PrefixKeys, tokens: int) -> None:
        if self.hello.prefix_caching:
            for key in reversed(list(keys.between(0, tokens))):
                self._prefixes[key] = None
                self._prefixes.move_to_end(key)
            while len(self._prefixes) > self.hello.total_blocks:
                self._prefixes.popitem(last=False)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        for report in self._unpacker.feed(data):
            if isinstance(report, Stats):
                before, self.stats = self.stats, report
                if report.totals != before.totals:
                    self._count(self)
            elif isinstance(report, Hello):
                self.greeted.set_result(report)
            elif isinstance(report, LinkReady):
                if (answer := self.link_answers.pop(report.peer, None)) and not answer.done():
                    answer.set_result(report)
            elif listener := self.listeners.get(report.handoff if isinstance(report, TransferFailed) else report.id):
                listener.heard(self, report)

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set()
        if not self.greeted.done():
            self.greeted.set_exception(ConnectionError(f"{self.name} closed the connection"))
        for listener in list(self.listeners.values()):
            listener.lost(self)

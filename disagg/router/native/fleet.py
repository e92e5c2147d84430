"""Keeps connections and links in line with the supervisor's list of members."""

import asyncio
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any

from msgspec.structs import asdict

from disagg.protocol import Totals
from disagg.router.backend import describe
from disagg.router.member import Member
from disagg.router.native.engine_client import EngineClient
from disagg.router.native.link import Link
from disagg.wire import dial

REDIAL_SECONDS = 0.5


class Fleet:
    def __init__(self, secret: str) -> None:
        self._secret = secret
        self.members: list[Member] = []
        self.engines: dict[str, EngineClient] = {}
        self.links: dict[tuple[str, str], Link] = {}
        self.changed = asyncio.Event()  # replaced each time that it is set
        self._seats: dict[str, tuple[Member, int]] = {}  # by engine key: the instance and its data-parallel rank
        self._connections: dict[str, asyncio.Task[None]] = {}
        self._counted: dict[str, Counter[str]] = defaultdict(Counter)  # by engine key
        self._totals: dict[str, Counter[str]] = defaultdict(Counter)  # by instance, across its restarts

    def update(self, members: list[Member]) -> None:
        self.members = members
        serving = [member for member in members if member.state in ("ready", "draining")]
        self._seats = {f"{each.life}/{rank}": (each, rank) for each in serving for rank in range(len(each.addresses))}
        for key in self._connections.keys() - self._seats.keys():
            self._connections.pop(key).cancel()
            self.engines.pop(key, None)
            self._counted.pop(key, None)
        for key in self._seats.keys() - self._connections.keys():
            self._connections[key] = asyncio.create_task(self._stay_connected(key))
        self._relink()

    def serving(self) -> list[EngineClient]:
        return [each for each in self.engines.values() if each.member.state == "ready" and not each.closed.is_set()]

    def linked(self, source: EngineClient, target: EngineClient) -> bool:
        return (link := self.links.get((source.key, target.key))) is not None and link.ready

    def describe(self, member: Member) -> dict[str, Any]:
        engines = [engine for engine in self.engines.values() if engine.member is member]
        links = [link for link in self.links.values() if link.source in engines or link.target in engines]
        # One that is only waiting for a newcomer's link is serving all the while.
        usable = len(engines) == len(member.addresses) and (not links or any(link.ready for link in links))
        return (
            describe(member)
            | ({"state": "starting"} if member.state == "ready" and not usable else {})
            | {
                "block_size": engines[0].hello.block_size if engines else None,
                "kv_cache_dtype": engines[0].hello.cards[0].layout.dtype if engines else None,
                "active_requests": sum(len(engine.listeners) for engine in engines),
                "total_blocks": sum(engine.hello.total_blocks for engine in engines),
            }
            | {
                name: sum(getattr(engine.stats, name) for engine in engines)
                for name in ("free_blocks", "running", "waiting", "staging_in_use")
            }
            | asdict(Totals(**self._totals[member.name]))
        )

    async def _stay_connected(self, key: str) -> None:
        while True:
            with suppress(OSError):  # it has died, and its supervisor will soon say so
                await self._connect(key)
            await asyncio.sleep(REDIAL_SECONDS)

    async def _connect(self, key: str) -> None:
        member, rank = self._seats[key]
        sock = await asyncio.to_thread(dial, member.addresses[rank], self._secret, "router")
        engine = EngineClient(key, member, rank, self._count)
        await asyncio.get_running_loop().create_connection(lambda: engine, sock=sock)
        try:
            await engine.greeted
            self.engines[key] = engine
            self._relink()
            await engine.closed.wait()
        finally:
            engine.close()
            if self.engines.get(key) is engine:
                del self.engines[key]
            self._relink()

    def _relink(self) -> None:
        for key, engine in self.engines.items():
            engine.member = self._seats[key][0]
        sources, targets = (
            [key for key, engine in self.engines.items() if engine.member.role == role]
            for role in ("prefill", "decode")
        )
        wanted = [(source, target) for source in sources for target in targets]
        for pair in self.links.keys() - set(wanted):
            self.links.pop(pair).close()
        for source, target in wanted:
            if (source, target) not in self.links:
                self.links[source, target] = Link(self.engines[source], self.engines[target], self._announce)
        self._announce()

    def _announce(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    def _count(self, engine: EngineClient) -> None:
        if engine.key in self._seats:
            self._totals[engine.member.name] += engine.totals - self._counted[engine.key]
            self._counted[engine.key] = engine.totals

"""Keeps a connection to each server on the supervisor's list, and counts what they do."""

import asyncio
from collections import Counter, defaultdict
from typing import Any

from disagg.router.backend import describe
from disagg.router.member import Member
from disagg.router.vllm.readings import GAUGES, TOTALS, Reading
from disagg.router.vllm.server import Server

POLL_SECONDS = 0.5


class Fleet:
    def __init__(self, secret: str) -> None:
        self._secret = secret
        self.members: list[Member] = []
        self.changed = asyncio.Event()  # replaced each time that it is set
        self._servers: dict[str, Server] = {}  # by life
        self._watches: dict[str, asyncio.Task[None]] = {}
        self._totals: dict[str, Counter[str]] = defaultdict(Counter)  # by instance, across its restarts

    def update(self, members: list[Member]) -> None:
        self.members = members
        alive = {member.life: member for member in members if member.state in ("ready", "draining")}
        for life in self._servers.keys() - alive.keys():
            del self._servers[life]
            self._watches.pop(life).cancel()
        for life, member in alive.items():
            if life not in self._servers:
                self._servers[life] = Server(member, self._secret)
                self._watches[life] = asyncio.create_task(self._watch(self._servers[life]))
            self._servers[life].member = member
        self._announce()

    def serving(self) -> list[Server]:
        return [each for each in self._servers.values() if each.member.state == "ready" and each.healthy]

    def describe(self, member: Member) -> dict[str, Any]:
        server, totals = self._servers.get(member.life), self._totals[member.name]
        reading = server.reading if server else Reading()
        return (
            describe(member)
            | ({"state": "starting"} if member.state == "ready" and not (server and server.healthy) else {})
            | {
                "block_size": reading.block_size,
                "kv_cache_dtype": reading.kv_cache_dtype,
                "active_requests": len(server.working | server.holding) if server else 0,
                "total_blocks": reading.total_blocks,
                "free_blocks": reading.free_blocks,
                "staging_in_use": 0,
                "tokens_recomputed": None if totals["preemptions"] else 0,  # vLLM counts only how often
            }
            | {name: reading.gauges[name] for name in GAUGES.values()}
            | {name: totals[name] for name in (*TOTALS.values(), "kv_bytes_sent")}
        )

    async def _watch(self, server: Server) -> None:
        try:
            while True:
                before = server.reading.totals
                await server.read()
                self._count(server, server.reading.totals - before)
                if not server.healthy and await server.check():
                    self._announce()
                await asyncio.sleep(POLL_SECONDS)
        finally:
            await server.close()

    def _count(self, server: Server, growth: Counter[str]) -> None:
        self._totals[server.member.name] += growth
        # Prefill never learns what was read from it, so the bytes are shared out by the tokens that each handed over.
        senders = {each.name: tokens for each in self.members if (tokens := server.senders[each.name])}
        for name, tokens in senders.items():
            self._totals[name]["kv_bytes_sent"] += growth["kv_bytes_received"] * tokens // sum(senders.values())

    def _announce(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

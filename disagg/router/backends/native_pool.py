"""The pool of built-in engines: a connection to each, and a link from every prefill engine to every decode engine."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from msgspec.structs import asdict

from disagg.protocol import EngineCounters, EngineInfo, EngineOutput
from disagg.router.backends.engine_client import EngineClient
from disagg.router.backends.fair_queue import FairQueue
from disagg.router.backends.links import EngineLink
from disagg.router.pool import InstanceInfo, InstancePool, LinkState
from disagg.settings import RouterSettings
from disagg.wire import HANDSHAKE_SECONDS, Channel, connect
from topology.plan import Role

RECONNECT_SECONDS = 0.5


class NativePool(InstancePool[EngineClient]):
    def __init__(self, settings: RouterSettings) -> None:
        super().__init__(settings)
        self.queue = FairQueue()
        self._links: dict[tuple[EngineClient, EngineClient], EngineLink] = {}  # by (prefill, decode)

    async def keep_connected(self, instance: InstanceInfo) -> None:
        async with asyncio.TaskGroup() as group:
            for dp_rank in range(len(instance.addresses)):
                group.create_task(self._keep_engine_connected(instance, dp_rank))

    def notify_changed(self) -> None:
        self._update_links()
        super().notify_changed()

    def available(self, role: Role | None, version: int | None) -> list[EngineClient]:
        """An instance that has lost a rank is about to lose the others, so none of them takes a request."""
        engines = super().available(role, version)
        num_ranks = Counter(engine.instance.incarnation for engine in engines)
        return [each for each in engines if num_ranks[each.instance.incarnation] == len(each.instance.addresses)]

    def link_state(self, prefill: EngineClient, decode: EngineClient) -> LinkState:
        link = self._links.get((prefill, decode))
        return link.state if link else LinkState.DOWN

    def link_failure(self, prefill: EngineClient, decode: EngineClient) -> str | None:
        link = self._links.get((prefill, decode))
        return link.error if link and link.given_up else None

    def record_transfer(self, prefill: EngineClient, decode: EngineClient, error: str | None) -> None:
        link = self._links.get((prefill, decode))
        if link:
            link.on_transfer(error)

    def is_usable(self, instance: InstanceInfo) -> bool:
        engines = self.endpoints_of(instance)
        if len(engines) != len(instance.addresses):
            return False
        # One link is enough: an instance goes on serving while a new peer is being linked to it.
        links = [link for link in self._links.values() if link.prefill in engines or link.decode in engines]
        return not links or any(link.has_connected for link in links)

    def instance_stats(self, instance: InstanceInfo) -> dict[str, Any]:
        engines = self.endpoints_of(instance)
        return {
            "block_size": engines[0].info.block_size if engines else None,
            "kv_cache_dtype": engines[0].info.kv_cache_dtype if engines else None,
            "active_requests": sum(len(engine.attempts) for engine in engines),
            "total_blocks": sum(engine.info.total_blocks for engine in engines),
            "free_blocks": sum(engine.stats.free_blocks for engine in engines),
            "running": sum(engine.stats.running for engine in engines),
            "waiting": sum(engine.stats.waiting for engine in engines),
            "queued_tokens": sum(sum(engine.pending_tokens.values()) for engine in engines),
            "staging_in_use": sum(engine.stats.staging_in_use for engine in engines),
            **asdict(EngineCounters(**self.totals[instance.name])),  # fills in the counters that are still 0
        }

    def engine_status(self) -> dict[str, Any]:
        engines = list(self.endpoints.values())
        return {
            "engine": "native",
            "dtype": engines[0].info.dtype if engines else None,
            "local_prefill_tokens": self.settings.local_prefill_tokens,
        }

    def link_status(self) -> list[dict[str, Any]]:
        return [link.status() for link in self._links.values()]

    async def _keep_engine_connected(self, instance: InstanceInfo, dp_rank: int) -> None:
        counted: Counter[str] = Counter()  # outlives a connection, as the engine's own totals do

        def add_to_totals(engine: EngineClient) -> None:
            nonlocal counted
            latest = Counter(asdict(engine.stats.counters) if engine.stats.counters else {})
            self.totals[engine.instance.name] += latest - counted
            counted = latest

        while True:
            with suppress(OSError):  # the engine has died, and its supervisor will soon say so
                await self._run_connection(instance, dp_rank, add_to_totals)
            await asyncio.sleep(RECONNECT_SECONDS)

    async def _run_connection(
        self, instance: InstanceInfo, dp_rank: int, on_stats: Callable[[EngineClient], None]
    ) -> None:
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            streams = await connect(instance.addresses[dp_rank], self.settings.secret, name="router")
        channel: Channel[EngineOutput] = Channel(streams, EngineOutput, instance.name)
        with closing(channel):
            [info] = await channel.receive()
            assert isinstance(info, EngineInfo)
            unsent_bytes = streams[1].transport.get_write_buffer_size
            engine = EngineClient(self.latest_info(instance), dp_rank, channel, unsent_bytes, info, on_stats)
            try:
                self.add(engine)
                await engine.read_outputs()
            finally:
                engine.close()
                self.remove(engine)

    def _update_links(self) -> None:
        prefills = [engine for engine in self.endpoints.values() if engine.instance.role == "prefill"]
        decodes = [engine for engine in self.endpoints.values() if engine.instance.role == "decode"]
        pairs = [
            (prefill, decode)
            for prefill in prefills
            for decode in decodes
            if prefill.instance.version == decode.instance.version
        ]
        for pair in self._links.keys() - set(pairs):
            self._links.pop(pair).close()
        for prefill, decode in pairs:
            if (prefill, decode) not in self._links:
                self._links[prefill, decode] = EngineLink(prefill, decode, self.notify_changed)

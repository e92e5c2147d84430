"""The pool of built-in engines: a connection to each, and the state of their KV links."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, suppress
from typing import Any

from msgspec.structs import asdict

from disagg.protocol import EngineCounters, EngineInfo, EngineOutput, LinkStatus
from disagg.router.backends.engine_client import EngineClient
from disagg.router.backends.link_table import LINKS_IN_ADVANCE, LinkTable
from disagg.router.backends.thrashing import RecomputeGate
from disagg.router.placement import LinkState
from disagg.router.pool import InstanceInfo, InstancePool
from disagg.router.status import InstanceStats, LinkReport
from disagg.settings import Address, RouterSettings
from disagg.wire import Channel, connect
from topology.plan import Role

DIAL_SECONDS = 10
RECONNECT_SECONDS = 0.5
SETTLE_SECONDS = 0.02  # engines that connect together are linked together
LINK_STATES = {"up": LinkState.UP, "opening": LinkState.SUSPECT, "suspect": LinkState.SUSPECT}

Dial = Callable[[Address, str], Awaitable[Channel[EngineOutput]]]  # takes an engine's address and the secret


async def dial_engine(address: Address, secret: str) -> Channel[EngineOutput]:
    async with asyncio.timeout(DIAL_SECONDS):
        return Channel(await connect(address, secret, name="router"), EngineOutput, "an engine")


class NativePool(InstancePool[EngineClient]):
    def __init__(self, settings: RouterSettings, dial: Dial = dial_engine) -> None:
        super().__init__(settings)
        self._dial = dial
        self.recompute_gate = RecomputeGate()
        self._links = LinkTable()
        self._linking: asyncio.TimerHandle | None = None

    async def keep_connected(self, instance: InstanceInfo) -> None:
        async with asyncio.TaskGroup() as group:
            for dp_rank in range(len(instance.addresses)):
                group.create_task(self._keep_engine_connected(instance, dp_rank))

    def notify_changed(self) -> None:
        if not self._linking:
            self._linking = asyncio.get_running_loop().call_later(SETTLE_SECONDS, self._open_links_in_advance)
        super().notify_changed()

    def available(self, role: Role | None, version: int | None) -> list[EngineClient]:
        """Excludes every rank of an instance that has lost one, as the whole instance is about to restart."""
        engines = super().available(role, version)
        num_ranks = Counter(engine.instance.incarnation for engine in engines)
        return [each for each in engines if num_ranks[each.instance.incarnation] == len(each.instance.addresses)]

    def sources(self, version: int | None) -> list[EngineClient]:
        """The engines that can send a prefix. A draining one can, so that its conversations move with their KV."""
        return [
            each
            for each in self.endpoints.values()
            if each.may_serve and each.instance.version == version
            if each.instance.incarnation not in self.quarantine.reserved
        ]

    def open_link(self, sender: EngineClient, receiver: EngineClient) -> None:
        if not self._links.get(sender.info.key, receiver.info.key):
            sender.open_link(receiver)

    def bytes_per_second(self, sender: EngineClient | None, receiver: EngineClient) -> float:
        """As measured on their link. Without one, the rate of the link that was measured last."""
        link = self._links.get(sender.info.key, receiver.info.key) if sender else None
        return (link and link.bytes_per_second) or self._links.latest_bytes_per_second

    def link_state(self, prefill: EngineClient, decode: EngineClient) -> LinkState:
        link = self._links.get(prefill.info.key, decode.info.key)
        if link:
            return LINK_STATES.get(link.state, LinkState.DOWN)
        return LinkState.SUSPECT if self.is_failing(prefill, decode) else LinkState.UP

    def is_failing(self, sender: EngineClient, receiver: EngineClient) -> bool:
        """A new link would probably fail if the sender's others do, and would queue behind their retries."""
        links = self._links.sent_by[sender.info.key]
        own = links.get(receiver.info.key)
        return any(link.error for link in ([own] if own else links.values()))

    def has_working_link(self, prefill: EngineClient, decode: EngineClient) -> bool:
        link = self._links.get(prefill.info.key, decode.info.key)
        return link is not None and link.state in ("up", "suspect")

    def link_failure(self, prefill: EngineClient, decode: EngineClient) -> str | None:
        link = self._links.get(prefill.info.key, decode.info.key)
        return link.error if link and link.state == "down" else None

    def is_usable(self, instance: InstanceInfo) -> bool:
        engines = self.endpoints_of(instance)
        if len(engines) != len(instance.addresses):
            return False
        is_prefill = instance.role == "prefill"
        other_role = "decode" if is_prefill else "prefill"
        peers = [
            peer
            for peer in self.endpoints.values()
            if peer.instance.role == other_role and peer.instance.version == instance.version
        ]
        pairs = ((own, peer) if is_prefill else (peer, own) for own in engines for peer in peers)
        links = (self._links.get(prefill.info.key, decode.info.key) for prefill, decode in pairs)
        # One link is enough: an instance goes on serving while a new peer is being linked to it.
        return not peers or instance.role == "colocated" or any(link and link.has_opened for link in links)

    def load_on(self, endpoint: EngineClient) -> tuple[int, int]:
        return len(endpoint.attempts), endpoint.view.own_queued_tokens

    def instance_stats(self, instance: InstanceInfo, totals: Counter[str]) -> InstanceStats:
        engines = self.endpoints_of(instance)
        imbalance = engines[0].view.stats.expert_imbalance if engines else None  # every engine reports the same
        return InstanceStats(
            block_size=engines[0].info.block_size if engines else None,
            kv_cache_dtype=engines[0].info.kv_cache_dtype if engines else None,
            total_blocks=sum(engine.info.total_blocks for engine in engines),
            free_blocks=sum(engine.view.stats.free_blocks for engine in engines),
            running=sum(engine.view.stats.running for engine in engines),
            waiting=sum(engine.view.stats.waiting for engine in engines),
            staging_in_use=sum(engine.view.stats.staging_in_use for engine in engines),
            expert_imbalance=imbalance.expert if imbalance else None,
            expert_rank_imbalance=imbalance.rank if imbalance else None,
            counters=asdict(EngineCounters(**totals)),  # fills in the counters that are still 0
        )

    def engine_status(self) -> dict[str, Any]:
        engines = list(self.endpoints.values())
        return {
            "engine": "native",
            "dtype": engines[0].info.dtype if engines else None,
            "local_prefill_tokens": self.settings.local_prefill_tokens or 0,
        }

    def link_status(self) -> list[LinkReport]:
        return [
            LinkReport(prefill.name, decode.name, link.bytes_per_second, link.path, link.error)
            for prefill, decode, link in self._live_links()
            if (prefill.instance.role, decode.instance.role) == ("prefill", "decode")
            if prefill.instance.version == decode.instance.version  # an update in place keeps the others, unused
        ]

    def _live_links(self) -> Iterator[tuple[EngineClient, EngineClient, LinkStatus]]:
        by_key = {engine.info.key: engine for engine in self.endpoints.values()}
        for key, sender in by_key.items():
            for link in self._links.sent_by[key].values():
                if link.receiver in by_key:
                    yield sender, by_key[link.receiver], link

    async def _keep_engine_connected(self, instance: InstanceInfo, dp_rank: int) -> None:
        while True:
            with suppress(OSError):  # the engine has died, and its supervisor will soon say so
                await self._run_connection(instance, dp_rank)
            await asyncio.sleep(RECONNECT_SECONDS)

    async def _run_connection(self, instance: InstanceInfo, dp_rank: int) -> None:
        with closing(await self._dial(instance.addresses[dp_rank], self.settings.secret)) as channel:
            info, *outputs = await channel.receive()
            assert isinstance(info, EngineInfo)
            callbacks = self._on_counters, self._on_link, self._on_new_weights
            engine = EngineClient(self.latest_info(instance), dp_rank, channel, info, *callbacks)
            try:
                self.add(engine)
                await engine.read_outputs(outputs)
            finally:
                engine.close()
                self.remove(engine)
                self.recompute_gate.reset()
                self._links.sent_by.pop(info.key, None)
                if instance.incarnation not in self._live:  # unmap the dead engine's staging memory right away
                    for sender in self.endpoints.values():
                        self._close_link(sender, info.key)

    def _on_counters(self, engine: EngineClient) -> None:
        if counters := engine.view.stats.counters:
            self.engine_totals.count(engine, asdict(counters))

    def _on_new_weights(self) -> None:
        self.recompute_gate.reset()
        self.notify_changed()

    def _on_link(self, sender: EngineClient, status: LinkStatus) -> None:
        self._links.update(sender.info.key, status)
        if status.state == "closed":
            self.notify_changed()
        else:
            self._wake_requests()

    def _open_links_in_advance(self) -> None:
        self._linking = None
        engines = {engine.info.key: engine for engine in self.endpoints.values()}
        keys: defaultdict[tuple[int, Role], list[str]] = defaultdict(list)
        for key, engine in engines.items():
            if engine.may_serve:
                keys[engine.instance.version, engine.instance.role].append(key)
        for version in sorted({version for version, _ in keys}):
            for (sender_role, receiver_role), count in LINKS_IN_ADVANCE.items():
                senders, receivers = keys[version, sender_role], keys[version, receiver_role]
                if (sender_role, receiver_role) != ("prefill", "decode"):  # they are only for fetching prefixes
                    senders = [key for key in senders if engines[key].info.prefix_caching]
                    receivers = [key for key in receivers if engines[key].info.prefix_caching]
                for source, target in self._links.open_in_advance(senders, receivers, count):
                    engines[source].open_link(engines[target])

    def _close_link(self, sender: EngineClient, receiver: str) -> None:
        if self._links.sent_by[sender.info.key].pop(receiver, None):
            sender.close_link(receiver)

"""Placement by predicted cost, for the built-in engine. It does no I/O.

Costs are in seconds of TTFT. The load of decoding is put into the same unit, so that the two can be added.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from heapq import nsmallest
from typing import NamedTuple

from disagg.router.backends.cache_view import ExpectedHit
from disagg.router.backends.engine_client import EngineClient
from disagg.router.backends.engine_view import PromptHashes
from disagg.router.backends.native_pool import NativePool
from disagg.router.backends.prefill_time import PrefillSpeed, prefill_seconds
from disagg.router.placement import Placement
from disagg.scheduler.fetch import ANSWER_SECONDS
from topology.plan import Role

# Decoding on an engine costs this much for each of its limits that it would use in full, and far more beyond a limit.
USAGE_SECONDS = 0.25
OVERLOAD_SECONDS = 10.0
# KV that an engine computes or receives evicts other KV. This is the cost of replacing its whole cache.
EVICTION_SECONDS = 1.0
TRANSFER_SECONDS = 0.003  # the messages before and after a transfer
LINK_OPENING_SECONDS = 0.1
SOURCES_TRIED = 3


class _Prefill(NamedTuple):
    seconds: float
    source: EngineClient | None


@dataclass
class NativeCosts:
    """Implements `Costs` for one placement of one request."""

    pool: NativePool
    version: int | None
    num_tokens: int
    block_hashes: PromptHashes  # none if the request cannot reuse the engine's cache
    sources: Sequence[EngineClient]  # the engines from which it may fetch a prefix
    must_fetch: bool  # from one of them, whatever that costs
    keeps_roles: bool  # a prefill engine must compute the prompt and a decode engine the answer, unless an option says

    def __post_init__(self) -> None:
        self._hits: dict[EngineClient, ExpectedHit] = {}
        self._prefills: dict[EngineClient, _Prefill] = {}
        self._speeds: dict[Role, PrefillSpeed] = {}

    def prefill(self, engine: EngineClient) -> float:
        return self._prefill(engine).seconds + self._eviction_seconds(engine)

    def source(self, engine: EngineClient) -> EngineClient | None:
        return self._prefill(engine).source if any(each is not engine for each in self.sources) else None

    def decode(self, engine: EngineClient) -> float:
        usage = engine.view.usage_with(self.num_tokens)
        return USAGE_SECONDS * sum(usage) + OVERLOAD_SECONDS * max(max(usage) - 1, 0)

    def handoff(self, prefill: EngineClient | None, decode: EngineClient) -> float:
        num_tokens = self.num_tokens - self._hit(decode).num_tokens_on_device
        seconds = self._transfer_seconds(prefill, decode, num_tokens) + self._eviction_seconds(decode)
        if prefill and prefill.view.decodes:  # its own streams may hold the batch slot or the blocks that this needs
            kv, slots, _ = prefill.view.usage_with(self.num_tokens)
            seconds += OVERLOAD_SECONDS * max(kv - 1, slots - 1, 0)
        return seconds

    def options(
        self, handoff: Placement[EngineClient] | None, prefills: Sequence[EngineClient], decodes: Sequence[EngineClient]
    ) -> list[Placement[EngineClient]]:
        settings = self.pool.settings
        handoffs = [handoff] if handoff else []
        if settings.has_local_prefill_rules:
            return _alone(decodes[:1]) if decodes and self._is_local_by_options(decodes[0], prefills) else handoffs
        if self.keeps_roles:
            return handoffs
        holders = [each for each in decodes if 2 * self._hit(each).num_tokens >= self.num_tokens]
        if settings.roles_share_hardware:  # no role is ever really idle, and a busy prefill engine slows the streams
            return _alone(decodes) if holders else handoffs

        is_prefill_busy = handoff and not any(each.view.is_idle for each in prefills)
        engines = list(filter(self._keeps_streams_steady, decodes if is_prefill_busy else holders))
        if decodes and all(max(each.view.usage_with(self.num_tokens)) > 1 for each in decodes):
            engines += [each for each in prefills if each.info.itl_target]
        return handoffs + _alone(engines)

    def recompute_seconds(self, num_tokens: int) -> float:
        """The time that all engines together need to compute the part of this prefix that has left every cache."""
        infos = ((each.view.cache, each.info) for each in self.pool.sources(self.version))
        hits = (cache.find(self.block_hashes(info, info.block_size), self.num_tokens) for cache, info in infos)
        lost = range(max((hit.num_tokens for hit in hits), default=num_tokens), num_tokens)
        engines = self.pool.available(None, self.version)
        return sum(self._speed(each.instance.role).seconds(lost) for each in engines) / max(len(engines), 1) ** 2

    def _is_local_by_options(self, decode: EngineClient, prefills: Sequence[EngineClient]) -> bool:
        """Applies --local-prefill-tokens and --local-prefill-backlog."""
        settings = self.pool.settings
        if not settings.local_prefill_tokens and not settings.local_prefill_backlog:
            return False
        num_tokens = self.num_tokens - self._hit(decode).num_tokens
        if num_tokens <= (settings.local_prefill_tokens or 0):
            return True
        if not settings.local_prefill_backlog or decode.view.prompts:  # decode takes one such prompt at a time
            return False
        backlog = min((each.view.queued_tokens for each in prefills), default=0)
        # Decode computes a prompt at about half of prefill's rate, so one longer than the backlog gains nothing.
        return backlog > settings.local_prefill_backlog and num_tokens <= backlog

    def _keeps_streams_steady(self, decode: EngineClient) -> bool:
        """Without an ITL target, the engine would compute the prompt at once. That may at most double a step."""
        step = decode.view.decode_step_seconds
        uncached = range(self._hit(decode).num_tokens, self.num_tokens)
        return bool(decode.info.itl_target) or not step or self._speed(decode.instance.role).seconds(uncached) <= step

    def _prefill(self, engine: EngineClient) -> _Prefill:
        if engine not in self._prefills:
            self._prefills[engine] = self._plan_prefill(engine)
        return self._prefills[engine]

    def _plan_prefill(self, engine: EngineClient) -> _Prefill:
        """The sooner of two ways: to reuse what the engine has in its own cache tiers, or to fetch a prefix."""
        role, own = engine.instance.role, self._hit(engine)

        def computing_from(start: int) -> float:
            return prefill_seconds(engine.view, self._speed(role), range(start, self.num_tokens), role == "decode")

        plans = [_Prefill(own.load_seconds + computing_from(own.num_tokens), None)]
        for source, theirs in self._best_sources:
            is_longer = theirs.num_tokens > min(own.num_tokens, own.num_tokens_on_device)
            if source is not engine and is_longer and not self.pool.is_failing(source, engine):
                # The source sends once the steps that it has already planned have finished.
                waiting = 2 * source.view.decode_step_seconds + theirs.load_seconds
                num_fetched = max(theirs.num_tokens - own.num_tokens_on_device, 0)
                fetching = waiting + self._transfer_seconds(source, engine, num_fetched)
                plans.append(_Prefill(fetching + computing_from(theirs.num_tokens), source))
        return plans[1] if self.must_fetch and len(plans) > 1 else min(plans, key=lambda plan: plan.seconds)

    @cached_property
    def _best_sources(self) -> list[tuple[EngineClient, ExpectedHit]]:
        """Those with the longest prefixes, and of those the quickest to send theirs."""
        hits = [
            (each, each.view.find_prefix(self.block_hashes, self.num_tokens, include_coming=False))
            for each in self.sources
        ]
        in_time = (each for each in hits if each[1].load_seconds < ANSWER_SECONDS)
        return nsmallest(SOURCES_TRIED, in_time, key=lambda each: (-each[1].num_tokens, each[1].load_seconds))

    def _transfer_seconds(self, sender: EngineClient | None, receiver: EngineClient, num_tokens: int) -> float:
        """The side with fewer ranks has the most bytes on each."""
        token_bytes = max(sender.info.token_bytes if sender else 0, receiver.info.token_bytes)
        seconds = TRANSFER_SECONDS + num_tokens * token_bytes / self.pool.bytes_per_second(sender, receiver)
        return seconds + (LINK_OPENING_SECONDS if sender and not self.pool.has_working_link(sender, receiver) else 0)

    def _eviction_seconds(self, engine: EngineClient) -> float:
        num_new = self.num_tokens - self._hit(engine).num_tokens_on_device
        return EVICTION_SECONDS * num_new / (engine.info.total_blocks * engine.info.block_size)

    def _hit(self, engine: EngineClient) -> ExpectedHit:
        if engine not in self._hits:
            self._hits[engine] = engine.view.find_prefix(self.block_hashes, self.num_tokens)
        return self._hits[engine]

    def _speed(self, role: Role) -> PrefillSpeed:
        if role not in self._speeds:
            by_role = defaultdict(list)
            for engine in self.pool.available(None, self.version):
                by_role[engine.instance.role].append(engine.view)
            self._speeds[role] = PrefillSpeed.of_role(by_role[role], by_role.values())
        return self._speeds[role]


def _alone(engines: Sequence[EngineClient]) -> list[Placement[EngineClient]]:
    return [Placement(each, each) for each in engines]

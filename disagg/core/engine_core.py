"""One engine as a state machine with no I/O. `worker/leader.py` drives it, and so does the simulation in the tests.

Connections to routers and to other engines are identified by name. The core puts all that it sends in its outbox.
"""

from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from copy import copy
from functools import partial

from msgspec.structs import replace

from disagg import protocol
from disagg.cache.transfers import Direction
from disagg.core.links import IncomingLinks, OutgoingLinks
from disagg.core.lockstep import Lockstep
from disagg.core.steps import StepsInFlight
from disagg.protocol import (
    AddRequest,
    EngineInfo,
    EngineRequest,
    EngineStats,
    ExpertImbalance,
    OtherLoad,
    PeerMessage,
    StepTiming,
)
from disagg.scheduler.cost_model import StepLoad
from disagg.scheduler.plan import StepPlan, StepResult, TokenMasks
from disagg.scheduler.scheduler import Scheduler
from kv_transfer.messages import ConnectorEvent, DiskChanged, LinkReady, Message, RankMetadata, Send, TransferFailed

LOAD_REPORT_SECONDS = 0.025  # counting each router's load iterates over all sequences, so it is rate-limited
TIMING_REPORT_SECONDS = 0.1  # during steady decoding; a report may have to refit the cost model


def describe_engine(key: str, ranks: Sequence[RankMetadata], scheduler: Scheduler, weights: str = "") -> EngineInfo:
    settings, cache = scheduler.settings, scheduler.cache
    snapshots = None if cache.groups.snapshot_group is None else cache.groups[cache.groups.snapshot_group]
    return EngineInfo(
        key=key,
        ranks=tuple(ranks),
        block_size=settings.block_size,
        total_blocks=cache.num_blocks,
        dtype=settings.dtype,
        kv_cache_dtype=settings.kv_cache_dtype,
        prefix_caching=settings.prefix_caching,
        weights=weights,
        num_ranks=settings.engine_ranks,
        max_num_seqs=settings.max_num_seqs,
        itl_target=settings.target_gap_ms / 1e3 if settings.target_gap_ms else None,
        chunk_tokens=min(settings.max_num_batched_tokens, scheduler.chunking.saturating_tokens),
        token_bytes=sum(group.block_bytes for group in cache.groups if not group.lookback) // settings.block_size,
        snapshot_tokens=snapshots.lookback if snapshots else 0,
        snapshot_block_size=snapshots.block_size if snapshots else 0,
    )


class EngineCore:
    def __init__(self, scheduler: Scheduler, info: EngineInfo, lockstep: Lockstep | None = None) -> None:
        self.scheduler = scheduler
        self.outbox = scheduler.outbox
        self.lockstep = lockstep
        self.steps = StepsInFlight(scheduler.settings.pp)
        self.expert_imbalance: ExpertImbalance | None = None  # the leader sets it
        self.adapters: Container[str] = ()  # the digests of those that its ranks hold; the worker sets it
        self.is_suspended = False
        self._deferred: list[Callable[[float], None]] = []  # handlers of link events, which take the time
        self._info = info
        self._outgoing = OutgoingLinks(scheduler, info)
        self._incoming = IncomingLinks(scheduler, info)
        self._routers: dict[str, OtherLoad] = {}  # each with the last load report that it was sent
        self._last_stats = EngineStats()
        self._timing = self._last_timing = StepTiming()
        self._last_load_times = scheduler.queues.loads.times
        self._next_load_report = self._next_timing_report = 0.0

    @property
    def is_idle(self) -> bool:
        """`steps` matters for a data-parallel dummy batch, which has no sequences."""
        scheduler = self.scheduler
        return not (scheduler.sequences or scheduler.transfers.running or scheduler.exports.open or self.steps)

    # New weights and sleep

    def suspend(self, now: float) -> None:
        """Hands every sequence back to its router. Once the engine is idle, nothing touches its weights or its KV.

        Connections and links stay open.
        """
        scheduler = self.scheduler
        self.is_suspended = scheduler.cache.tiers.is_suspended = True
        self._outgoing.revoke_all(now)
        handing_off = (each.sequence for each in scheduler.handoffs.open.values())
        for sequence in dict.fromkeys((*scheduler.waiting, *scheduler.running, *handing_off)):
            self.outbox.send(sequence.owner, protocol.ReservationRevoked(sequence.id))
            scheduler.abort(sequence.id)
        for export in list(scheduler.exports.open.values()):
            self.outbox.send(export.link, TransferFailed(export.request.id, "the source is paused"))
            scheduler.exports.cancel(export.request.id)

    def set_weights(self, weights: str) -> None:
        """The ranks have loaded these weights. No hash of the old ones can match again, in any tier."""
        assert self.is_suspended and self.is_idle
        if weights == self._info.weights:
            return
        ranks = tuple(replace(rank, model=weights) for rank in self._info.ranks)
        self._info = self._outgoing.info = self._incoming.info = replace(self._info, weights=weights, ranks=ranks)
        self.scheduler.cache.clear()
        for router in self._routers:
            self.outbox.send(router, self._info)

    def resume(self, now: float) -> None:
        self.is_suspended = self.scheduler.cache.tiers.is_suspended = False
        deferred, self._deferred = self._deferred, []
        for handle in deferred:
            handle(now)

    # Connections

    def on_router_connected(self, name: str) -> None:
        """Queues the engine's whole state for a new router, beginning with EngineInfo."""
        self._routers[name] = OtherLoad()
        self._outgoing.has_routers = True
        cached = [self._last_load_times, *self.scheduler.cache.all_hashes()]
        self.outbox.messages[name] = [
            self._info,
            self._last_stats,
            self._last_timing,
            *cached,
            *self._outgoing.statuses,
        ]

    def on_router_message(self, router: str, message: EngineRequest, now: float) -> None:
        match message:
            case AddRequest() if self.is_suspended:
                self.outbox.send(router, protocol.ReservationRevoked(message.id))
            case protocol.OpenLink() | protocol.CloseLink() if self.is_suspended:
                self._deferred.append(partial(self.on_router_message, router, message))
            case AddRequest() if message.prompt.weights != self._info.weights:
                self.outbox.send(router, TransferFailed(message.id, "the request is for other weights"))
            case AddRequest() if message.prompt.adapter and message.prompt.adapter not in self.adapters:
                self.outbox.send(router, TransferFailed(message.id, "the engine does not have the request's adapter"))
            case AddRequest() if message.send_to:
                self._outgoing.add_request(message, router, now)
            case AddRequest() if message.receive_from:
                self._incoming.add_request(message, router)
            case AddRequest():
                self.scheduler.add_request(message, router)
            case protocol.Abort():
                self.scheduler.abort(message.id)
                self._outgoing.abort(message.id)
            case protocol.Pixels():
                self.scheduler.on_pixels(message)
            case protocol.OpenLink():
                self._outgoing.open(message.peer, now)
            case protocol.CloseLink():
                self._outgoing.close(message.receiver, now)

    def on_peer_message(self, name: str, message: PeerMessage, now: float) -> None:
        if self.is_suspended:
            self._deferred.append(partial(self.on_peer_message, name, message))
        elif name in self._outgoing.by_name:
            self._outgoing.on_message(name, message, now)
        elif name in self._incoming.by_name:
            self._incoming.on_message(name, message, now)
        elif isinstance(message, protocol.LinkRequest):
            self._incoming.on_request(name, message, now)

    def on_connection_lost(self, name: str, now: float) -> None:
        """When a router is lost, so are its clients, and their sequences are aborted."""
        if self._routers.pop(name, None) is not None:
            self._outgoing.has_routers = bool(self._routers)
            self._outgoing.abort_all(name)
            self.scheduler.abort_all(name)
        elif self.is_suspended:
            self._deferred.append(partial(self.on_connection_lost, name))
        else:
            self._outgoing.on_connection_lost(name, now)
            self._incoming.on_connection_lost(name, now)

    # The ranks' connectors

    def on_connector_event(self, event: ConnectorEvent, now: float) -> None:
        if isinstance(event, LinkReady) and self.is_suspended:
            self._deferred.append(partial(self.on_connector_event, event))
        elif isinstance(event, LinkReady):
            self._outgoing.on_rank_connected(event, now)
            self._incoming.on_rank_connected(event, now)
        elif isinstance(event, DiskChanged):
            self.scheduler.queues.loads.on_disk_changed(event)
        elif transfer := self.scheduler.transfers.running.get(event.id):
            self.scheduler.transfers.on_report(event)
            if isinstance(transfer.command, Send) and isinstance(event, TransferFailed):
                self._outgoing.on_transfer_failed(transfer.command.peer, event, now)

    def advance(self, now: float) -> None:
        """Handles deadlines, and reserves blocks for hand-offs. It may be called while a step is being launched."""
        if not self.is_suspended:
            self._outgoing.advance(now)
            self._incoming.advance(now)
        self.scheduler.advance(now)

    # Steps

    def next_plan(self, now: float) -> StepPlan | None:
        """Deliver the outbox's commands before the plan, and call `on_launched` before calling this again."""
        if now < self.steps.planning_time:
            return None
        return self.lockstep.next_plan(self.scheduler.schedule) if self.lockstep else self.scheduler.schedule()

    def token_masks(self, plan: StepPlan, drafts: Mapping[int, list[int]] | None = None) -> TokenMasks:
        """Call it once every earlier step has finished, as the masks depend on the tokens that those sample."""
        return self.scheduler.token_masks(plan, drafts)

    def on_launched(self, plan: StepPlan, launch_time: float) -> None:
        # Plan the next step only when this one is nearly over, so that a hand-off, a load or a prompt that arrives
        # meanwhile can join it. Steady decoding does not need that, and a pipeline's first stage is free at once.
        scheduler = self.scheduler
        is_worth_waiting = (
            scheduler.handoffs.open
            or scheduler.fetches.open
            or not plan.only_decodes
            or scheduler.transfers.any_running(Direction.LOAD)
        )
        delay = scheduler.chunking.planning_delay(plan) if is_worth_waiting and scheduler.settings.pp == 1 else 0
        self.steps.add(plan, launch_time, delay)
        if launch_time >= self._next_timing_report or not plan.only_decodes:
            self._next_timing_report = launch_time + TIMING_REPORT_SECONDS
            decodes = StepLoad.of((chunk for chunk in plan.chunks if chunk.num_tokens == 1), plan.shared_prefixes)
            self._timing = scheduler.chunking.cost_model.timing(decodes)

    def on_step_finished(self, result: StepResult, now: float, is_timed: bool = True) -> None:
        """Steps finish in order. `is_timed` is false if the caller noticed too late to know its duration."""
        plan, seconds = self.steps.finish_oldest(now)
        self.scheduler.update(plan, result)
        if is_timed:
            self.scheduler.chunking.record(plan, seconds)

    # Output

    def take_messages(self, staging_in_use: int, now: float) -> dict[str, list[Message]]:
        """The messages to send, by connection. The caller drops those for connections that have closed."""
        messages = self.outbox.take_messages()
        # These come first, so a client that has its last token finds the counters and the prefix cache up to date.
        if updates := self._take_updates(staging_in_use):
            for router in self._routers:
                own = messages.setdefault(router, [])
                is_new = bool(own) and isinstance(own[0], EngineInfo)  # EngineInfo must stay first
                messages[router] = own + updates if is_new else updates + own
        if now >= self._next_load_report and (len(self._routers) > 1 or any(self._routers.values())):
            self._next_load_report = now + LOAD_REPORT_SECONDS
            for router, load in self._other_loads().items():
                if load != self._routers[router]:
                    self._routers[router] = load
                    messages.setdefault(router, []).append(load)
        return messages

    def _take_updates(self, staging_in_use: int) -> list[Message]:
        """The updates that go to every router: statistics, prefix cache changes and link statuses."""
        scheduler = self.scheduler
        updates: list[Message] = []
        stats = EngineStats(
            scheduler.cache.num_free_blocks,
            len(scheduler.running),
            len(scheduler.waiting),
            staging_in_use,
            scheduler.counters,
            expert_imbalance=self.expert_imbalance,
        )
        if stats != self._last_stats:
            self._last_stats = replace(stats, counters=copy(stats.counters))
            updates.append(self._last_stats)
        if self._timing != self._last_timing:
            self._last_timing = self._timing
            updates.append(self._timing)
        updates += scheduler.cache.take_changes()
        if scheduler.queues.loads.times != self._last_load_times:
            self._last_load_times = scheduler.queues.loads.times
            updates.append(self._last_load_times)
        if self._outgoing.changes:
            updates += self._outgoing.changes
            self._outgoing.changes = []
        return updates

    def _other_loads(self) -> dict[str, OtherLoad]:
        sequences: Counter[str] = Counter()
        tokens: Counter[str] = Counter()
        for sequence in (*self.scheduler.waiting, *self.scheduler.running):
            sequences[sequence.owner] += 1
            tokens[sequence.owner] += sequence.num_queued_tokens
        num_sequences, num_tokens = sequences.total(), tokens.total()
        return {name: OtherLoad(num_sequences - sequences[name], num_tokens - tokens[name]) for name in self._routers}

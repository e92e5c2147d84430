"""Which sequences hold blocks and which wait for them: admission, growth, preemption and release.

The waiting queue is ordered by priority, and then by `FairQueue`. A sequence may be admitted ahead of the queue's head,
but takes the blocks that the head needs only if its prompt is mostly cached, and only for a limited time. Hand-offs
cannot deadlock: decode hears of a request only after prefill has admitted it, so blocks that decode reserves never wait
for prefill's queue.
"""

import logging
from bisect import insort
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

from disagg.cache.manager import CacheManager, PrefixHit
from disagg.cache.transfers import Direction, Transfers
from disagg.protocol import EngineCounters, ReservationRevoked, Scheduled
from disagg.scheduler.cost_model import CostModel
from disagg.scheduler.export import ExportManager
from disagg.scheduler.fair_queue import FairQueue
from disagg.scheduler.fetch import FetchManager
from disagg.scheduler.handoff import HandoffManager
from disagg.scheduler.kv_forecast import KVForecast
from disagg.scheduler.loading import TierLoads
from disagg.scheduler.mask_jobs import ConstraintManager
from disagg.scheduler.outbox import Outbox
from disagg.scheduler.sequence import Sequence, SequenceStatus
from disagg.scheduler.shared_prefixes import SharedPrefixFinder

log = logging.getLogger(__name__)

QUEUE_ORDER = attrgetter("queue_order")
KEPT_SHARE = 0.75  # with less of its prefix hit left, a waiting sequence has lost it
MAX_YIELD_SECONDS = 20.0  # until it has waited this long, the queue's head lets cached prompts take its blocks


@dataclass
class SequenceQueues:
    max_num_seqs: int
    max_loras: int
    cache: CacheManager
    transfers: Transfers
    handoffs: HandoffManager
    constraints: ConstraintManager
    outbox: Outbox
    counters: EngineCounters
    cost_model: CostModel
    shared_prefixes: SharedPrefixFinder

    def __post_init__(self) -> None:
        self._fair_queue = FairQueue()
        self.forecast = KVForecast()
        self.loads = TierLoads(self.cache, self.transfers, self.counters, self.cost_model, self._has_room)
        shared = self.cache, self.transfers, self.outbox, self.counters
        self.fetches = FetchManager(*shared, self._has_room, partial(self.admit, is_fetching=True), self.finish)
        self.exports = ExportManager(*shared)
        self.now = 0.0
        self.sequences: dict[int, Sequence] = {}
        self.waiting: list[Sequence] = []  # WAITING or PREEMPTED
        self.running: list[Sequence] = []  # RESERVED or RUNNING, in the queue's order; at most max_num_seqs
        self.removed_ids: list[int] = []  # sequences that the next plan tells the runner to drop

    def add(self, sequence: Sequence, is_retry: bool) -> None:
        self.sequences[sequence.id] = sequence
        sequence.arrival_time = self.now
        if not is_retry:
            sequence.queue_order = (sequence.params.priority, self._fair_queue.join(sequence.tenant, sequence))
        if self.running or self.waiting:  # the estimate serves only to order prompts
            hit = self.cache.find_prefix(sequence.block_hashes, sequence.max_reusable_tokens, include_tier=True)
            sequence.num_expected_cached_tokens = hit.num_tokens
        insort(self.waiting, sequence, key=QUEUE_ORDER)

    def admit_receivers(self) -> None:
        """Reserves blocks for incoming hand-offs, in order. They use no token budget, so they may overtake prompts."""
        if not self.handoffs.open:
            return
        for sequence in list(filter(self.handoffs.is_receiving, self.with_adapter_slots())):
            if not self.admit(sequence, self.find_prefix(sequence)):
                break

    def find_prefix(self, sequence: Sequence) -> PrefixHit:
        num_received = sequence.num_submitted_tokens if self.handoffs.is_receiving(sequence) else 0
        return self.cache.find_prefix(sequence.block_hashes, sequence.max_reusable_tokens, num_received)

    def _has_room(self, sequence: Sequence, hit: PrefixHit) -> bool:
        """Whether there is a batch slot and blocks for all its tokens, with room left for the decodes to grow."""
        is_overtaking = sequence is not self.waiting[0]  # it must leave a slot and blocks for the queue's head
        if len(self.running) + is_overtaking >= self.max_num_seqs:
            return False
        if sequence.adapter and sequence not in self.with_adapter_slots():
            return False
        is_mostly_cached = 2 * hit.num_tokens >= len(sequence.token_ids)
        leaves_blocks = is_overtaking and not (is_mostly_cached and self._head_yields())
        reserved_tokens = len(self.waiting[0].token_ids) if leaves_blocks else 0
        growing = [other for other in self.running if not other.is_prefill_only]
        growth = self.forecast.peak_growth([*growing, sequence])
        return self.cache.can_allocate(hit, len(sequence.token_ids), len(growing), reserved_tokens, growth)

    def with_adapter_slots(self) -> list[Sequence]:
        """The waiting sequences, without those that wait for an adapter slot. Those must not hold up the base model's.

        Slots are claimed in the queue's order, or busy adapters could keep another out for ever.
        """
        if not self.max_loras:
            return self.waiting
        claimed = {each.adapter for each in self.running if each.adapter}
        found = []
        for each in self.waiting:
            if each.adapter:
                claimed.add(each.adapter)
            if not each.adapter or len(claimed) <= self.max_loras:
                found.append(each)
        return found

    def _head_yields(self) -> bool:
        """The blocks that the head waits for may hold the very KV of those behind it, which should use it first."""
        head = self.waiting[0]
        return head.is_new and self.now - head.arrival_time < MAX_YIELD_SECONDS

    def return_if_evicted(self, sequence: Sequence, hit: PrefixHit) -> bool:
        """Gives a sequence back to its router if it came with a long prefix hit, which has been evicted as it waited.

        The router may know a better place for it now, and holds it if the caches are thrashing.
        """
        least = KEPT_SHARE * sequence.num_expected_cached_tokens
        if (
            hit.num_tokens >= least
            or not sequence.is_new
            or 2 * sequence.num_expected_cached_tokens < len(sequence.token_ids)
        ):
            return False
        anywhere = self.cache.find_prefix(sequence.block_hashes, sequence.max_reusable_tokens, include_tier=True)
        if anywhere.num_tokens >= least:
            return False
        self.outbox.send(sequence.owner, ReservationRevoked(sequence.id))
        self.finish(sequence)
        return True

    def admit(self, sequence: Sequence, hit: PrefixHit, is_fetching: bool = False) -> bool:
        if not self._has_room(sequence, hit):
            return False
        is_receiving = self.handoffs.is_receiving(sequence)
        can_share = is_receiving and self.cache.handoffs_reuse_prefixes
        if can_share and self.handoffs.should_wait_for_prefix(sequence, hit.num_tokens, self.waiting):
            return False

        sequence.allocation = self.cache.allocate(hit, len(sequence.token_ids))
        sequence.num_computed_tokens = hit.num_received_tokens if is_fetching else hit.num_tokens
        if not is_receiving and sequence.status is SequenceStatus.WAITING:
            self.outbox.send(sequence.owner, Scheduled(sequence.id, sequence.num_computed_tokens))
            if not is_fetching:  # a fetch is counted once it has succeeded
                self.counters.prompt_tokens_cached += hit.num_tokens
                self.loads.count_hit(sequence, hit)
        if sequence.status is SequenceStatus.WAITING:
            self.handoffs.on_admitted(sequence)
        self._leave_waiting(sequence)
        insort(self.running, sequence, key=QUEUE_ORDER)
        self.shared_prefixes.add(sequence)
        sequence.set_status(SequenceStatus.RESERVED if hit.num_received_tokens else SequenceStatus.RUNNING)
        return True

    def grow_running(self, has_steps_in_flight: bool) -> bool:
        """Gives a block to each sequence that has filled its last.

        If blocks run out, it revokes the blocks of transfers between engines, and then preempts running sequences,
        last in order first.
        Returns False if it must first wait for transfers to unpin blocks, or for steps that may use a victim's blocks.
        """
        full = [
            sequence
            for sequence in self.running
            if sequence.num_computed_tokens + sequence.num_pending_drafts == sequence.blocks.capacity
            and sequence.num_schedulable_tokens
        ]
        while not self.cache.can_append([sequence.blocks for sequence in full]):
            if self.transfers.any_running(Direction.LOAD, Direction.STORE):
                return False
            if self.exports.revoke_one():
                continue
            if reserved := next(filter(self._is_revocable, reversed(self.running)), None):
                self._revoke(reserved)
                continue
            if has_steps_in_flight:
                return False
            victim = next(
                sequence
                for sequence in reversed(self.running)
                if sequence.num_schedulable_tokens and not sequence.is_prefill_only
            )
            self.preempt(victim, "KV blocks ran out")
            if victim in full:
                full.remove(victim)
        for sequence in full:
            self.cache.append_block(sequence.blocks)
        return True

    def _is_revocable(self, sequence: Sequence) -> bool:
        return self.handoffs.awaits_first_token(sequence) or self.fetches.has_blocks(sequence)

    def _revoke(self, sequence: Sequence) -> None:
        """Takes back a transfer's blocks. Frames may be in flight, so the router must retry under a new id."""
        log.info("request %s loses its reserved KV blocks to running sequences", sequence.request_id)
        self.counters.preemptions += 1
        self.outbox.send(sequence.owner, ReservationRevoked(sequence.id))
        self.finish(sequence)

    def preempt(self, sequence: Sequence, reason: str) -> None:
        num_lost = sequence.num_computed_tokens
        log.info("request %s is preempted after %d tokens: %s", sequence.request_id, num_lost, reason)
        self.counters.preemptions += 1
        self._leave_running(sequence)
        self.cache.free(sequence.blocks)
        sequence.allocation = None
        sequence.most_computed_tokens = max(sequence.most_computed_tokens, num_lost)
        sequence.num_computed_tokens = sequence.num_overtaking_tokens = 0
        sequence.accepted_tokens = ()
        sequence.must_restart = False
        if sequence.prompt_logprobs:
            sequence.prompt_logprobs.clear()
        sequence.set_status(SequenceStatus.PREEMPTED)
        insort(self.waiting, sequence, key=QUEUE_ORDER)

    def finish(self, sequence: Sequence, keep_handoff: bool = False) -> None:
        if not keep_handoff:
            self.handoffs.cancel(sequence.id)
        self.fetches.cancel(sequence.id)
        if sequence.status in (SequenceStatus.WAITING, SequenceStatus.PREEMPTED):
            self._leave_waiting(sequence)
        else:
            self._leave_running(sequence)
        sequence.set_status(SequenceStatus.FINISHED)
        if sequence.constraint:
            self.constraints.release(sequence.constraint)
        self.free_if_unused(sequence)

    def _leave_waiting(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        self.loads.forget(sequence)
        self._fair_queue.leave(sequence.tenant, sequence)

    def _leave_running(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.shared_prefixes.remove(sequence)
        if sequence.capacity_in_runner:
            self.removed_ids.append(sequence.id)
            sequence.capacity_in_runner = 0

    def free_if_unused(self, sequence: Sequence) -> None:
        if sequence.num_steps_in_flight:
            return
        del self.sequences[sequence.id]
        if sequence.allocation:
            self.cache.free(sequence.allocation)

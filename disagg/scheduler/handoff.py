"""The scheduler's side of hand-offs: it starts their transfers, and exchanges messages with the other engine.

A hand-off's transfer starts once its sequence has blocks. The hand-off is complete when the KV has moved and the first
token is known. On prefill, the sequence finishes at that token, and the transfer keeps its blocks pinned for as long as
it needs them. On decode, the sequence waits for both, and then starts to decode.
"""

import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

from disagg.cache.manager import CacheManager
from disagg.cache.transfers import Direction, Outcome, Transfer, Transfers
from disagg.protocol import BlocksReserved, EngineCounters, FirstToken, KVReceived, StartTransfer
from disagg.scheduler.outbox import Outbox
from disagg.scheduler.sequence import Sequence, SequenceStatus
from kv_transfer.messages import Receive, Send, SendFrom, StartDeadline, TransferFailed

log = logging.getLogger(__name__)


@dataclass
class Handoff:
    sequence: Sequence
    link: str  # the connection to the other engine
    has_transferred: bool = False
    receiver_cached_tokens: int | None = None  # known on prefill once StartTransfer has come
    first_token: int | None = None


@dataclass
class HandoffManager:
    cache: CacheManager
    transfers: Transfers
    outbox: Outbox
    counters: EngineCounters
    start_decoding: Callable[[Sequence, int], None]  # takes a sequence that has its KV, and its first token
    abort: Callable[[int], None]
    open: dict[int, Handoff] = field(default_factory=dict)  # by id, which its sequence and its transfer share

    # From the scheduler

    def is_receiving(self, sequence: Sequence) -> bool:
        return sequence.id in self.open and not sequence.is_prefill_only

    def awaits_first_token(self, sequence: Sequence) -> bool:
        """Whether prefill is still computing this sequence's prompt, as far as this engine knows."""
        return self.is_receiving(sequence) and self.open[sequence.id].first_token is None

    def should_wait_for_prefix(self, sequence: Sequence, num_cached: int, waiting: Iterable[Sequence]) -> bool:
        """Whether a running hand-off brings most of what this sequence lacks, so that waiting saves a transfer.

        A sequence that waits blocks those behind it, so it waits only if every waiting sequence shares that prefix.
        """
        first_missing = num_cached // self.cache.groups.block_size
        end = sequence.block_hashes.num_full_blocks(sequence.max_reusable_tokens)
        if first_missing >= end:
            return False
        middle = (first_missing + end) // 2

        def shares_prefix(other: Sequence) -> bool:
            is_long_enough = len(other.token_ids) // self.cache.groups.block_size > middle
            return is_long_enough and other.block_hashes[middle] == sequence.block_hashes[middle]

        arriving = (each.sequence for each in self.open.values() if each.sequence.status is SequenceStatus.RESERVED)
        return any(map(shares_prefix, arriving)) and all(map(shares_prefix, waiting))

    def on_admitted(self, sequence: Sequence) -> None:
        """Starts the transfer of a sequence that has just been given its first blocks, if it has a hand-off."""
        handoff = self.open.get(sequence.id)
        if handoff is None:
            return
        pins = ExitStack()
        pins.callback(self.cache.free, self.cache.pin(sequence.blocks))
        on_end = partial(self._on_transfer_ended, handoff)
        block_tables = self.cache.groups.transfer_blocks(sequence.blocks.to_bytes())
        ends = self.cache.groups.transfer_ends(sequence.num_submitted_tokens)
        if sequence.is_prefill_only:
            send = Send(sequence.id, handoff.link, block_tables, ends)
            self.transfers.start(Transfer(Direction.SEND, send, pins, on_end))
        else:
            starts = self.cache.groups.transfer_starts(sequence.num_computed_tokens, sequence.num_submitted_tokens)
            receive = Receive(sequence.id, handoff.link, block_tables, starts, ends)
            self.transfers.start(Transfer(Direction.RECEIVE, receive, pins, on_end))
            self.outbox.send(handoff.link, StartTransfer(sequence.id, sequence.num_computed_tokens))
            self.outbox.send(sequence.owner, BlocksReserved(sequence.id))

    def cancel(self, handoff_id: int) -> None:
        """Ends a hand-off at any stage, if it is open."""
        if self.open.pop(handoff_id, None):
            self.transfers.cancel(handoff_id)

    def fail_all(self, link: str, reason: str) -> None:
        for handoff in [each for each in self.open.values() if each.link == link]:
            self._fail(handoff, reason)

    # From the other engine

    def on_start_transfer(self, message: StartTransfer) -> None:
        """Decode hears of a request only after prefill has admitted it, so the Send is already open."""
        if handoff := self.open.get(message.id):
            handoff.receiver_cached_tokens = message.cached_tokens
            starts = self.cache.groups.transfer_starts(message.cached_tokens, handoff.sequence.num_submitted_tokens)
            self.outbox.to_connectors.append(SendFrom(message.id, starts))
            self._forward_first_token(handoff)

    def on_first_token(self, message: FirstToken) -> None:
        """Prefill's own scheduler calls this too, when it has sampled the token."""
        if handoff := self.open.get(message.id):
            handoff.first_token = message.token
            if handoff.sequence.is_prefill_only:
                self._forward_first_token(handoff)
            elif not handoff.has_transferred:  # prefill has computed everything, so the remaining frames are due
                self.outbox.to_connectors.append(StartDeadline(message.id))
            self._close_if_complete(handoff)

    def _forward_first_token(self, handoff: Handoff) -> None:
        """Decode would ignore the token before it knows the sequence, and only StartTransfer shows that it does."""
        if handoff.first_token is not None and handoff.receiver_cached_tokens is not None:
            self.outbox.send(handoff.link, FirstToken(handoff.sequence.id, handoff.first_token))

    def _on_transfer_ended(self, handoff: Handoff, outcome: Outcome) -> None:
        if isinstance(outcome, TransferFailed):
            self._fail(handoff, outcome.reason)
            return
        handoff.has_transferred = True
        sequence = handoff.sequence
        if sequence.is_prefill_only:
            self.counters.kv_bytes_sent += outcome.num_bytes
        else:
            self.counters.kv_bytes_received += outcome.num_bytes
            self.counters.kv_tokens_received += sequence.num_submitted_tokens - sequence.num_computed_tokens
        self._close_if_complete(handoff)

    def _close_if_complete(self, handoff: Handoff) -> None:
        if handoff.has_transferred and handoff.first_token is not None:
            del self.open[handoff.sequence.id]
            if not handoff.sequence.is_prefill_only:
                self._report(handoff, KVReceived(handoff.sequence.id))
                self.start_decoding(handoff.sequence, handoff.first_token)

    def _fail(self, handoff: Handoff, reason: str) -> None:
        log.warning("request %s: the KV transfer failed: %s", handoff.sequence.request_id, reason)
        self._report(handoff, TransferFailed(handoff.sequence.id, reason))
        self.abort(handoff.sequence.id)

    def _report(self, handoff: Handoff, outcome: KVReceived | TransferFailed) -> None:
        """Tells the router. Decode also tells prefill, which tracks the health of the link."""
        owner = handoff.sequence.owner
        self.outbox.send(owner, outcome)
        if not handoff.sequence.is_prefill_only and handoff.link != owner:
            self.outbox.send(handoff.link, outcome)

"""The scheduler's side of hand-offs: one record for each, and the policy for when KV moves.

It turns the other engine's messages into commands for every rank's connector, and collects the ranks' answers. The
scheduler tells it when a sequence gets blocks or ends, and asks it which hand-offs have finished.
"""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

from disagg.cache.groups import CacheGroups
from disagg.protocol import BlocksReserved, EngineCounters, FirstToken, KVReceived, StartTransfer
from disagg.scheduler.outbox import Outbox
from disagg.scheduler.sequence import Sequence
from kv_transfer import messages

log = logging.getLogger(__name__)


class HandoffState(Enum):
    QUEUED = auto()  # the sequence has no blocks yet
    TRANSFERRING = auto()  # open in every rank's connector
    TRANSFERRED = auto()
    FAILED = auto()


@dataclass
class Handoff:
    sequence: Sequence
    link: str  # the connection to the other engine
    state: HandoffState = HandoffState.QUEUED
    peer_cached_tokens: int | None = None  # when sending: from StartTransfer
    first_token: int | None = None
    num_ranks_done: int = 0
    num_bytes: int = 0

    @property
    def is_sending(self) -> bool:
        return self.sequence.sends_kv

    @property
    def is_finished(self) -> bool:
        if self.state is HandoffState.TRANSFERRED:
            return self.first_token is not None
        return self.state is HandoffState.FAILED


class HandoffManager:
    def __init__(self, groups: CacheGroups, num_ranks: int, outbox: Outbox, counters: EngineCounters) -> None:
        self._groups = groups
        self._num_ranks = num_ranks
        self._outbox = outbox
        self._counters = counters
        self._handoffs: dict[int, Handoff] = {}
        self._finished: list[Handoff] = []

    # From the scheduler

    def add(self, sequence: Sequence, link: str) -> None:
        self._handoffs[sequence.id] = Handoff(sequence, link)

    def is_open(self, sequence: Sequence) -> bool:
        return sequence.id in self._handoffs

    @property
    def any_open(self) -> bool:
        return bool(self._handoffs)

    def is_receiving(self, sequence: Sequence) -> bool:
        return self.is_open(sequence) and not sequence.sends_kv

    def awaits_first_token(self, sequence: Sequence) -> bool:
        """Whether prefill is still computing this sequence's prompt, as far as this engine knows."""
        return self.is_receiving(sequence) and self._handoffs[sequence.id].first_token is None

    def should_wait_for_prefix(self, sequence: Sequence, num_cached: int, waiting: Iterable[Sequence]) -> bool:
        """Whether to wait for an older hand-off that brings most of what this sequence lacks.

        The common prefix then moves only once. But the queue keeps its order, so this holds only if every waiting
        sequence has that prefix too.
        """
        first_missing = num_cached // self._groups.block_size
        end = sequence.block_hashes.num_full_blocks(sequence.max_reusable_tokens)
        if first_missing >= end:
            return False
        middle = (first_missing + end) // 2

        def shares_prefix(other: Sequence) -> bool:
            is_long_enough = len(other.token_ids) // self._groups.block_size > middle
            return is_long_enough and other.block_hashes[middle] == sequence.block_hashes[middle]

        arriving = (
            handoff.sequence
            for handoff in self._handoffs.values()
            if not handoff.is_sending and handoff.state is not HandoffState.QUEUED
        )
        return any(map(shares_prefix, arriving)) and all(map(shares_prefix, waiting))

    def on_allocated(self, sequence: Sequence) -> None:
        """The sequence has its blocks, so the connectors can open its hand-off."""
        handoff = self._handoffs[sequence.id]
        handoff.state = HandoffState.TRANSFERRING
        block_tables = self._groups.transfer_blocks(sequence.blocks.to_bytes())
        ends = self._groups.transfer_ends(sequence.num_submitted_tokens)
        if handoff.is_sending:
            self._outbox.to_connectors.append(messages.Send(sequence.id, handoff.link, block_tables, ends))
            self._start_sending_if_ready(handoff)
        else:
            starts = self._groups.transfer_starts(sequence.num_computed_tokens, sequence.num_submitted_tokens)
            self._outbox.to_connectors.append(messages.Receive(sequence.id, handoff.link, block_tables, starts, ends))
            self._outbox.send(handoff.link, StartTransfer(sequence.id, sequence.num_computed_tokens))
            self._outbox.send(sequence.owner, BlocksReserved(sequence.id))

    def release(self, sequence: Sequence) -> None:
        """Ends the sequence's hand-off, if it has one, at any stage."""
        handoff = self._handoffs.pop(sequence.id, None)
        if handoff and handoff.state is HandoffState.TRANSFERRING:
            self._outbox.to_connectors.append(messages.Release(sequence.id))

    def take_finished(self) -> list[Handoff]:
        """The hand-offs that have succeeded or failed since the last call."""
        finished = [handoff for handoff in self._finished if self._handoffs.pop(handoff.sequence.id, None)]
        self._finished.clear()
        return finished

    def fail_all(self, link: str, reason: str) -> None:
        for handoff in [each for each in self._handoffs.values() if each.link == link and not each.is_finished]:
            self._fail(handoff, reason)

    # From the other engine

    def on_start_transfer(self, message: StartTransfer) -> None:
        if handoff := self._handoffs.get(message.id):
            handoff.peer_cached_tokens = message.cached_tokens
            self._start_sending_if_ready(handoff)
            self._pass_on_first_token(handoff)

    def on_first_token(self, message: FirstToken) -> None:
        """On the sending side, it comes from this engine's own step."""
        handoff = self._handoffs.get(message.id)
        if handoff is None or handoff.state is HandoffState.FAILED:
            return
        handoff.first_token = message.token
        if handoff.is_sending:
            self._pass_on_first_token(handoff)
        elif handoff.state is HandoffState.TRANSFERRING:  # prefill has computed everything, so frames are now due
            self._outbox.to_connectors.append(messages.StartDeadline(message.id))
        self._note_if_finished(handoff)

    # From the ranks' connectors

    def on_rank_done(self, event: messages.TransferDone) -> None:
        """A transfer is done when every rank's part is."""
        handoff = self._handoffs.get(event.handoff)
        if handoff is None or handoff.state is not HandoffState.TRANSFERRING:
            return
        handoff.num_ranks_done += 1
        handoff.num_bytes += event.num_bytes
        if handoff.num_ranks_done < self._num_ranks:
            return
        handoff.state = HandoffState.TRANSFERRED
        sequence = handoff.sequence
        if handoff.is_sending:
            self._counters.kv_bytes_sent += handoff.num_bytes
        else:
            self._counters.kv_bytes_received += handoff.num_bytes
            self._counters.kv_tokens_received += sequence.num_submitted_tokens - sequence.num_computed_tokens
        self._note_if_finished(handoff)

    def on_rank_failed(self, event: messages.TransferFailed) -> str | None:
        """A transfer has failed when any rank's part has. Returns its link, if this is the first news of that."""
        handoff = self._handoffs.get(event.handoff)
        if handoff is None or handoff.state is not HandoffState.TRANSFERRING:
            return None
        self._fail(handoff, event.reason)
        return handoff.link

    def _fail(self, handoff: Handoff, reason: str) -> None:
        sequence = handoff.sequence
        log.warning("request %s: the KV transfer failed: %s", sequence.request_id, reason)
        if handoff.state is HandoffState.TRANSFERRING:
            self._outbox.to_connectors.append(messages.Release(sequence.id))
        handoff.state = HandoffState.FAILED
        self._report(handoff, messages.TransferFailed(sequence.id, reason))
        self._note_if_finished(handoff)

    def _report(self, handoff: Handoff, outcome: KVReceived | messages.TransferFailed) -> None:
        """The receiver also tells the sender, which judges the link."""
        owner = handoff.sequence.owner
        self._outbox.send(owner, outcome)
        if not handoff.is_sending and handoff.link != owner:
            self._outbox.send(handoff.link, outcome)

    def _start_sending_if_ready(self, handoff: Handoff) -> None:
        if handoff.state is HandoffState.TRANSFERRING and handoff.peer_cached_tokens is not None:
            starts = self._groups.transfer_starts(handoff.peer_cached_tokens, handoff.sequence.num_submitted_tokens)
            self._outbox.to_connectors.append(messages.SendFrom(handoff.sequence.id, starts))

    def _pass_on_first_token(self, handoff: Handoff) -> None:
        """Only StartTransfer shows that the receiver knows of the sequence."""
        if handoff.first_token is not None and handoff.peer_cached_tokens is not None:
            self._outbox.send(handoff.link, FirstToken(handoff.sequence.id, handoff.first_token))

    def _note_if_finished(self, handoff: Handoff) -> None:
        if handoff.is_finished:
            self._finished.append(handoff)
            if handoff.state is HandoffState.TRANSFERRED and not handoff.is_sending:
                self._report(handoff, KVReceived(handoff.sequence.id))

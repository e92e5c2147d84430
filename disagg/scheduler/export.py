"""Exports: sending a cached prefix to an engine that fetches it (see fetch.py).

An export never waits for blocks that sequences hold, and gives its own back if they need them. So two engines that
fetch from each other cannot deadlock.
"""

from array import array
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

from disagg.cache.manager import Allocation, CacheManager
from disagg.cache.transfers import Direction, Outcome, Transfer, Transfers
from disagg.prompt import BlockHashes
from disagg.protocol import EngineCounters, PrefixOffer, PrefixRequest, StartTransfer
from disagg.scheduler.fetch import ANSWER_SECONDS
from disagg.scheduler.outbox import Outbox
from kv_transfer.messages import Send, SendFrom, TransferFailed


@dataclass
class Export:
    request: PrefixRequest
    link: str
    block_hashes: BlockHashes
    deadline: float  # for the receiver to accept the offer
    num_growing: int  # running sequences, for each of which a load must leave a block
    awaits_room: bool = False  # its load starts once the blocks that it evicts have been written back
    load: int | None = None  # the id of the transfer that brings the prefix from a cache tier
    blocks: Allocation | None = None  # once it has been offered
    num_tokens: int = 0
    # A block enters the prefix cache when its step is planned. So the steps planned before the offer must finish first.
    num_steps_to_wait: int = 0
    receiver_cached_tokens: int | None = None  # known once the offer is accepted


@dataclass
class ExportManager:
    cache: CacheManager
    transfers: Transfers
    outbox: Outbox
    counters: EngineCounters
    open: dict[int, Export] = field(default_factory=dict)  # by id, which its transfer shares

    # From the other engine

    def on_request(self, request: PrefixRequest, link: str, now: float, num_growing: int) -> None:
        prompt = request.prompt
        block_hashes = BlockHashes(
            prompt.root_hash, array("i", prompt.data), self.cache.groups.block_size, prompt.images
        )
        self.open[request.id] = Export(request, link, block_hashes, now + ANSWER_SECONDS, num_growing)
        self._start_load(self.open[request.id])

    def on_start_transfer(self, message: StartTransfer) -> None:
        if export := self.open.get(message.id):
            export.receiver_cached_tokens = message.cached_tokens

    def cancel(self, export_id: int) -> None:
        """Ends an export at any stage, if it is open."""
        if export := self.open.pop(export_id, None):
            self.transfers.cancel(export_id)
            if export.blocks:
                self.cache.free(export.blocks)

    def cancel_all(self, link: str) -> None:
        for export in [each for each in self.open.values() if each.link == link]:
            self.cancel(export.request.id)

    # From the scheduler

    def advance(self, now: float, num_steps_in_flight: int) -> None:
        for export_id, export in list(self.open.items()):
            if export.receiver_cached_tokens is not None:
                if not export.num_steps_to_wait and export_id not in self.transfers.running:
                    self._send(export, export.receiver_cached_tokens)
            elif now >= export.deadline:
                self._fail(export, f"the fetch did not start within {ANSWER_SECONDS:g} s")
            elif not export.blocks:
                if export.awaits_room:
                    self._start_load(export)
                if not export.awaits_room and export.load not in self.transfers.running:
                    self._offer(export, num_steps_in_flight)

    def on_step_finished(self) -> None:
        for export in self.open.values():
            export.num_steps_to_wait = max(export.num_steps_to_wait - 1, 0)

    def revoke_one(self) -> bool:
        """Takes back the blocks of the latest export. Returns False if none has any."""
        export = next((each for each in reversed(self.open.values()) if each.blocks), None)
        if export:
            self._fail(export, "the source needed the blocks for its own sequences")
        return export is not None

    def _start_load(self, export: Export) -> None:
        """Loads the part of the prefix that only the cache tiers have, if it fits."""
        cache, request = self.cache, export.request
        on_device = cache.find_prefix(export.block_hashes, len(request.prompt))
        anywhere = cache.find_prefix(export.block_hashes, len(request.prompt), include_tier=True)
        is_longer = anywhere.num_tokens > max(on_device.num_tokens, request.cached_tokens)
        size = anywhere.num_tokens
        export.awaits_room = is_longer and cache.fits(anywhere, size, export.num_growing, reserved_tokens=0)
        if export.awaits_room and cache.can_allocate(anywhere, size, export.num_growing, reserved_tokens=0):
            load = cache.load(anywhere)
            self.transfers.start(load)
            export.load, export.awaits_room = load.command.id, False

    def _offer(self, export: Export, num_steps_in_flight: int) -> None:
        request = export.request
        hit = self.cache.find_prefix(export.block_hashes, len(request.prompt))
        if hit.num_tokens > request.cached_tokens:
            export.blocks, export.num_tokens = self.cache.allocate(hit, hit.num_tokens), hit.num_tokens
            export.num_steps_to_wait = num_steps_in_flight
        else:
            del self.open[request.id]
        self.outbox.send(export.link, PrefixOffer(request.id, export.num_tokens))

    def _send(self, export: Export, num_cached: int) -> None:
        assert export.blocks
        groups, export_id = self.cache.groups, export.request.id
        tables, ends = groups.transfer_blocks(export.blocks.to_bytes()), groups.transfer_ends(export.num_tokens)
        send = Send(export_id, export.link, tables, ends, is_computed=True)
        self.transfers.start(Transfer(Direction.SEND, send, ExitStack(), partial(self._on_transfer_ended, export)))
        self.outbox.to_connectors.append(SendFrom(export_id, groups.transfer_starts(num_cached, export.num_tokens)))

    def _on_transfer_ended(self, export: Export, outcome: Outcome) -> None:
        if isinstance(outcome, TransferFailed):
            self._fail(export, outcome.reason)
        else:
            self.counters.kv_bytes_sent += outcome.num_bytes
            self.cancel(outcome.id)

    def _fail(self, export: Export, reason: str) -> None:
        self.outbox.send(export.link, TransferFailed(export.request.id, reason))
        self.cancel(export.request.id)

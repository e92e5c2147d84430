"""The cache tier in host memory. This module decides what to copy, and kv_transfer/host_store.py copies it."""

import itertools
import logging
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from functools import partial

from disagg.cache.block_pool import BlockPool
from disagg.cache.transfers import Direction, Outcome, Transfer
from disagg.prompt import short_hash
from kv_transfer.messages import BlockCopy, CopyBlocks, TransferDone

log = logging.getLogger(__name__)

FIRST_TRANSFER_ID = 1 << 63  # above the id of every hand-off, which is an int64


class HostCache:
    """Implements `Tier`, with a block pool for each cache group."""

    def __init__(self, device_pools: Sequence[BlockPool], pool_sizes: Sequence[int]) -> None:
        self._device_pools = device_pools
        self.pools = [BlockPool(size) for size in pool_sizes]
        self._ids = itertools.count(FIRST_TRANSFER_ID)
        # For each group, the blocks being copied in either direction, so that a shared prefix is copied only once.
        self._copying: list[dict[bytes, Transfer]] = [{} for _ in pool_sizes]

    def hashes(self, group: int) -> Collection[bytes]:
        return self.pools[group].hashes

    def watch(self, group: int, changes: set[bytes]) -> None:
        self.pools[group].changes = changes

    def load(self, hashes: Sequence[list[bytes]]) -> Transfer:
        missing = [pool.missing(own) for pool, own in zip(self._device_pools, hashes, strict=True)]
        to_copy = [[each for each in own if each not in self._copying[group]] for group, own in enumerate(missing)]
        if not any(to_copy):  # loads finish in order, so the caller waits for the last of those that it needs
            loads = (self._copying[group][each] for group, own in enumerate(missing) for each in own)
            return max(loads, key=lambda load: load.command.id)
        pins = ExitStack()
        for pool, own in zip(self._device_pools, hashes, strict=True):
            _pin(pins, pool, list(filter(None, pool.look_up(own))), 0)
        return self._copy(Direction.LOAD, to_copy, pins)

    def store(self, hashes: Sequence[Iterable[bytes]]) -> Transfer | None:
        to_copy = [
            [each for each in pool.missing(own) if each not in copying][: pool.num_free]
            for pool, copying, own in zip(self.pools, self._copying, hashes, strict=True)
        ]
        return self._copy(Direction.STORE, to_copy, ExitStack()) if any(to_copy) else None

    def touch(self, group: int, hashes: Iterable[bytes]) -> None:
        pool = self.pools[group]
        pool.free(pool.allocate(pool.find(hashes), 0))

    def forget(self, group: int, hashes: Iterable[bytes]) -> None:
        for block_hash in hashes:
            self.pools[group].uncache(block_hash)
            self._copying[group].pop(block_hash, None)

    def _copy(self, direction: Direction, hashes: list[list[bytes]], pins: ExitStack) -> Transfer:
        """Pins the source blocks, and allocates target blocks. Those enter their prefix cache in `_on_end`."""
        to_host = direction is Direction.STORE
        copies: dict[BlockCopy, bytes] = {}
        for group, (device, host, own) in enumerate(zip(self._device_pools, self.pools, hashes, strict=True)):
            source, target = (device, host) if to_host else (host, device)
            sources, targets = _pin(pins, source, source.find(own), 0), _pin(pins, target, [], len(own))
            blocks = (sources, targets) if to_host else (targets, sources)
            copies.update(zip(map(partial(BlockCopy, group), *blocks, map(short_hash, own)), own, strict=True))
        command = CopyBlocks(next(self._ids), to_host, tuple(copies))
        transfer = Transfer(direction, command, pins, partial(self._on_end, to_host, copies))
        for copying, own in zip(self._copying, hashes, strict=True):
            copying.update(dict.fromkeys(own, transfer))
        return transfer

    def _on_end(self, to_host: bool, copies: dict[BlockCopy, bytes], outcome: Outcome) -> None:
        assert isinstance(outcome, TransferDone), "a copy never fails as a whole: it reports its damaged blocks"
        if outcome.damaged:
            log.warning("%d blocks in host memory failed their checksums, and will be recomputed", len(outcome.damaged))
        for copy, block_hash in copies.items():
            copying = self._copying[copy.group]
            if block_hash not in copying or copying[block_hash].command.id != outcome.id:  # it was forgotten meanwhile
                continue
            del copying[block_hash]
            if to_host:
                self.pools[copy.group].cache(copy.host_block, block_hash)
            elif copy in outcome.damaged:
                self.pools[copy.group].uncache(block_hash)
            else:
                self._device_pools[copy.group].cache(copy.device_block, block_hash)


def _pin(pins: ExitStack, pool: BlockPool, cached: list[int], num_new: int) -> list[int]:
    """Like `pool.allocate`, but the blocks are freed when `pins` is closed."""
    blocks = pool.allocate(cached, num_new)
    pins.callback(pool.free, blocks)
    return blocks

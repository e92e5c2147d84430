"""An engine's cache tiers together: loads that draw on both, and what the routers are told about them."""

import logging
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import filterfalse
from typing import NamedTuple

from disagg.cache.block_pool import BlockPool
from disagg.cache.disk_cache import DiskCache
from disagg.cache.host_cache import HostCache
from disagg.cache.host_index import HostIndex
from disagg.cache.tier import DeviceCache, Tier
from disagg.cache.transfers import Direction, Outcome, Transfer
from disagg.prompt import short_hash
from kv_transfer.messages import CopyBlocks, TransferDone

log = logging.getLogger(__name__)


class TierSetup(NamedTuple):
    """Each field has an entry for each cache group, or none if the engine lacks that tier."""

    host_indexes: Sequence[HostIndex] = ()
    host_block_seconds: Sequence[float] = ()  # to load a block
    segment_blocks: Sequence[int] = ()  # the most blocks in a segment on disk


class _Load(NamedTuple):
    tier: Tier
    group: int
    hashes: list[bytes]
    device_blocks: list[int]


class Tiers:
    def __init__(self, pools: Sequence[BlockPool], setup: TierSetup) -> None:
        self.device = DeviceCache(pools)
        self.host = HostCache(self.device, setup.host_indexes) if setup.host_indexes else None
        self.disk = DiskCache(self.device, setup.segment_blocks) if setup.segment_blocks else None
        self.all: list[Tier] = [tier for tier in (self.host, self.disk) if tier]  # the quickest first
        self.host_block_seconds = setup.host_block_seconds or [0.0] * len(pools)
        self.is_suspended = False  # it starts no write, as a rank may have released its KV memory
        # For each group, the blocks being loaded, so that a shared prefix is copied only once.
        self._loading: list[dict[bytes, Transfer]] = [{} for _ in pools]

    def advance(self, now: float) -> None:
        self.device.now = now
        for tier in () if self.is_suspended else self.all:
            tier.advance()

    def flush(self, is_late: bool) -> None:
        """The engine is about to stop, so it stores all that it can. Once it is late, it starts no more disk writes."""
        if self.host:
            self.host.flush()
        if self.disk:
            self.disk.flush(is_late)

    def load(self, hashes: Sequence[list[bytes]]) -> Transfer:
        """Loads the blocks of each group that the device lacks, and pins the others. The device must have room.

        If all of them are being loaded already, it returns one of those transfers, which is running.
        """
        pools = self.device.pools
        missing = [pool.missing(own) for pool, own in zip(pools, hashes, strict=True)]
        unstarted = [list(filterfalse(self._loading[group].__contains__, own)) for group, own in enumerate(missing)]
        if any(missing) and not any(unstarted):
            running = (self._loading[group][each] for group, own in enumerate(missing) for each in own)
            return max(running, key=lambda transfer: transfer.command.id)

        pins = ExitStack()
        loads = []
        parts = []
        for group, (pool, wanted) in enumerate(zip(pools, unstarted, strict=True)):
            pinned = pool.allocate(list(filter(None, pool.look_up(hashes[group]))), 0)
            pins.callback(pool.free, pinned)  # `pinned` grows below, so the prefix's end is evicted first
            for tier in self.all:
                held = tier.hashes(group).__contains__
                if found := list(filter(held, wanted)):
                    wanted = list(filterfalse(held, wanted))
                    blocks = pool.allocate([], len(found))
                    pinned += blocks
                    loads.append(_Load(tier, group, found, blocks))
                    parts += tier.start_load(group, found, blocks, pins)
        direction = Direction.DISK if any(part.segment for part in parts) else Direction.LOAD
        command = CopyBlocks(next(self.device.transfer_ids), False, tuple(parts))
        transfer = Transfer(direction, command, pins, partial(self._on_loaded, loads))
        for load in loads:
            self._loading[load.group].update(dict.fromkeys(load.hashes, transfer))
        return transfer

    def forget(self, group: int, hashes: list[bytes]) -> None:
        """Drops these blocks from every tier. A running transfer of them will not put them in any cache."""
        for tier in self.all:
            tier.forget(group, hashes)
        for block_hash in hashes:
            self._loading[group].pop(block_hash, None)

    def _on_loaded(self, loads: list[_Load], outcome: Outcome) -> None:
        assert isinstance(outcome, TransferDone), "a load never fails as a whole: it reports the blocks that it lost"
        if outcome.lost:
            log.warning("%d cached blocks are damaged or gone, and will be recomputed", len(outcome.lost))
        for tier, group, hashes, blocks in loads:
            loading, pool = self._loading[group], self.device.pools[group]
            lost = []
            for block_hash, block in zip(hashes, blocks, strict=True):
                if block_hash not in loading or loading[block_hash].command.id != outcome.id:  # it was forgotten
                    continue
                del loading[block_hash]
                if outcome.lost and (group, block) in outcome.lost:
                    lost.append(block_hash)
                else:
                    pool.cache(block, block_hash)
            tier.on_loaded(group, hashes)
            if lost:
                tier.on_lost(group, lost)


class ReportedHashes:
    """What routers are told about the blocks in one place: the device, or a tier."""

    def __init__(self, hashes: Collection[bytes]) -> None:
        """`hashes` is a live view. Its owner adds each hash that enters or leaves it to `changes`."""
        self._hashes = hashes
        self.changes: set[bytes] = set()

    def all(self) -> list[int]:
        return _shorten(self._hashes)

    def take_changes(self) -> tuple[list[int], list[int]]:
        """The short hashes that have entered since the last call, and those that have left."""
        is_held = self._hashes.__contains__
        added, removed = _shorten(filter(is_held, self.changes)), _shorten(filterfalse(is_held, self.changes))
        self.changes.clear()
        return added, removed


def _shorten(hashes: Iterable[bytes]) -> list[int]:
    return list(map(short_hash, hashes))

"""The prefix cache's second tier, in host memory. This decides what is copied; kv_transfer/host_store.py copies.

A block is stored as soon as it has been computed, so evicting it from the device never waits for a copy. It is loaded
back into the device's prefix cache, where a sequence then finds it like any other.
"""

import itertools
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from disagg.cache.block_pool import BlockPool, short_hash
from kv_transfer.messages import BlockCopy, BlocksCopied, CopyBlocks

log = logging.getLogger(__name__)

CachedBlock = tuple[int, bytes]  # a cache group, and a hash


@dataclass
class _CopyJob:
    """It holds a reference to each of its blocks, in both tiers."""

    command: CopyBlocks
    hashes: list[bytes]  # of the command's copies
    num_ranks_left: int
    kept: list[tuple[int, int]]  # the rest of a prefix that is being loaded: cache groups and device blocks
    damaged: set[BlockCopy] = field(default_factory=set)


class HostCache:
    def __init__(self, device_pools: Sequence[BlockPool], pool_sizes: Sequence[int], num_ranks: int) -> None:
        self._device_pools = device_pools
        self.pools = [BlockPool(size) for size in pool_sizes]
        self._num_ranks = num_ranks
        self._jobs: dict[int, _CopyJob] = {}
        self._job_ids = itertools.count(1)
        self._unsent: list[CopyBlocks] = []
        self._stores: dict[BlockCopy, bytes] = {}  # with their hashes; those of a whole step become one job
        # What is under way, so that sequences with a common prefix copy it only once.
        self._storing: set[CachedBlock] = set()
        self._loading: dict[CachedBlock, int] = {}  # with its job

    @property
    def is_copying(self) -> bool:
        return bool(self._jobs or self._stores)

    def is_running(self, job: int) -> bool:
        return job in self._jobs

    def take_commands(self) -> list[CopyBlocks]:
        if self._stores:
            self._start(True, list(self._stores), list(self._stores.values()), kept=[])
            self._stores.clear()
        commands, self._unsent = self._unsent, []
        return commands

    def store(self, blocks: Iterable[CachedBlock]) -> None:
        """Copies those that the host lacks. They are on the device, and computed."""
        for group, block_hash in blocks:
            device, host = self._device_pools[group], self.pools[group]
            if block_hash not in host and host.num_free and (group, block_hash) not in self._storing:
                self._storing.add((group, block_hash))
                (device_block,) = device.allocate(device.find([block_hash]), 0)
                (host_block,) = host.allocate([], 1)
                self._stores[BlockCopy(group, device_block, host_block, short_hash(block_hash))] = block_hash

    def load(self, blocks: Sequence[CachedBlock]) -> int:
        """Brings to the device those that it lacks, and returns the job to wait for. It must have room for them."""
        missing = [(group, block_hash) for group, block_hash in blocks if block_hash not in self._device_pools[group]]
        to_copy = [block for block in missing if block not in self._loading]
        if not to_copy:
            return max(self._loading[block] for block in missing)  # loads finish in the order in which they start
        kept = [
            (group, block)
            for group, block_hash in blocks
            for block in self._device_pools[group].allocate(self._device_pools[group].find([block_hash]), 0)
        ]
        copies = []
        for group, block_hash in to_copy:
            device, host = self._device_pools[group], self.pools[group]
            (device_block,) = device.allocate([], 1)
            (host_block,) = host.allocate(host.find([block_hash]), 0)
            copies.append(BlockCopy(group, device_block, host_block, short_hash(block_hash)))
        job = self._start(False, copies, [block_hash for _, block_hash in to_copy], kept)
        self._loading.update(dict.fromkeys(to_copy, job))
        return job

    def touch(self, group: int, hashes: Iterable[bytes]) -> None:
        """Marks a prefix as just used, so that it is evicted last, and from its end."""
        pool = self.pools[group]
        pool.free(pool.allocate(pool.find(hashes), 0))

    def on_copied(self, event: BlocksCopied) -> None:
        """A copy is done when every rank's part is."""
        job = self._jobs[event.job]
        job.damaged.update(event.damaged)
        job.num_ranks_left -= 1
        if job.num_ranks_left:
            return
        del self._jobs[event.job]
        if job.damaged:
            log.warning("%d blocks in host memory failed their checksums, and will be computed again", len(job.damaged))
        for copy, block_hash in zip(reversed(job.command.copies), reversed(job.hashes), strict=True):
            device, host = self._device_pools[copy.group], self.pools[copy.group]
            if job.command.to_host:
                self._storing.remove((copy.group, block_hash))
                host.cache(copy.host_block, block_hash)
            else:
                del self._loading[copy.group, block_hash]
                if copy in job.damaged:
                    host.uncache(copy.host_block)
                else:
                    device.cache(copy.device_block, block_hash)
            device.free([copy.device_block])
            host.free([copy.host_block])
        for group, block in reversed(job.kept):
            self._device_pools[group].free([block])

    def _start(self, to_host: bool, copies: list[BlockCopy], hashes: list[bytes], kept: list[tuple[int, int]]) -> int:
        command = CopyBlocks(next(self._job_ids), to_host, tuple(copies))
        self._jobs[command.job] = _CopyJob(command, hashes, self._num_ranks, kept)
        self._unsent.append(command)
        return command.job

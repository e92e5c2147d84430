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


@dataclass
class _CopyJob:
    """It holds a reference to each of its blocks, in both tiers."""

    command: CopyBlocks
    hashes: list[bytes]  # of the command's copies
    num_ranks_left: int
    kept: list[list[int]]  # the rest of a prefix that is being loaded: each cache group's device blocks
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
        # What is under way in each cache group, so that sequences with a common prefix copy it only once.
        self._storing: list[set[bytes]] = [set() for _ in pool_sizes]
        self._loading: list[dict[bytes, int]] = [{} for _ in pool_sizes]  # with its job

    @property
    def is_copying(self) -> bool:
        return bool(self._jobs or self._stores)

    @property
    def is_loading(self) -> bool:
        return any(self._loading)

    def is_running(self, job: int) -> bool:
        return job in self._jobs

    def take_commands(self) -> list[CopyBlocks]:
        if self._stores:
            self._start(True, list(self._stores), list(self._stores.values()), kept=[])
            self._stores.clear()
        commands, self._unsent = self._unsent, []
        return commands

    def store(self, group: int, hashes: Iterable[bytes]) -> None:
        """Copies those that the host lacks. They are on the device, and computed."""
        device, host = self._device_pools[group], self.pools[group]
        new = [block_hash for block_hash in host.missing(hashes) if block_hash not in self._storing[group]]
        del new[host.num_free :]
        self._storing[group].update(new)
        copies = _copies(group, device.allocate(device.find(new), 0), host.allocate([], len(new)), new)
        self._stores.update(zip(copies, new, strict=True))

    def load(self, hashes: Sequence[list[bytes]]) -> int:
        """Brings to the device those of each cache group that it lacks, and returns the job to wait for.

        The device must have room for them.
        """
        missing = [pool.missing(own) for pool, own in zip(self._device_pools, hashes, strict=True)]
        to_copy = [[each for each in own if each not in self._loading[group]] for group, own in enumerate(missing)]
        if not any(to_copy):  # loads finish in the order in which they start
            return max(self._loading[group][each] for group, own in enumerate(missing) for each in own)
        kept = []
        copies: list[BlockCopy] = []
        for group, new in enumerate(to_copy):
            device, host = self._device_pools[group], self.pools[group]
            kept.append(device.allocate([block for block in device.look_up(hashes[group]) if block], 0))
            copies += _copies(group, device.allocate([], len(new)), host.allocate(host.find(new), 0), new)
        job = self._start(False, copies, list(itertools.chain(*to_copy)), kept)
        for loading, new in zip(self._loading, to_copy, strict=True):
            loading.update(dict.fromkeys(new, job))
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
        for group, (device, host) in enumerate(zip(self._device_pools, self.pools, strict=True)):
            device_blocks, host_blocks = [], []
            for copy, block_hash in zip(job.command.copies, job.hashes, strict=True):
                if copy.group != group:
                    continue
                device_blocks.append(copy.device_block)
                host_blocks.append(copy.host_block)
                if job.command.to_host:
                    self._storing[group].remove(block_hash)
                    host.cache(copy.host_block, block_hash)
                else:
                    del self._loading[group][block_hash]
                    if copy in job.damaged:
                        host.uncache(copy.host_block)
                    else:
                        device.cache(copy.device_block, block_hash)
            device.free(device_blocks)
            host.free(host_blocks)
        for device, blocks in zip(self._device_pools, job.kept, strict=False):
            device.free(blocks)

    def _start(self, to_host: bool, copies: list[BlockCopy], hashes: list[bytes], kept: list[list[int]]) -> int:
        command = CopyBlocks(next(self._job_ids), to_host, tuple(copies))
        self._jobs[command.job] = _CopyJob(command, hashes, self._num_ranks, kept)
        self._unsent.append(command)
        return command.job


def _copies(group: int, device_blocks: list[int], host_blocks: list[int], hashes: list[bytes]) -> list[BlockCopy]:
    return list(map(BlockCopy, itertools.repeat(group), device_blocks, host_blocks, map(short_hash, hashes)))

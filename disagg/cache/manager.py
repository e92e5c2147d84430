"""Allocates a sequence's blocks in all cache groups at once, and finds the prefix that all of them can reuse."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse, takewhile
from math import ceil

from disagg.cache.block_pool import BlockHashes, BlockPool, short_hash
from disagg.cache.groups import CacheGroup, CacheGroups
from disagg.cache.host_cache import HostCache

# Given a cache group and some hashes: the blocks that hold them, up to the first miss.
Finder = Callable[[int, Iterable[bytes]], list[int]]


@dataclass(frozen=True)
class PrefixHit:
    num_tokens: int
    blocks: list[list[int]]  # for each group: those that it needs of the prefix, which are its last
    # Full attention has this many tokens. If that is more, prompts part here, and the others should keep a checkpoint.
    num_shared_tokens: int = 0
    is_for_handoff: bool = False  # windows and state will come from prefill, so only full attention was searched


@dataclass
class BlockTable:
    """One sequence's, in one group."""

    ids: "array[int]"
    block_size: int
    num_released: int  # the leading entries that hold no block, or no longer do
    num_hashed: int  # the leading entries that have been offered to the prefix cache
    num_stored: int = 0  # and to the host's
    reused: set[int] = field(default_factory=set)  # entries whose block a later entry overwrites, and then owns

    @property
    def capacity(self) -> int:
        return len(self.ids) * self.block_size

    def owned(self, start: int, end: int) -> Iterator[int]:
        return filterfalse(self.reused.__contains__, range(start, end))


@dataclass
class Allocation:
    """The blocks that one sequence holds."""

    tables: list[BlockTable]  # for each group
    capacity: int  # the tokens that all of them have room for

    def to_bytes(self, old_capacity: int = 0) -> tuple[bytes, ...]:
        """The block tables as int32, which is how they travel. With `old_capacity`, only the blocks added since."""
        return tuple(table.ids[ceil(old_capacity / table.block_size) :].tobytes() for table in self.tables)


class CacheManager:
    def __init__(
        self, groups: CacheGroups, num_blocks: int, prefix_caching: bool, host_pool_sizes: Sequence[int] = ()
    ) -> None:
        self.groups = groups
        self.num_blocks = num_blocks
        self.capacity = num_blocks * groups.block_size  # the longest sequence that it could hold
        self.prefix_caching = prefix_caching
        self._block_size = groups.block_size
        self._smallest_block_size = min(groups.block_sizes)
        self._pools = list(zip(groups, map(BlockPool, groups.pool_sizes(num_blocks)), strict=True))
        self._has_full_attention = not all(group.reach for group in groups)
        self._has_only_full_attention = not any(group.reach for group in groups)
        # Windows and state always come from prefill, so only full attention spares a hand-off anything.
        self.handoffs_reuse_prefixes = prefix_caching and self._has_full_attention
        self.host = None
        if host_pool_sizes:
            self.host = HostCache(
                [pool for _, pool in self._pools], host_pool_sizes, num_ranks=self._pools[0][0].layout.num_ranks
            )

        # The router is told what one group holds, in either tier. Full attention keeps the most, if the model has it.
        reported = next((index for index, group in enumerate(groups) if not group.reach), 0)
        self._reported_pools = [self._pools[reported][1], *([self.host.pools[reported]] if self.host else [])]
        self._changes: set[bytes] = set()
        for pool in self._reported_pools:
            pool.changes = self._changes

    @property
    def num_free_blocks(self) -> int:
        """Out of `num_blocks`: the free share of the group that is fullest."""
        return min(self.num_blocks * pool.num_free // pool.num_blocks for _, pool in self._pools)

    def all_hashes(self) -> list[int]:
        """The short hashes of the blocks in the prefix cache."""
        return list(map(short_hash, set().union(*self._reported_pools)))

    def take_changes(self) -> tuple[list[int], list[int]]:
        """The short hashes of the blocks that have entered the prefix cache since the last call, and of those gone."""
        if not self._changes:
            return [], []
        removed: Iterable[bytes] = self._changes
        for pool in self._reported_pools:
            removed = pool.missing(removed)
        added = self._changes.difference(removed)
        self._changes.clear()
        return list(map(short_hash, added)), list(map(short_hash, removed))

    def find_prefix(self, block_hashes: BlockHashes, max_tokens: int, is_for_handoff: bool = False) -> PrefixHit:
        """The longest prefix on the device, of at most `max_tokens`, that every group can reuse."""
        return self._find_prefix(self._find_on_device, block_hashes, max_tokens, is_for_handoff)

    def find_prefix_in_either_tier(self, block_hashes: BlockHashes, max_tokens: int) -> PrefixHit:
        """The same, with block 0 in place of each that only the host has. `load` takes it, and `allocate` does not."""
        return self._find_prefix(self._find_in_either_tier, block_hashes, max_tokens, is_for_handoff=False)

    def load(self, hit: PrefixHit, block_hashes: BlockHashes) -> int:
        """Starts to bring a prefix back from the host, and returns the job. Ask `can_allocate` first."""
        assert self.host
        hashes = []
        for size, blocks in zip(self.groups.block_sizes, hit.blocks, strict=True):
            end = hit.num_tokens // size
            hashes.append(block_hashes.in_blocks_of(size).between(end - len(blocks), end))
        return self.host.load(hashes)

    def _find_on_device(self, group: int, hashes: Iterable[bytes]) -> list[int]:
        return self._pools[group][1].find(hashes)

    def _find_in_either_tier(self, group: int, hashes: Iterable[bytes]) -> list[int]:
        assert self.host
        device, host = self._pools[group][1], self.host.pools[group]
        return list(device.look_up(takewhile(lambda block_hash: block_hash in host or block_hash in device, hashes)))

    def _find_prefix(self, find: Finder, block_hashes: BlockHashes, max_tokens: int, is_for_handoff: bool) -> PrefixHit:
        if not self.prefix_caching:  # nothing need be hashed
            max_tokens = 0
        found = [
            [] if group.reach else find(index, block_hashes.up_to(max_tokens))
            for index, group in enumerate(self.groups)
        ]
        lengths = [len(blocks) for (group, _), blocks in zip(self._pools, found, strict=True) if not group.reach]
        num_shared = min(lengths, default=0)
        if is_for_handoff:
            return PrefixHit(num_shared * self._block_size, [each[:num_shared] for each in found], is_for_handoff=True)

        longest = num_shared if self._has_full_attention else block_hashes.num_full_blocks(max_tokens)
        num_blocks = self._last_checkpoint(find, block_hashes, longest)
        for index, group in enumerate(self.groups):
            if group.reach:
                found[index] = find(index, _checkpoint_hashes(group, block_hashes, num_blocks * self._block_size))
            else:
                del found[index][num_blocks:]
        return PrefixHit(num_blocks * self._block_size, found, num_shared * self._block_size)

    def can_allocate(self, hit: PrefixHit, num_tokens: int, num_growing: int, reserved_tokens: int) -> bool:
        """Whether `allocate` would leave a block for each of the growing sequences, and room for one more prompt."""
        for (group, pool), cached in zip(self._pools, hit.blocks, strict=True):
            spare = 0 if group.is_recurrent else num_growing
            if reserved_tokens:
                spare += group.peak_blocks(reserved_tokens) + 1
            assigned = self._assign_blocks(group, hit, num_tokens)
            num_new = len(assigned) if isinstance(assigned, range) else len(set(assigned))
            if pool.num_free_after(cached, num_new + cached.count(0)) < spare:
                return False
        return True

    def allocate(self, hit: PrefixHit, num_tokens: int) -> Allocation:
        tables = []
        for (group, pool), cached in zip(self._pools, hit.blocks, strict=True):
            assigned = self._assign_blocks(group, hit, num_tokens)
            num_entries = ceil(num_tokens / group.block_size)
            first_new = num_entries - len(assigned)
            owners = {number: entry for entry, number in enumerate(assigned, first_new)}
            new = pool.allocate(cached, len(owners))[len(cached) :]
            num_absent = first_new - len(cached)
            ids = array("i", [0] * num_absent + cached + [new[number] for number in assigned])
            table = BlockTable(ids, group.block_size, num_absent, num_hashed=first_new, num_stored=num_absent)
            if hit.is_for_handoff:  # it takes no step, so the step that computes its cached blocks may not have run yet
                table.num_stored = first_new
            if group.reach:
                table.reused = set(range(first_new, num_entries)).difference(owners.values())
                if hit.is_for_handoff and num_tokens > group.reach:
                    table.num_hashed += 1  # a window that is handed off may start in the middle of a block
            tables.append(table)
        return Allocation(tables, capacity=min(table.capacity for table in tables))

    def can_append(self, allocations: Sequence[Allocation], spare: int = 0) -> bool:
        """Whether each of these can grow, and leave `spare` free blocks in every group."""
        for index, (group, pool) in enumerate(self._pools):
            num_new = sum(each.tables[index].capacity == each.capacity for each in allocations)
            if not group.is_recurrent and pool.num_free < num_new + spare:
                return False
        return True

    def append_block(self, allocation: Allocation) -> None:
        """In each group that has no room beyond the allocation's capacity."""
        for (group, pool), table in zip(self._pools, allocation.tables, strict=True):
            if table.capacity > allocation.capacity:
                continue
            if group.is_recurrent:
                table.reused.add(len(table.ids) - 1)
                table.ids.append(table.ids[-1])
            else:
                table.ids.extend(pool.allocate([], 1))
        allocation.capacity += self._smallest_block_size

    def on_scheduled(self, allocation: Allocation, block_hashes: BlockHashes, num_tokens: int) -> None:
        """The first `num_tokens` will have been computed before anything that is scheduled later attends.

        Steps run in order, and a layer writes all of its KV before it attends. So even a sequence later in this same
        step can reuse full attention's blocks.
        """
        for (group, pool), table in zip(self._pools, allocation.tables, strict=True):
            if not group.reach:
                self._cache_blocks(pool, table, block_hashes, block_hashes.num_full_blocks(num_tokens))

    def on_computed(self, allocation: Allocation, block_hashes: BlockHashes, num_tokens: int) -> None:
        """The first `num_tokens` have been computed, so windows and state give up what lies behind."""
        if not self.host and self._has_only_full_attention:  # this is called for every token
            return
        for index, ((group, pool), table) in enumerate(zip(self._pools, allocation.tables, strict=True)):
            group_hashes = block_hashes.in_blocks_of(group.block_size)
            if group.reach:
                # The last block is not final even when it is full, as a recurrent state goes on changing in it.
                num_final = min(group_hashes.num_full_blocks(num_tokens), len(table.ids) - 1)
                self._cache_blocks(pool, table, group_hashes, num_final)
            end = min(table.num_hashed, num_tokens // group.block_size)
            if self.host and end > table.num_stored:
                hashes = group_hashes.between(table.num_stored, end)
                if self.host.pools[index].missing(hashes):
                    # Another sequence's block may hold the same hash, and not have been computed yet.
                    held = zip(range(table.num_stored, end), hashes, pool.look_up(hashes), strict=True)
                    own = [
                        block_hash
                        for entry, block_hash, block in held
                        if block == table.ids[entry] and entry not in table.reused
                    ]
                    self.host.store(index, own)
                table.num_stored = end
            if group.reach:
                self._release(pool, table, group.first_needed(num_tokens))

    def free(self, allocation: Allocation, block_hashes: BlockHashes) -> None:
        for index, ((group, pool), table) in enumerate(zip(self._pools, allocation.tables, strict=True)):
            self._release(pool, table, len(table.ids))
            if self.host and not group.reach:
                self.host.touch(index, block_hashes.up_to(table.num_hashed * self._block_size))

    def forget(self, block_hashes: BlockHashes, num_tokens: int) -> None:
        """Takes a sequence's blocks out of the prefix cache, in both tiers."""
        for index, (group, device_pool) in enumerate(self._pools):
            for pool in (device_pool, *([self.host.pools[index]] if self.host else ())):
                for block in filter(None, pool.look_up(block_hashes.in_blocks_of(group.block_size).up_to(num_tokens))):
                    pool.uncache(block)

    def _last_checkpoint(self, find: Finder, block_hashes: BlockHashes, num_blocks: int) -> int:
        """The most blocks, up to `num_blocks`, after which every window and state is in the prefix cache."""
        while num_blocks:
            first_missing = num_blocks
            for index, group in enumerate(self.groups):
                if group.reach:
                    num_tokens = num_blocks * self._block_size
                    num_found = len(find(index, _checkpoint_hashes(group, block_hashes, num_tokens)))
                    found_tokens = (group.first_needed(num_tokens) + num_found) * group.block_size
                    first_missing = min(first_missing, found_tokens // self._block_size)
            if first_missing == num_blocks:
                break
            num_blocks = first_missing  # every prefix in between needs that entry too
        return num_blocks

    def _assign_blocks(self, group: CacheGroup, hit: PrefixHit, num_tokens: int) -> Sequence[int]:
        """As CacheGroup.assign_blocks, for the table's entries that need new blocks, which are its last."""
        num_entries = ceil(num_tokens / group.block_size)
        if hit.is_for_handoff and group.reach:
            return range(num_entries - group.first_needed(num_tokens))
        checkpoints = (hit.num_shared_tokens, self.groups.resume_point(num_tokens)) if self.prefix_caching else ()
        return group.assign_blocks(range(hit.num_tokens // group.block_size, num_entries), checkpoints)

    def _cache_blocks(self, pool: BlockPool, table: BlockTable, block_hashes: BlockHashes, end: int) -> None:
        if self.prefix_caching and end > table.num_hashed:
            start = table.num_hashed
            hashes = block_hashes.between(start, end)
            for entry in table.owned(start, end):
                pool.cache(table.ids[entry], hashes[entry - start])
            table.num_hashed = end

    def _release(self, pool: BlockPool, table: BlockTable, end: int) -> None:
        if end > table.num_released:
            pool.free([table.ids[entry] for entry in table.owned(table.num_released, end)])
            table.num_released = end


def _checkpoint_hashes(group: CacheGroup, block_hashes: BlockHashes, num_tokens: int) -> Iterator[bytes]:
    """Of the blocks that a window or a state needs to resume after `num_tokens`."""
    hashes = block_hashes.in_blocks_of(group.block_size)
    return (hashes[entry] for entry in range(group.first_needed(num_tokens), num_tokens // group.block_size))

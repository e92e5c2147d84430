"""Allocates a sequence's blocks in all cache groups at once, and finds the prefix that all of them can reuse."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, filterfalse, takewhile
from math import ceil

from disagg.cache.block_pool import BlockPool
from disagg.cache.groups import CacheGroup, CacheGroups
from disagg.cache.tiers import ReportedHashes, Tiers, TierSetup
from disagg.cache.transfers import Transfer
from disagg.prompt import BlockHashes
from disagg.protocol import CacheChanged, CacheLevel

# Takes a cache group and block hashes. Returns the blocks that hold them, up to the first miss.
Finder = Callable[[int, Iterable[bytes]], list[int]]


@dataclass(frozen=True)
class PrefixHit:
    block_hashes: BlockHashes
    num_tokens: int
    blocks: list[list[int]]  # for each group: the prefix's blocks, or just its last ones for a window or a state
    # A longer hit in full attention means that two prompts diverge here. Snapshot the window and recurrent state, so
    # that the next such prompt can reuse the prefix.
    num_shared_tokens: int = 0
    # If not 0, another engine will send the KV up to here, windows and state too, so only full attention was searched.
    num_received_tokens: int = 0


@dataclass
class BlockTable:
    """One sequence's blocks in one cache group."""

    ids: "array[int]"
    block_size: int
    num_released: int  # the leading entries that hold no block, or no longer do
    num_hashed: int  # the leading entries that have been offered to the prefix cache
    num_stored: int  # the leading entries that have been offered to the tiers
    reused: set[int] = field(default_factory=set)  # entries whose block a later entry overwrites, and then owns
    in_snapshots: set[int] = field(default_factory=set)  # entries at which a later prompt is likely to resume

    @property
    def capacity(self) -> int:
        return len(self.ids) * self.block_size

    def owned(self, start: int, end: int) -> Iterator[int]:
        return filterfalse(self.reused.__contains__, range(start, end))


@dataclass
class Allocation:
    """One sequence's blocks in all cache groups."""

    block_hashes: BlockHashes
    tables: list[BlockTable]  # for each group
    capacity: int  # the tokens that every table has room for
    ref_count: int = 1  # the sequence, and its hand-off's transfer
    is_received: bool = False  # its prompt's KV comes from another engine
    num_offered_tokens: int = 0  # whole blocks that `on_computed` has seen

    def to_bytes(self, old_capacity: int = 0) -> tuple[bytes, ...]:
        """The block tables as int32. With `old_capacity`, only the blocks that were added since then."""
        return tuple(table.ids[ceil(old_capacity / table.block_size) :].tobytes() for table in self.tables)

    def up_to(self, num_tokens: int) -> tuple[bytes, ...]:
        """The block tables of the first `num_tokens`, as int32."""
        return tuple(table.ids[: ceil(num_tokens / table.block_size)].tobytes() for table in self.tables)


class CacheManager:
    def __init__(
        self, groups: CacheGroups, num_blocks: int, prefix_caching: bool, tiers: TierSetup | None = None
    ) -> None:
        self.groups = groups
        self.num_blocks = num_blocks
        self.capacity = num_blocks * groups.block_size  # the longest sequence that it could hold
        self.prefix_caching = prefix_caching
        self._block_size = groups.block_size
        self._smallest_block_size = min(groups.block_sizes)
        pools = [BlockPool(size) for size in groups.pool_sizes(num_blocks)]
        self._pools = list(zip(groups, pools, strict=True))
        self._has_full_attention = not all(group.lookback for group in groups)
        self._has_only_full_attention = not any(group.lookback for group in groups)
        # Prefill always sends windows and state, so only a hit in full attention makes a hand-off smaller.
        self.handoffs_reuse_prefixes = prefix_caching and self._has_full_attention
        self.tiers = Tiers(pools, tiers or TierSetup())

        # Routers are told the hashes of full attention, if the model has it, and those of one group's snapshots.
        self._reported: dict[tuple[CacheLevel, bool], ReportedHashes] = {}
        self._report(next((index for index, group in enumerate(groups) if not group.lookback), 0), are_snapshots=False)
        if groups.snapshot_group is not None:
            self._report(groups.snapshot_group, are_snapshots=True)

    def _report(self, group: int, are_snapshots: bool) -> None:
        pool = self._pools[group][1]
        reported = self._reported[CacheLevel.DEVICE, are_snapshots] = ReportedHashes(pool.hashes)
        pool.changes = reported.changes
        for level, tier in ((CacheLevel.HOST, self.tiers.host), (CacheLevel.DISK, self.tiers.disk)):
            if tier:
                reported = self._reported[level, are_snapshots] = ReportedHashes(tier.hashes(group))
                tier.watch(group, reported.changes)

    @property
    def num_free_blocks(self) -> int:
        """The free fraction of the fullest group, scaled to `num_blocks`."""
        return min(self.num_blocks * pool.num_free // pool.num_blocks for _, pool in self._pools)

    def all_hashes(self) -> list[CacheChanged]:
        """The blocks at each level of the prefix cache."""
        return [CacheChanged(hashes.all(), [], *where) for where, hashes in self._reported.items()]

    def take_changes(self) -> list[CacheChanged]:
        """The blocks that have entered or left each level of the prefix cache since the last call."""
        return [CacheChanged(*each.take_changes(), *where) for where, each in self._reported.items() if each.changes]

    def load(self, hit: PrefixHit) -> Transfer:
        """The transfer that brings the rest of a prefix to the device. Check `can_allocate` first."""
        return self.tiers.load([self._hashes_of(hit, group) for group in range(len(self._pools))])

    def disk_seconds(self, hit: PrefixHit) -> float:
        """How long `load` would spend on reading the disk."""
        assert self.tiers.disk
        seconds = 0.0
        for index, (_, pool) in enumerate(self._pools):
            missing = pool.missing(self._hashes_of(hit, index))
            num_on_host = sum(map(self.tiers.host.hashes(index).__contains__, missing)) if self.tiers.host else 0
            seconds += (len(missing) - num_on_host) * self.tiers.disk.block_seconds[index]
        return seconds

    def find_prefix(
        self,
        block_hashes: BlockHashes,
        max_tokens: int,
        num_received_tokens: int = 0,
        include_tier: bool = False,
        include_disk: bool = True,
    ) -> PrefixHit:
        """The longest cached prefix, of at most `max_tokens`, that every group can reuse.

        With `include_tier`, blocks that only a tier has appear as block 0. Pass that hit to `load`, not `allocate`.
        """
        tiers = [tier for tier in self.tiers.all if include_tier and (include_disk or tier is not self.tiers.disk)]

        def find(group: int, hashes: Iterable[bytes]) -> list[int]:
            pool = self._pools[group][1]
            if not tiers:
                return pool.find(hashes)
            on_device, first, last = pool.hashes, tiers[0].hashes(group), tiers[-1].hashes(group)
            return list(
                pool.look_up(takewhile(lambda each: each in on_device or each in first or each in last, hashes))
            )

        if not self.prefix_caching:  # so that nothing is hashed
            max_tokens = 0
        found = [
            [] if group.lookback else find(index, block_hashes.up_to(max_tokens))
            for index, group in enumerate(self.groups)
        ]
        lengths = [len(blocks) for (group, _), blocks in zip(self._pools, found, strict=True) if not group.lookback]
        num_shared = min(lengths, default=0)
        if num_received_tokens:
            blocks = [each[:num_shared] for each in found]
            return PrefixHit(block_hashes, num_shared * self._block_size, blocks, 0, num_received_tokens)

        longest = num_shared if self._has_full_attention else block_hashes.num_full_blocks(max_tokens)
        num_blocks = self._last_snapshot(find, block_hashes, longest)
        for index, group in enumerate(self.groups):
            if group.lookback:
                found[index] = find(index, _snapshot_hashes(group, block_hashes, num_blocks * self._block_size))
            else:
                del found[index][num_blocks:]
        return PrefixHit(block_hashes, num_blocks * self._block_size, found, num_shared * self._block_size)

    def fits(self, hit: PrefixHit, num_tokens: int, num_growing: int, reserved_tokens: int, growth: int = 0) -> bool:
        """Whether `allocate` would leave `num_growing` blocks free, and room for a prompt of `reserved_tokens`.

        In full attention it must also leave room for `growth` tokens. A window or a state does not keep growing.
        """
        for (group, pool), cached in zip(self._pools, hit.blocks, strict=True):
            spare = 0 if group.is_recurrent else num_growing
            if not group.lookback:
                spare += growth // group.block_size
            if reserved_tokens:
                spare += group.peak_blocks(reserved_tokens) + 1
            if pool.num_free_after(cached, self._count_new(group, hit, num_tokens) + cached.count(0)) < spare:
                return False
        return True

    def can_allocate(
        self, hit: PrefixHit, num_tokens: int, num_growing: int, reserved_tokens: int, growth: int = 0
    ) -> bool:
        """Like `fits`, but false until the blocks that it would evict are written back to the host. It starts that."""
        if not self.fits(hit, num_tokens, num_growing, reserved_tokens, growth):
            return False
        if not (host := self.tiers.host):
            return True
        is_ready = True
        for index, ((group, pool), cached) in enumerate(zip(self._pools, hit.blocks, strict=True)):
            num_new = self._count_new(group, hit, num_tokens) + cached.count(0)
            if not pool.evicts_only_expired(cached, num_new):
                host.make_room(index, cached, num_new, to_load=pool.missing(self._hashes_of(hit, index)))
                is_ready &= pool.evicts_only_expired(cached, num_new)
        return is_ready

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
            if hit.num_received_tokens:  # its KV may arrive before the step that computes its cached blocks has run
                table.num_stored = first_new
            if group.lookback:
                table.reused = set(range(first_new, num_entries)).difference(owners.values())
                table.in_snapshots = group.snapshot_entries((hit.num_tokens, *self._snapshots(hit, num_tokens)))
                if hit.num_received_tokens > group.lookback:
                    table.num_hashed += 1  # a window from another engine may start in the middle of a block
            tables.append(table)
        capacity = min(table.capacity for table in tables)
        return Allocation(hit.block_hashes, tables, capacity, is_received=hit.num_received_tokens > 0)

    def can_append(self, allocations: Sequence[Allocation], spare: int = 0) -> bool:
        """Whether each of these can get another block, and leave `spare` free blocks in every group."""
        for index, (group, pool) in enumerate(self._pools):
            num_new = sum(each.tables[index].capacity == each.capacity for each in allocations)
            if not group.is_recurrent and pool.num_free < num_new + spare:
                return False
        return True

    def append_block(self, allocation: Allocation) -> None:
        """Adds a block in each group whose table ends at the allocation's capacity."""
        for (group, pool), table in zip(self._pools, allocation.tables, strict=True):
            if table.capacity > allocation.capacity:
                continue
            if group.is_recurrent:
                table.reused.add(len(table.ids) - 1)
                table.ids.append(table.ids[-1])
            else:
                table.ids.extend(pool.allocate([], 1))
        allocation.capacity += self._smallest_block_size

    def on_scheduled(self, allocation: Allocation, num_tokens: int) -> None:
        """Adds the full-attention blocks of the first `num_tokens` to the prefix cache, before they are computed.

        Steps run in order, and a layer writes all of its KV before it attends. So any sequence that is scheduled later,
        even in this same step, can reuse them.
        """
        block_hashes = allocation.block_hashes
        for (group, pool), table in zip(self._pools, allocation.tables, strict=True):
            if not group.lookback:
                self._cache_blocks(pool, table, block_hashes, block_hashes.num_full_blocks(num_tokens))

    def on_computed(self, allocation: Allocation, num_tokens: int) -> None:
        """Offers the blocks of the first `num_tokens` to the tiers, and frees those that a window or state has left."""
        if self._has_only_full_attention:  # this is called for every token
            if not self.tiers.all or num_tokens < allocation.num_offered_tokens + self._block_size:
                return
            num_hashed = allocation.tables[0].num_hashed
            allocation.num_offered_tokens = min(num_tokens // self._block_size, num_hashed) * self._block_size
        for index, ((group, pool), table) in enumerate(zip(self._pools, allocation.tables, strict=True)):
            block_hashes = allocation.block_hashes.in_blocks_of(group.block_size)
            if group.lookback:
                # The last block is not final even when it is full, as a recurrent state keeps changing in it.
                num_final = min(block_hashes.num_full_blocks(num_tokens), len(table.ids) - 1)
                self._cache_blocks(pool, table, block_hashes, num_final)
            end = min(table.num_hashed, num_tokens // group.block_size)
            if self.tiers.all and end > table.num_stored:
                self._offer(index, table, block_hashes.between(table.num_stored, end), allocation.is_received)
                table.num_stored = end
            if group.lookback:
                self._leave_behind(pool, table, group.first_needed(num_tokens))

    def pin(self, allocation: Allocation) -> Allocation:
        """Keeps the allocation until one more call of `free`."""
        allocation.ref_count += 1
        return allocation

    def free(self, allocation: Allocation) -> None:
        allocation.ref_count -= 1
        if allocation.ref_count:
            return
        for index, ((group, pool), table) in enumerate(zip(self._pools, allocation.tables, strict=True)):
            pool.free([table.ids[entry] for entry in table.owned(table.num_released, len(table.ids))])
            if self.tiers.all:
                hashes = allocation.block_hashes.in_blocks_of(group.block_size).between(0, table.num_hashed)
                held = list(filter(pool.hashes.__contains__, hashes))  # of a window or a state, only the snapshots
                for tier in self.tiers.all:
                    tier.on_freed(index, held)

    def forget(self, block_hashes: BlockHashes, num_tokens: int) -> None:
        """Removes a sequence's blocks from the prefix cache, on the device and in the tiers."""
        for index, (group, pool) in enumerate(self._pools):
            hashes = list(block_hashes.in_blocks_of(group.block_size).up_to(num_tokens))
            for block_hash in hashes:
                pool.uncache(block_hash)
            self.tiers.forget(index, hashes)

    def clear(self) -> None:
        """Empties the device's prefix cache. No sequence or transfer may hold a block."""
        for _, pool in self._pools:
            for block_hash in list(pool.hashes):
                pool.uncache(block_hash)

    def _hashes_of(self, hit: PrefixHit, group: int) -> list[bytes]:
        """The hashes of a group's blocks in the hit."""
        size = self.groups.block_sizes[group]
        end = hit.num_tokens // size
        return hit.block_hashes.in_blocks_of(size).between(end - len(hit.blocks[group]), end)

    def _last_snapshot(self, find: Finder, block_hashes: BlockHashes, num_blocks: int) -> int:
        """The longest prefix, of at most `num_blocks`, for which every window and state has a cached snapshot."""
        while num_blocks:
            first_missing = num_blocks
            for index, group in enumerate(self.groups):
                if group.lookback:
                    num_tokens = num_blocks * self._block_size
                    num_found = len(find(index, _snapshot_hashes(group, block_hashes, num_tokens)))
                    found_tokens = (group.first_needed(num_tokens) + num_found) * group.block_size
                    first_missing = min(first_missing, found_tokens // self._block_size)
            if first_missing == num_blocks:
                break
            num_blocks = first_missing  # every prefix in between needs that entry too
        return num_blocks

    def _count_new(self, group: CacheGroup, hit: PrefixHit, num_tokens: int) -> int:
        assigned = self._assign_blocks(group, hit, num_tokens)
        return len(assigned) if isinstance(assigned, range) else len(set(assigned))

    def _assign_blocks(self, group: CacheGroup, hit: PrefixHit, num_tokens: int) -> Sequence[int]:
        """Calls `CacheGroup.assign_blocks` for the block table's entries after the prefix hit."""
        num_entries = ceil(num_tokens / group.block_size)
        first_new = hit.num_tokens // group.block_size
        if hit.num_received_tokens and group.lookback:
            first_new = group.first_needed(hit.num_received_tokens)
        return group.assign_blocks(range(first_new, num_entries), self._snapshots(hit, num_tokens))

    def _snapshots(self, hit: PrefixHit, num_tokens: int) -> tuple[int, ...]:
        return (hit.num_shared_tokens, self.groups.resume_point(num_tokens)) if self.prefix_caching else ()

    def _cache_blocks(self, pool: BlockPool, table: BlockTable, block_hashes: BlockHashes, end: int) -> None:
        if self.prefix_caching and end > table.num_hashed:
            start = table.num_hashed
            hashes = block_hashes.between(start, end)
            for entry in table.owned(start, end):
                pool.cache(table.ids[entry], hashes[entry - start])
            table.num_hashed = end

    def _offer(self, group: int, table: BlockTable, hashes: list[bytes], is_received: bool) -> None:
        """`hashes` are those of the table's entries from `num_stored` on."""
        pool = self._pools[group][1]
        if pool.computed.issuperset(hashes):  # the fast path for a long prefix hit
            return
        # The hash may be cached under another sequence's block, which may not have been computed yet.
        new = [
            block_hash
            for entry, block_hash, block in zip(count(table.num_stored), hashes, pool.look_up(hashes))
            if block == table.ids[entry] and block and entry not in table.reused and block_hash not in pool.computed
        ]
        pool.computed.update(new)
        for tier in self.tiers.all:
            tier.on_computed(group, new, is_received)

    def _leave_behind(self, pool: BlockPool, table: BlockTable, end: int) -> None:
        """Frees a window's blocks before `end`. One prompt leaves so many that they would evict every snapshot."""
        if end > table.num_released:
            entries = list(table.owned(table.num_released, end))
            pool.free([table.ids[entry] for entry in entries if entry in table.in_snapshots])
            pool.free([table.ids[entry] for entry in reversed(entries) if entry not in table.in_snapshots], expire=True)
            table.num_released = end


def _snapshot_hashes(group: CacheGroup, block_hashes: BlockHashes, num_tokens: int) -> Iterator[bytes]:
    """The hashes of the blocks that a window or a state needs to resume after `num_tokens`."""
    hashes = block_hashes.in_blocks_of(group.block_size)
    return (hashes[entry] for entry in range(group.first_needed(num_tokens), num_tokens // group.block_size))

"""One cache group's blocks and their prefix cache. A free block keeps its KV, under its hash, until it is reused."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Reversible
from itertools import repeat, takewhile


class BlockPool:
    """Blocks are numbered from 1. Block 0 is the null block: padding tokens write to it, and no sequence owns it."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._ref_counts = [0] * (num_blocks + 1)
        self._empty = list(range(num_blocks, 0, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # free but cached; least recently used first
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}
        self.hashes = self._block_by_hash.keys()  # a live view
        self.changes: set[bytes] | None = None  # if set, every hash that is cached or uncached is added to it

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def look_up(self, block_hashes: Iterable[bytes]) -> Iterator[int]:
        """The cached block for each of these hashes, or 0."""
        return map(self._block_by_hash.get, block_hashes, repeat(0))

    def find(self, block_hashes: Iterable[bytes]) -> list[int]:
        """The cached blocks for these hashes, up to the first miss."""
        return list(takewhile(bool, self.look_up(block_hashes)))

    def missing(self, block_hashes: Iterable[bytes]) -> list[bytes]:
        return [block_hash for block_hash in block_hashes if block_hash not in self._block_by_hash]

    def num_free_after(self, cached: list[int], num_new: int) -> int:
        """What `num_free` would be after `allocate`."""
        return self.num_free - num_new - sum(map(self._evictable.__contains__, cached))

    def allocate(self, cached: list[int], num_new: int) -> list[int]:
        """Takes a reference to the cached blocks, and returns them followed by new ones."""
        for block in cached:
            self._evictable.pop(block, None)
        blocks = cached + [self._empty.pop() if self._empty else self._evict() for _ in range(num_new)]
        for block in blocks:
            self._ref_counts[block] += 1
        return blocks

    def cache(self, block: int, block_hash: bytes) -> None:
        if block_hash not in self._block_by_hash:
            self._block_by_hash[block_hash] = block
            self._hash_by_block[block] = block_hash
            if self.changes is not None:
                self.changes.add(block_hash)

    def uncache(self, block_hash: bytes) -> None:
        if block := self._block_by_hash.pop(block_hash, None):
            del self._hash_by_block[block]
            if self.changes is not None:
                self.changes.add(block_hash)

    def free(self, blocks: Reversible[int]) -> None:
        for block in reversed(blocks):  # a prefix is useless without its start, so its end is evicted first
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._hash_by_block:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        if block_hash := self._hash_by_block.get(block):
            self.uncache(block_hash)
        return block

"""One cache group's blocks, and the prefix cache: free blocks keep their KV, under its hash, until they are reused."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Reversible
from hashlib import sha256
from itertools import chain, repeat, takewhile

HASHES_AT_ONCE = 128  # in a search, which stops at the first miss


def hash_root(salt: str) -> bytes:
    return sha256(salt.encode()).digest()


def hash_blocks(parent: bytes, token_ids: bytes, block_bytes: int) -> list[bytes]:
    """A hash for each full block, which depends on the one before it."""
    ends = range(block_bytes, len(token_ids) + 1, block_bytes)
    return [parent := sha256(parent + token_ids[end - block_bytes : end]).digest() for end in ends]


def short_hash(block_hash: bytes) -> int:
    """Where a collision could cost only time."""
    return int.from_bytes(block_hash[:7], "little")


class BlockHashes:
    """A hash for each full block of a growing token array, computed when first asked for.

    Two hashes are equal exactly when the salt and every token up to the end of the block are equal.
    """

    def __init__(self, token_ids: "array[int]", block_size: int, salt: str) -> None:
        self._token_ids = token_ids
        self._block_size = block_size
        self._salt = salt
        self._root = hash_root(salt)
        self._hashes: list[bytes] = []
        self._other_sizes: dict[int, BlockHashes] = {}

    def in_blocks_of(self, block_size: int) -> "BlockHashes":
        """The hashes of the same tokens for a cache group, whose blocks may be smaller."""
        if block_size == self._block_size:
            return self
        if block_size not in self._other_sizes:
            self._other_sizes[block_size] = BlockHashes(self._token_ids, block_size, self._salt)
        return self._other_sizes[block_size]

    def __getitem__(self, block: int) -> bytes:
        return self.between(block, block + 1)[0]

    def between(self, start: int, end: int) -> list[bytes]:
        hashes, size = self._hashes, self._block_size
        if end > len(hashes):
            new = self._token_ids[len(hashes) * size : end * size]
            hashes += hash_blocks(hashes[-1] if hashes else self._root, new.tobytes(), size * new.itemsize)
        return hashes[start:end]

    def num_full_blocks(self, num_tokens: int) -> int:
        return min(num_tokens, len(self._token_ids)) // self._block_size

    def up_to(self, num_tokens: int) -> Iterator[bytes]:
        """The hashes of the full blocks within the first `num_tokens`."""
        end = self.num_full_blocks(num_tokens)
        starts = range(0, end, HASHES_AT_ONCE)
        return chain.from_iterable(self.between(start, min(start + HASHES_AT_ONCE, end)) for start in starts)


class BlockPool:
    """Blocks are numbered from 1. Block 0 takes the writes of padding, and belongs to no sequence."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._ref_counts = [0] * (num_blocks + 1)
        self._empty = list(range(num_blocks, 0, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # free but cached; least recently used first
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}
        self.changes: set[bytes] | None = None  # if set, it collects the hashes that come and go

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self._block_by_hash

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._block_by_hash)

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

    def uncache(self, block: int) -> None:
        if block_hash := self._hash_by_block.pop(block, None):
            del self._block_by_hash[block_hash]
            if self.changes is not None:
                self.changes.add(block_hash)

    def free(self, blocks: Reversible[int]) -> None:
        for block in reversed(blocks):  # a prefix is of no use without its start, so its end is evicted first
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._hash_by_block:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        self.uncache(block)
        return block

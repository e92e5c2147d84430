"""Who holds which KV block, and which free blocks still hold a prefix worth reusing."""

from collections import OrderedDict
from collections.abc import Iterable, Reversible
from itertools import takewhile


class BlockPool:
    """Blocks are numbered from 1: block 0 takes the writes of padding."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._holders = [0] * (total + 1)
        self._empty = list(range(total, 0, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix."""
        return [self._block_of[key] for key in takewhile(self._block_of.__contains__, keys)]

    def cost(self, shared: list[int], fresh: int) -> int:
        """How far `take` would lower `free`."""
        return fresh + sum(block in self._evictable for block in shared)

    def take(self, shared: list[int], fresh: int) -> list[int]:
        for block in shared:
            self._evictable.pop(block, None)
        blocks = shared + [self._empty.pop() if self._empty else self._evict() for _ in range(fresh)]
        for block in blocks:
            self._holders[block] += 1
        return blocks

    def publish(self, block: int, key: bytes) -> None:
        if self._block_of.setdefault(key, block) == block:
            self._key_of[block] = key

    def give_back(self, blocks: Reversible[int]) -> None:
        for block in reversed(blocks):  # a prefix is of no use without its start, so its end is evicted first
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._key_of:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        del self._block_of[self._key_of.pop(block)]
        return block

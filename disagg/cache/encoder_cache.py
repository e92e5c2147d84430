"""Decides which of the vision tower's outputs stay on the device. `runner/vision/encoder.py` holds the tensors."""

from collections import OrderedDict
from collections.abc import Container


class EncoderCache:
    """An LRU cache whose capacity is in tokens.

    A prefix hit ends at a block boundary, so a chat's next turn often recomputes the last few tokens of an image.
    Eviction therefore first cuts an image down to its tail, which then stays for another round.
    """

    def __init__(self, capacity: int, tail_tokens: int) -> None:
        self._capacity = capacity
        self._tail_tokens = tail_tokens
        self.kept: OrderedDict[bytes, int] = OrderedDict()  # for each image: how many of its last tokens

    def has(self, key: bytes, num_tokens: int) -> bool:
        return self.kept.get(key, 0) >= num_tokens

    def touch(self, key: bytes) -> None:
        self.kept.move_to_end(key)

    def allocate(self, key: bytes, num_tokens: int, pinned: Container[bytes]) -> bool:
        """Makes room for a whole image. Returns False if the pinned ones leave too little."""
        others = {other: size for other, size in self.kept.items() if other != key}
        if sum(size for other, size in others.items() if other in pinned) + num_tokens > self._capacity:
            return False
        self.kept.pop(key, None)
        excess = sum(others.values()) + num_tokens - self._capacity
        while excess > 0:
            oldest = next(other for other in self.kept if other not in pinned)
            size = self.kept.pop(oldest)
            if size > self._tail_tokens:
                self.kept[oldest] = self._tail_tokens
            excess -= size - self.kept.get(oldest, 0)
        self.kept[key] = num_tokens
        return True

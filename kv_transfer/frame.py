"""A frame's header: some layers, heads and tokens of one hand-off."""

import math

import msgspec
import xxhash

Span = tuple[int, int]  # start, end


class Frame(msgspec.Struct, frozen=True, array_like=True):
    handoff: int
    layers: Span
    heads: Span
    tokens: Span
    dtype: str

    @property
    def rows(self) -> int:
        return math.prod(end - start for start, end in (self.layers, self.heads, self.tokens))

    @property
    def seed(self) -> int:
        """Ties the checksum to the header, so that a stale or misplaced frame fails it."""
        return xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(self)) >> 1

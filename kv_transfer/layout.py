"""How a KV cache is shaped and divided among tensor-parallel ranks, and who sends what to whom."""

from itertools import groupby
from typing import NamedTuple

from msgspec import Struct

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8": 1}
SCALE_BYTES = 4  # each fp8 vector has a float32 scale of its own


class KVLayout(Struct, frozen=True):
    model: str  # a fingerprint: KV means nothing to other weights
    layers: int
    parts: int  # 2 for K and V, 1 for a latent
    heads: int  # over all ranks
    dim: int
    dtype: str
    tp: int

    def heads_of(self, rank: int) -> range:
        """With more ranks than heads, neighbouring ranks hold copies of one head."""
        first = rank * self.heads // self.tp
        return range(first, first + max(1, self.heads // self.tp))

    def row_bytes(self, dtype: str) -> int:
        """One token of one head in one layer."""
        return self.parts * (self.dim * ITEM_BYTES[dtype] + (SCALE_BYTES if dtype == "fp8" else 0))

    @property
    def token_bytes(self) -> int:
        """One token on one rank."""
        return self.layers * len(self.heads_of(0)) * self.row_bytes(self.dtype)

    def mismatch(self, other: "KVLayout") -> str | None:
        """Why KV of the other layout is of no use here. Dtype and TP size may differ freely."""
        for field in ("model", "layers", "parts", "heads", "dim"):
            if getattr(self, field) != getattr(other, field):
                return f"{field} is {getattr(self, field)} here and {getattr(other, field)} there"
        return None


class Route(NamedTuple):
    source: int
    target: int
    heads: range


def routes(source: KVLayout, target: KVLayout) -> list[Route]:
    """Gives every target rank each of its heads exactly once. Ranks that hold copies take turns."""
    holders = [[r for r in range(source.tp) if head in source.heads_of(r)] for head in range(source.heads)]
    found = []
    for rank in range(target.tp):
        senders = {head: holders[head][rank % len(holders[head])] for head in target.heads_of(rank)}
        for sender, run in groupby(senders, senders.__getitem__):
            heads = list(run)
            found.append(Route(sender, rank, range(heads[0], heads[-1] + 1)))
    return found


def wire_dtype(source: KVLayout, target: KVLayout) -> str:
    """The narrower of the two: precision that the target would drop need not travel."""
    return min(source.dtype, target.dtype, key=ITEM_BYTES.__getitem__)

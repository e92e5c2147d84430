"""What a forward pass reads."""

from dataclasses import dataclass

from torch import Tensor

from disagg.kernels.interface import Queries


@dataclass(frozen=True)
class Batch:
    tokens: Tensor
    positions: Tensor
    slots: Tensor  # where each token's KV goes
    queries: Queries
    drawing_rows: Tensor  # those whose logits are needed
    tail: Queries | None  # if set, the last layer caches every token but computes only the drawing rows
    widest: int  # the rows that each data-parallel rank brings to sharded experts

"""What every set of kernels provides. A layer's cache is [parts, heads, slots, dim]."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from kv_transfer.cache import KVTensor


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    row: int  # of the first, in the step's tensors
    length: int
    start: int  # its position in the sequence
    table_at: int  # where the sequence's blocks begin in the table


@dataclass(frozen=True)
class Queries:
    """Which rows attend to which blocks: as whole spans, and the same spans sorted by the kernel that suits them."""

    spans: list[Span]
    singles: Tensor  # [n, 4] spans of one token, in the first n rows
    tiles: Tensor  # [n, 4] pieces of longer spans
    dense: list[Span]  # prompts that start in this step, and so need no cache
    table: Tensor
    block_size: int

    @cached_property
    def blocks(self) -> list[Tensor]:
        """Those that each span attends to."""
        ends = [-(-(span.start + span.length) // self.block_size) for span in self.spans]
        return [self.table[span.table_at :][:end] for span, end in zip(self.spans, ends, strict=True)]


class QueryShape(NamedTuple):
    heads: int
    dim: int
    dtype: torch.dtype


class Rotary(NamedTuple):
    positions: Tensor
    cos_sin: Tensor  # [positions, rotated dim]: the cosines, then the sines


class HeadNorms(NamedTuple):
    query: Tensor
    key: Tensor
    eps: float


class Kernels(Protocol):
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor: ...

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, spare_rows: int = 0) -> Tensor:
        """The result is followed in memory by `spare_rows` rows of zeros."""

    def add_linear(self, residual: Tensor, x: Tensor, weight: Tensor, scale: float, keep: bool) -> None:
        """residual = keep * residual + scale * linear(x, weight)"""

    def gated_linear(self, x: Tensor, gate_up: Tensor) -> Tensor:
        """silu(gate) * up"""

    def rotate_and_store(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        rotary: Rotary,
        norms: HeadNorms | None,
        cache: KVTensor,
        slots: Tensor,
    ) -> None:
        """Normalizes and rotates the ends of q and k ([tokens, heads, dim]) in place, and caches k and v."""

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor | None, cache: KVTensor, queries: Queries, scale: float, value_dim: int
    ) -> Tensor:
        """Causal attention, [tokens, heads, value_dim]. A latent cache's values are the start of its keys."""

    def tile_tokens(self, shape: QueryShape, cache: KVTensor) -> int: ...

    def prepare_dense(self, shape: QueryShape, cache: KVTensor, scale: float, most_tokens: int) -> range:
        """Readies dense attention, and returns the prompt lengths that should use it."""

    def spare_rows(self, queries: Queries) -> int:
        """How far past the last token dense attention will read."""

    def experts(self, x: Tensor, gate_up: Tensor, down: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of each token's chosen experts. Ids outside this rank's experts add nothing."""

    def pick(self, logits: Tensor, settings: Tensor) -> Tensor:
        """Gumbel-max sampling. Each row of `settings` is a temperature (0 is greedy) and two keys for the noise."""

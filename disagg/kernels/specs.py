"""Plain data that layers hand to kernels. It needs no torch, so the planner can build layers too."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

    from kv_transfer.tensor import KVTensor

# Each is [tokens, heads, dim]. A latent has no v, and a layer that reads another's cache has neither k nor v.
QKV = tuple["Tensor", "Tensor | None", "Tensor | None"]

SWIGLU_OAI_ALPHA = 1.702


class Activation(NamedTuple):
    """How an MLP combines its two projections. silu and gelu (in its tanh form) are act(gate) * up.

    swiglu_oai is gpt-oss's: gate * sigmoid(alpha * gate) * (up + 1). With a `limit`, both are clamped to it first.
    """

    kind: Literal["silu", "gelu", "swiglu_oai"]
    limit: float = 0.0


SILU = Activation("silu")
GELU = Activation("gelu")


PackedKind = Literal["fp8", "int4", "mxfp4"]
# A 4-bit matrix is padded to bricks of 16 rows and 128 columns, each of which is contiguous, as memory is read fastest
# in long runs. Seen as [4 words, 4 shifts, 4 threads, 2 halves], a brick's columns are stored as [threads, words,
# halves, shifts], low bits first. A GPU thread then finds what it gives the tensor cores in 16 consecutive bytes, and a
# shift and a mask put neighbouring columns in the halves of a register.
BRICK_ROWS = 16
BRICK_COLUMNS = 128


def packed_shape(kind: PackedKind, num_rows: int, num_columns: int) -> tuple[int, ...]:
    """Of a matrix's values, in bytes."""
    if kind == "fp8":
        return num_rows, num_columns
    return ceil(num_rows / BRICK_ROWS), ceil(num_columns / BRICK_COLUMNS), BRICK_ROWS, BRICK_COLUMNS // 2


@dataclass(frozen=True)
class PackedWeight:
    """A quantized matrix, or one for each expert. A weight is (value - zero) * scale."""

    kind: PackedKind
    shape: tuple[int, ...]  # [..., rows, columns]
    block_rows: int  # the rows that share a scale
    group_size: int  # the columns that do; 0 for all
    values: Tensor  # uint8 [..., *packed_shape]
    scales: Tensor  # [..., blocks of rows, groups]; MXFP4's are float32's exponents, as uint8, for whole bricks
    zeros: Tensor | None = None  # uint8, one for each scale. Without, an int4's zero is 8.
    group_index: Tensor | None = None  # int32 [..., columns], if a group's columns are not consecutive

    @property
    def num_groups(self) -> int:
        return self.scales.shape[-1]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, expert: int) -> PackedWeight:
        zeros, group_index = (None if each is None else each[expert] for each in (self.zeros, self.group_index))
        tensors = (self.values[expert], self.scales[expert], zeros, group_index)
        return PackedWeight(self.kind, self.shape[1:], self.block_rows, self.group_size, *tensors)


Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]


class Routing(NamedTuple):
    """How a router's logits choose a token's experts."""

    top_k: int
    scoring: Scoring
    normalize: bool  # the chosen experts' weights sum to 1
    scale: float
    num_groups: int
    top_groups: int  # a token's experts all come from this many groups


class AttentionOptions(NamedTuple):
    scale: float
    value_dim: int  # a latent's value is the start of its key
    window: int = 0  # how many tokens a query sees, its own included; 0 for all


class RowPlaces(NamedTuple):
    """Where each of a step's rows is in its sequence. Both are int32 [rows]."""

    positions: Tensor
    table_offsets: Tensor  # where its sequence's blocks begin in a cache's `block_tables`


class PagedCache(NamedTuple):
    """One of the caches of a sparse layer. It has an entry for every `ratio` tokens, and one head.

    A row sees the entries whose tokens all lie at or before it. An entry's slot is that of its last token, divided by
    `tokens_per_slot`.
    """

    kv: KVTensor  # [parts, 1, slots, dim]
    slot_mapping: Tensor  # [tokens]: each token's slot, before that division
    block_tables: Tensor  # every sequence's, flattened
    block_size: int
    ratio: int = 1
    window: int = 0  # how many of the latest entries a row sees; 0 for all

    @property
    def tokens_per_slot(self) -> int:
        return min(self.ratio, self.block_size)


class StreamMixing(NamedTuple):
    """The constants of a hyper-connection."""

    norm_eps: float
    eps: float  # keeps gates and sums above zero
    sinkhorn_iterations: int


MAX_INDEX_SCORES = 1 << 26  # the indexer takes a step's rows in parts, so that their float32 scores are no more


class DeltaNetShape(NamedTuple):
    """One key head of Gated DeltaNet.

    Its state has rows of `value_dim` numbers: a matrix for each value head, then the convolution's last inputs.
    """

    key_dim: int
    value_dim: int
    group_size: int  # value heads
    kernel_size: int  # of the convolution

    @property
    def channels(self) -> int:
        """A query, a key and the values."""
        return 2 * self.key_dim + self.group_size * self.value_dim

    @property
    def matrix_rows(self) -> int:
        return self.group_size * self.key_dim

    @property
    def state_rows(self) -> int:
        return self.matrix_rows + ceil((self.kernel_size - 1) * self.channels / self.value_dim)

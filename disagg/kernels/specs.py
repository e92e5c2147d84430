"""Plain data that layers hand to kernels. It needs no torch, so the planner can build layers too."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil, gcd
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

    from kv_transfer.tensor import KVTensor

# Each is [tokens, heads, dim]. MLA has no v, and a layer that shares another's KV cache has neither k nor v.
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


LORA_TILE_COLUMNS = 128


class LoraWeights(NamedTuple):
    """The adapters of one linear layer, which may be several matrices ("parts") fused along their outputs."""

    a: Tensor  # [slots, parts * rank, in_features]
    b: Tensor  # [slots, out_features, rank], with each adapter's scale multiplied in
    segments: tuple[tuple[int, int, int], ...]  # runs of outputs: the first, the end, and their part
    tiles: Tensor  # int32 [tiles, 3]: the segments cut to LORA_TILE_COLUMNS, with columns in units of `alignment`
    alignment: int

    @classmethod
    def of(cls, a: Tensor, b: Tensor, segments: tuple[tuple[int, int, int], ...]) -> LoraWeights:
        unit = gcd(8, *(end for _, end, _ in segments))
        tiles = [
            (first // unit, min(first + LORA_TILE_COLUMNS, end) // unit, part)
            for start, end, part in segments
            for first in range(start, end, LORA_TILE_COLUMNS)
        ]
        return cls(a, b, segments, a.new_empty(0).int().new_tensor(tiles), unit)


PackedKind = Literal["fp8", "int4", "mxfp4"]
# The 4-bit layout. A matrix is padded to "bricks" of 16 rows x 128 columns, each contiguous for fast reads. A brick
# row's columns, viewed as [4 words, 4 shifts, 4 threads, 2 halves], are stored as [threads, words, halves, shifts], low
# bits first. So each GPU thread loads its tensor core operands as 16 consecutive bytes, and one shift and mask puts two
# adjacent columns into the halves of a register.
BRICK_ROWS = 16
BRICK_COLUMNS = 128


def packed_shape(kind: PackedKind, num_rows: int, num_columns: int) -> tuple[int, ...]:
    """The shape of the uint8 tensor that holds a matrix's quantized values."""
    if kind == "fp8":
        return num_rows, num_columns
    return ceil(num_rows / BRICK_ROWS), ceil(num_columns / BRICK_COLUMNS), BRICK_ROWS, BRICK_COLUMNS // 2


@dataclass(frozen=True)
class PackedWeight:
    """A quantized matrix, or one for each expert. A weight is (value - zero) * scale."""

    kind: PackedKind
    shape: tuple[int, ...]  # [..., rows, columns]
    block_rows: int  # the rows that share a scale
    group_size: int  # the columns that share a scale; 0 for all
    values: Tensor  # uint8 [..., *packed_shape]
    scales: Tensor  # [..., row blocks, groups]; for MXFP4, uint8 exponents (e8m0), padded to whole bricks
    zeros: Tensor | None = None  # uint8 zero points, one per scale. If None, int4 uses 8.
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


class Fp8Tokens(NamedTuple):
    """The quantized input of a W8A8 GEMM. It may end in rows of padding."""

    values: Tensor  # fp8 [rows, size]
    scales: Tensor  # float32 [groups, rows]: one group, or one for every 128 columns


class FusedNorm(NamedTuple):
    """An RMSNorm that the kernel before it computes. The fields are `Kernels.rms_norm`'s arguments."""

    weight: Tensor
    eps: float
    next_weight: Tensor | PackedWeight | None = None


Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]


class Routing(NamedTuple):
    """How a router's logits choose a token's experts."""

    top_k: int
    scoring: Scoring
    normalize: bool  # the chosen experts' weights sum to 1
    scale: float
    num_groups: int
    top_groups: int  # grouped top-k: a token's experts all come from this many groups


class AttentionOptions(NamedTuple):
    scale: float
    value_dim: int  # with MLA, the value is the first value_dim elements of the key
    window: int = 0  # how many tokens a query sees, its own included; 0 for all
    looks_ahead: bool = False  # it follows the batch's `lookahead`


class RowPositions(NamedTuple):
    """Each batch row's position in its sequence, and its sequence's block table. Both are int32 [rows]."""

    positions: Tensor
    table_offsets: Tensor  # where its sequence's blocks begin in a cache's `block_tables`


class PagedCache(NamedTuple):
    """One of a sparse attention layer's caches. It has a single head, and one entry for every `ratio` tokens.

    A row can see an entry once all of the entry's tokens are at or before its position. An entry's slot is its last
    token's slot divided by `tokens_per_slot`.
    """

    kv: KVTensor  # [parts, 1, slots, dim]
    slot_mapping: Tensor  # [tokens]: each token's slot, before that division
    block_tables: Tensor  # all sequences' block tables, concatenated
    block_size: int
    ratio: int = 1
    window: int = 0  # how many of the latest entries a row sees; 0 for all
    first_entry: int = 0  # attention skips earlier ones

    @property
    def tokens_per_slot(self) -> int:
        return min(self.ratio, self.block_size)


class StreamMixing(NamedTuple):
    """The constants of a hyper-connection."""

    norm_eps: float
    eps: float  # keeps gates and sums above zero
    sinkhorn_iterations: int


MAX_INDEX_SCORES = 1 << 26  # the indexer processes rows in slices, to hold at most this many float32 scores


class DeltaNetShape(NamedTuple):
    """The sizes of one key head of Gated DeltaNet.

    Its state is stored as rows of `value_dim` elements: one matrix per value head, then the conv1d's recent inputs.
    """

    key_dim: int
    value_dim: int
    group_size: int  # value heads per key head
    kernel_size: int  # of the convolution

    @property
    def channels(self) -> int:
        """The conv1d channels of one key head: its query, its key and its values."""
        return 2 * self.key_dim + self.group_size * self.value_dim

    @property
    def matrix_rows(self) -> int:
        return self.group_size * self.key_dim

    @property
    def state_rows(self) -> int:
        return self.matrix_rows + ceil((self.kernel_size - 1) * self.channels / self.value_dim)

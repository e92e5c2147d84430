"""What every set of kernels provides. A layer's cache is [parts, kv_heads, slots, dim]."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from disagg.kernels.specs import (
    QKV,
    Activation,
    AttentionOptions,
    DeltaNetShape,
    PackedWeight,
    PagedCache,
    Routing,
    RowPlaces,
    StreamMixing,
)
from kv_transfer.tensor import KVTensor

AnyWeight = Tensor | PackedWeight
QKNorms = tuple[Tensor, Tensor | None, float]  # the query's weight [dim], the key's weight [dim], and epsilon
# All float32: the convolution [heads * channels, 1, kernel size], and for each value head, the logarithm of its rate
# of decay and the bias of its step.
DeltaNetWeights = tuple[Tensor, Tensor, Tensor]
Rope = tuple[Tensor, Tensor]  # each token's position [tokens], and the cosines and sines [positions, n]


class QuerySpan(NamedTuple):
    """Consecutive tokens of one sequence. In a tensor, a span is these four numbers; one of length 0 is padding."""

    row: int  # of its first token, in the step's tensors
    length: int
    position: int  # of its first token, in the sequence
    table_offset: int  # where the sequence's blocks begin in `block_tables`

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + self.length)


class KeySplit(NamedTuple):
    """A decode or a tile of a prompt, with one of the equal parts into which its keys are split."""

    row: int
    length: int
    position: int
    table_offset: int
    part: int
    num_parts: int


class SplitMerge(NamedTuple):
    """A span that has several splits, whose results must be merged. One of length 0 is padding."""

    row: int
    length: int
    first_split: int
    num_parts: int


@dataclass(frozen=True)
class AttentionMetadata:
    """Which rows attend to which blocks. Each of `spans` also appears under the GPU kernel that suits it."""

    spans: list[QuerySpan]
    decode_splits: Tensor  # [n, 6]: the spans of one token, the longest splits first
    decode_merges: Tensor  # [n, 4]
    prefill_splits: Tensor  # [n, 6]: longer spans, cut into tiles for the paged kernel
    prefill_merges: Tensor  # [n, 4]; empty if there are tiles enough to fill the device
    dense_prefills: list[QuerySpan]  # the longest spans, whose keys are first laid side by side
    sequences: Tensor  # [n, 4]: every sequence's whole span, for recurrent layers
    block_tables: Tensor  # every sequence's, flattened
    block_size: int

    @cached_property
    def blocks(self) -> list[Tensor]:
        """The blocks that each of `spans` attends to."""
        counts = [ceil((span.position + span.length) / self.block_size) for span in self.spans]
        return [self.block_tables[span.table_offset :][:count] for span, count in zip(self.spans, counts, strict=True)]


class QueryShape(NamedTuple):
    heads: int
    dim: int
    dtype: torch.dtype


class SamplingOptions(NamedTuple):
    """How one row of logits is sampled. In a tensor, these are six float32 numbers."""

    temperature: float = 0.0  # 0 is greedy
    first_key: int = 0  # these two seed the noise; each has 24 bits, which a float32 holds exactly
    second_key: int = 0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0

    @property
    def truncates(self) -> bool:
        return self.top_k > 0 or self.top_p < 1 or self.min_p > 0


class Penalties(NamedTuple):
    """Those of one row of logits. In a tensor, these are five float32 numbers."""

    row: int
    request_index: int  # its row in the tables of tokens seen
    repetition: float  # counts the prompt too; the other two count only the output
    frequency: float
    presence: float


class Kernels(Protocol):
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """x is [tokens, size], and weight [size]."""

    def linear(self, x: Tensor, weight: AnyWeight, bias: Tensor | None = None, spare_rows: int = 0) -> Tensor:
        """[tokens, in] @ [out, in].T + [out]. The result is followed in memory by `spare_rows` rows of zeros."""

    def float32_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """The same for a few outputs, such as a router's, whose weight, bias and result are float32."""

    def add_linear(self, residual: Tensor, x: Tensor, weight: AnyWeight, scale: float, keep_residual: bool) -> None:
        """In place, on [tokens, out]: residual = keep_residual * residual + scale * linear(x, weight)."""

    def gated_linear(self, x: Tensor, gate_up: AnyWeight, activation: Activation) -> Tensor:
        """activation(gate, up), [tokens, width]. gate_up is [2 * width, in]: the gate's rows, then the others."""

    def expand(self, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
        """One quantized matrix as a plain one."""

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """[tokens, 2 * width] -> [tokens, width]"""

    def rope_and_cache(
        self, qkv: QKV, norms: QKNorms | None, rope: Rope | None, cache: KVTensor, slots: Tensor
    ) -> None:
        """Normalizes and rotates q and k in place, and writes k and v to the cache. slots is [tokens].

        The first n numbers of each head are rotated, or the last n of a latent.
        """

    def attention(
        self,
        qkv: QKV,
        cache: KVTensor,
        metadata: AttentionMetadata,
        options: AttentionOptions,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Causal attention of q over the cache: [tokens, heads, value_dim]. sinks is float32 [heads].

        Only dense prefills read k and v. With a latent cache, their rows are left to `expanded_attention`.
        """

    def expanded_attention(
        self,
        q: tuple[Tensor, Tensor],
        latents: Tensor,
        kv_up: Tensor,
        cache: KVTensor,
        metadata: AttentionMetadata,
        span: QuerySpan,
        scale: float,
    ) -> Tensor:
        """Latent attention for one dense prefill, with keys and values for each head: [span.length, heads, value_dim].

        q is the plain and the rotated part of the step's queries, each [tokens, heads, its dim]. latents is what the
        step has cached, [tokens, 1, rank + rotated dim]. kv_up is [heads * (plain dim + value_dim), rank].
        """

    def rotate(self, heads: Tensor, rope: Rope, interleaved: bool, inverse: bool = False) -> None:
        """In place, on [tokens, heads, n], which may be a slice of wider heads. It pairs neighbours, or the halves."""

    def store(self, x: Tensor, cache: PagedCache) -> None:
        """Writes [tokens, parts * dim] to a cache that has an entry for each token."""

    def compress(
        self,
        tail: PagedCache,
        entries: PagedCache,
        rows: RowPlaces,
        position_bias: Tensor,
        norm: tuple[Tensor, float],
        cos_sin: Tensor,
    ) -> None:
        """Writes the entry of each row that ends a group: a softmax-weighted sum of the tail, normalized and rotated.

        The tail's parts are a value for each group that a token counts in, the later group first, and then a gate for
        each. position_bias is float32 [ratio, groups * dim], and norm is a weight [dim] and epsilon. The entry's end is
        rotated, in neighbouring pairs, to the position of its group's first token.
        """

    def pick_entries(
        self, q: Tensor, weights: Tensor, keys: PagedCache, rows: RowPlaces, top_k: int, max_entries: int
    ) -> Tensor:
        """Each row's entries with the highest sum over heads of weight * relu(q . key): int32 [rows, top_k].

        q is [rows, heads, dim], and weights [rows, heads]. The picks are in no order. If a row sees fewer entries
        than top_k, they come first, and the rest mean nothing. No row sees more than max_entries.
        """

    def sparse_attention(
        self,
        q: Tensor,
        rows: RowPlaces,
        window: PagedCache | None,
        entries: PagedCache | None,
        picks: Tensor | None,
        options: AttentionOptions,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """One softmax of q [rows, heads, dim] over a window and the picked entries: [rows, heads, value_dim].

        Without picks, it takes every entry that a row sees. A value is the start of its key.
        """

    def collapse_streams(
        self, streams: Tensor, logits: Tensor, scale: Tensor, base: Tensor, mixing: StreamMixing
    ) -> tuple[Tensor, Tensor, Tensor]:
        """From residual streams [tokens, n, hidden]: a block's input [tokens, hidden], and two sets of float32 gates.

        Those are [tokens, n] for the block's output, and a doubly stochastic [tokens, from n, to n] for the streams.
        logits is float32 [tokens, n + n + n * n], projected from the streams before they were normalized. base has
        a bias for each, and scale [3] a factor for each of those three parts.
        """

    def expand_streams(self, streams: Tensor, output: Tensor, gates: Tensor, transfer: Tensor) -> Tensor:
        """The streams after a block whose output is [tokens, hidden], given the gates of `collapse_streams`."""

    def gated_delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        weights: DeltaNetWeights,
        shape: DeltaNetShape,
        state: Tensor,
        batch: AttentionMetadata,
    ) -> Tensor:
        """Convolves qkv [tokens, heads, channels], and runs it through the state: [tokens, value heads, value_dim].

        gates is [tokens, 2 * value heads]: each one's beta, then each one's step. state is [heads, slots, value_dim].
        Afterwards, each block that the spans leave or end in holds the state after its last token.
        """

    def target_splits(self, shape: QueryShape, cache: KVTensor, decode: bool) -> int:
        """How many `decode_splits` fill the device, or else how many `prefill_splits`."""

    def tile_tokens(self, shape: QueryShape, cache: KVTensor) -> int:
        """The most tokens that one of `prefill_splits` may have."""

    def prepare_dense(self, shape: QueryShape, cache: KVTensor, scale: float, max_tokens: int) -> range:
        """Warms up dense attention, and returns the prompt lengths that should use it."""

    def spare_rows(self, metadata: AttentionMetadata) -> int:
        """How many rows past the last token of q, k and v dense attention will read."""

    def route(self, logits: Tensor, choice_bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        """float32 [tokens, experts] -> the chosen experts' ids and weights, both [tokens, top_k].

        choice_bias [experts] affects which are chosen, but not their weights.
        """

    def experts(
        self,
        x: Tensor,
        gate_up: AnyWeight,
        down: AnyWeight,
        expert_ids: Tensor,
        weights: Tensor,
        activation: Activation,
        biases: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """The weighted sum of each token's experts: [tokens, hidden], as x is.

        gate_up is [experts, 2 * width, hidden] and down is [experts, hidden, width]. expert_ids and weights are
        [tokens, top_k]. An id that is out of range belongs to another rank, and adds nothing. The biases have the
        matrices' first two dimensions.
        """

    def start_on_side_stream(self, compute: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[], Tensor]:
        """Starts compute(x) beside the kernels that follow, and returns a function that gives its result.

        That must be called, and nothing may write to x before then.
        """

    def penalize(self, logits: Tensor, penalties: Tensor, in_prompt: Tensor, output_counts: Tensor) -> None:
        """In place, on float32 [rows, vocab]. penalties is [n, 5], and the two tables are [requests, vocab]."""

    def mask_logits(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        """In place, on [all rows, vocab]: -inf wherever a bit of masks, uint8 [rows, ceil(vocab / 8)], is clear."""

    def sample(self, logits: Tensor, options: Tensor, truncates: bool) -> Tensor:
        """Gumbel-max sampling: logits [rows, vocab] and SamplingOptions [rows, 6] -> token ids [rows].

        If any row `truncates`, min-p applies, then top-k, then top-p to what is left, as in vLLM. Each keeps the best
        token, and every token whose logit equals that of one it keeps.

        A row gives -1 if its greatest logit is not finite, or if any is NaN.
        """

"""The interface that the Triton and the torch kernels both implement.

A layer's KV cache is [parts, kv_heads, slots, dim]. `parts` is 2 for K and V, or 1 for MLA's latent. A "row" is a
token's index in the batch. "Dense" attention runs on contiguous K and V, rather than on the paged cache.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from disagg.kernels.epilogue import NO_EPILOGUE, Epilogue
from disagg.kernels.specs import (
    QKV,
    Activation,
    AttentionOptions,
    DeltaNetShape,
    Fp8Tokens,
    FusedNorm,
    LoraWeights,
    PackedWeight,
    PagedCache,
    Routing,
    RowPositions,
    StreamMixing,
)
from kv_transfer.tensor import KVTensor

AnyWeight = Tensor | PackedWeight
QKNorms = tuple[Tensor, Tensor | None, float]  # the query's weight [dim], the key's weight [dim], and epsilon
# All float32: the conv1d weight [heads * channels, 1, kernel size], A_log [value heads] and dt_bias [value heads].
DeltaNetWeights = tuple[Tensor, Tensor, Tensor]
Rope = tuple[Tensor, Tensor]  # each token's position [tokens], and the cosines and sines [positions, n]


class QuerySpan(NamedTuple):
    """One sequence's consecutive query tokens. In a tensor, a span is these four integers; length 0 means padding."""

    row: int  # the index of its first token in the batch
    length: int
    position: int  # of its first token, in the sequence
    table_offset: int  # where the sequence's blocks begin in `block_tables`

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + self.length)


class KeySplit(NamedTuple):
    """One unit of split-KV attention: a decode or a prefill tile, and which of `num_parts` key ranges it covers."""

    row: int
    length: int
    position: int
    table_offset: int
    part: int
    num_parts: int


class SplitMerge(NamedTuple):
    """A span whose keys are split, so that its partial results must be merged. Length 0 means padding."""

    row: int
    length: int
    first_split: int
    num_parts: int


class SharedAttention(NamedTuple):
    """Another way to compute a batch's decodes, which reads each shared prefix once (cascade attention).

    A tile of a prefix gathers the queries of many decodes. Each decode then reads only its own keys, and a merge joins
    its partial results. In both kinds of KeySplit, `row` and `length` are a range of `members`.
    """

    prefix_splits: Tensor  # [n, 6] KeySplits, whose rows all attend to the `position` keys from `table_offset` on
    num_prefix_splits: Tensor  # [1]: the rest are padding
    own_splits: Tensor  # [n, 6] KeySplits of the decodes, each with its prefixes cut off
    members: Tensor  # [n, 2]: a row of the batch, and the index of its partial result for part 0 of the tile
    merges: Tensor  # [decodes, 4]: a SplitMerge for each row
    num_partials: int  # at most


@dataclass(frozen=True)
class AttentionMetadata:
    """A batch's attention layout. `spans` lists all queries; the next fields divide them among the GPU kernels."""

    spans: list[QuerySpan]
    decode_splits: Tensor  # [n, 6] KeySplits of the decodes, longest first
    decode_merges: Tensor  # [n, 4] SplitMerges
    prefill_splits: Tensor  # [n, 6] KeySplits of longer spans, tiled for the paged kernel
    prefill_merges: Tensor  # [n, 4] SplitMerges; empty if the tiles fill the GPU without splitting keys
    dense_prefills: list[QuerySpan]  # the longest spans, which use dense attention
    sequences: Tensor  # [n, 4]: every sequence's whole span, for recurrent layers
    block_tables: Tensor  # all sequences' block tables, concatenated
    block_size: int
    decode_tokens: int = 1  # the longest span in `decode_splits`, where a span may include draft tokens
    first_key: int = 0  # decodes do not attend to earlier positions
    shared: SharedAttention | None = None  # a kernel may use it in place of `decode_splits` and `decode_merges`
    rope_positions: Tensor | None = None  # [tokens], with M-RoPE, under which an image shifts the positions after it
    # Only in a step with image tokens:
    rope_offsets: Tensor | None = None  # int64 [tokens, 3]: added to `rope_positions`, for time, height and width
    lookahead: Tensor | None = None  # int32 [tokens]: how many later tokens each attends to; they are in its span

    def without_queries(self) -> "AttentionMetadata":
        splits, merges = self.decode_splits[:0], self.decode_merges[:0]
        return replace(
            self,
            spans=[],
            decode_splits=splits,
            decode_merges=merges,
            prefill_splits=splits,
            prefill_merges=merges,
            dense_prefills=[],
            shared=None,
        )

    @cached_property
    def blocks(self) -> list[Tensor]:
        """The blocks that each of `spans` attends to."""
        counts = [ceil((span.position + span.length) / self.block_size) for span in self.spans]
        return [self.block_tables[span.table_offset :][:count] for span, count in zip(self.spans, counts, strict=True)]


class QueryShape(NamedTuple):
    heads: int
    dim: int
    dtype: torch.dtype


class DenseRule(NamedTuple):
    """Which prefill chunks use dense attention. It is faster than the paged kernel, but fits no mixed CUDA graph."""

    lengths: range = range(0)  # in a step that runs eagerly anyway
    # A chunk after a long context outlasts the launch of its layer's kernels, so its step needs no graph.
    min_long_tokens: int = sys.maxsize
    min_long_pairs: int = 0
    pairs_per_decode_key: float = 0  # a short chunk's paged tiles run beside the step's decodes, which may save more

    def holds(self, position: int, length: int) -> bool:
        return length in self.lengths or self._is_long(position, length)

    def beats_graph(self, position: int, length: int, decode_keys: int) -> bool:
        saves_more = length in self.lengths or length * position >= self.pairs_per_decode_key * decode_keys
        return saves_more and self._is_long(position, length)

    def _is_long(self, position: int, length: int) -> bool:
        return length >= self.min_long_tokens and length * position >= self.min_long_pairs

    @classmethod
    def of_all(cls, rules: "list[DenseRule]") -> "DenseRule":
        """A rule that suits each of a model's kinds of attention."""
        lengths, *limits = zip(*rules or [cls()], strict=True)
        return cls(min(lengths, key=len), *map(max, limits))


class SamplingOptions(NamedTuple):
    """The sampling parameters of one row of logits. In a tensor, these are six float32 values."""

    temperature: float = 0.0  # 0 is greedy
    first_key: int = 0  # the two keys seed the Gumbel noise; each has 24 bits, so that float32 holds it exactly
    second_key: int = 0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0

    @property
    def truncates(self) -> bool:
        return self.top_k > 0 or self.top_p < 1 or self.min_p > 0


class Penalties(NamedTuple):
    """The penalties of one row of logits. In a tensor, these are five float32 values."""

    row: int
    request_index: int  # the request's row in `in_prompt` and `output_counts`
    repetition: float  # counts the prompt too; the other two count only the output
    frequency: float
    presence: float


class Kernels(Protocol):
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, next_weight: AnyWeight | None = None) -> Tensor:
        """x is [tokens, size], and weight [size].

        `next_weight` is that of the GEMM that reads the result. If it takes fp8 activations, the result carries a
        quantized copy, and so must not be changed in place.
        """

    def linear(self, x: Tensor, weight: AnyWeight, bias: Tensor | None = None, spare_rows: int = 0) -> Tensor:
        """[tokens, in] @ [out, in].T + [out]. The result is followed in memory by `spare_rows` rows of zeros."""

    def float32_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`linear` with a float32 weight, bias and result, for narrow outputs such as an MoE router's logits.

        It returns partial sums, [parts, tokens, out], which the next kernel adds up.
        """

    def add_linear(
        self,
        residual: Tensor,
        x: Tensor | Fp8Tokens,
        weight: AnyWeight,
        scale: float,
        keep_residual: bool,
        norm: FusedNorm | None = None,
    ) -> Tensor:
        """In place, on [tokens, out]: residual = keep_residual * residual + scale * linear(x, weight).

        Returns the `norm` of the new residual, or without one the residual itself.
        """

    def gated_linear(
        self, x: Tensor, gate_up: AnyWeight, activation: Activation, next_weight: AnyWeight | None = None
    ) -> Tensor | Fp8Tokens:
        """activation(gate, up): [tokens, width]. gate_up is [2 * width, in], with the gate's rows first.

        With `next_weight`, the result may be quantized, and only `add_linear` with that weight may read it.
        """

    def add_lora(self, out: Tensor, x: Tensor, weights: LoraWeights, slots: Tensor, scale: float) -> None:
        """In place, on [tokens, out]: out += scale * x @ A.T @ B.T, by each token's slot. Slot 0 adds nothing."""

    def expand(self, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
        """Dequantizes one matrix to [rows, columns]."""

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """[tokens, 2 * width] -> [tokens, width]"""

    def rope_and_cache(
        self, qkv: QKV, norms: QKNorms | None, rope: Rope | None, cache: KVTensor, slots: Tensor
    ) -> None:
        """Applies QK norm and RoPE to q and k in place, and writes k and v to the cache. slots is [tokens].

        RoPE applies to the first n dimensions of each head, or to the last n with MLA.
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

        Only dense prefills read k and v. With MLA, their rows are left for `expanded_attention` to compute.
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
        """Non-absorbed MLA for one dense prefill, with K and V built per head: [span.length, heads, value_dim].

        q is the batch's (q_nope, q_rope), each [tokens, heads, its dim]. latents is what this step wrote to the cache,
        [tokens, 1, rank + rope dim]. kv_up is kv_b_proj's weight, [heads * (nope dim + value_dim), rank].
        """

    def rotate(self, heads: Tensor, rope: Rope, interleaved: bool, inverse: bool = False) -> None:
        """In-place RoPE on [tokens, heads, n], which may be a view. `interleaved` is GPT-J style, otherwise NeoX."""

    def norm_and_rotate(
        self, heads: Tensor, weight: Tensor | None, eps: float, rope: Rope, cache: PagedCache | None
    ) -> None:
        """RMSNorm of each of [tokens, heads, dim], and then interleaved RoPE on its last dimensions.

        With a cache, there is one head, which is written there and is then undefined. Otherwise this works in place.
        """

    def store(self, x: Tensor, cache: PagedCache) -> None:
        """Writes [tokens, parts * dim] to a cache that has an entry for each token."""

    def compress(
        self,
        tail: PagedCache,
        entries: PagedCache,
        rows: RowPositions,
        position_bias: Tensor,
        norm: tuple[Tensor, float],
        cos_sin: Tensor,
    ) -> None:
        """For each row that completes a group of `ratio` tokens, writes a softmax-weighted sum of `tail` to `entries`.

        A token contributes to one or two groups. The tail's parts are its value for each, the later group first, then
        its gate logits for each. position_bias is float32 [ratio, groups * dim], and norm is (weight [dim], epsilon).
        The sum is normalized, and its last dimensions get interleaved RoPE at the position of the group's first token.
        """

    def pick_entries(
        self, q: Tensor, weights: Tensor, keys: PagedCache, rows: RowPositions, top_k: int, max_entries: int
    ) -> Tensor:
        """Selects each row's top_k entries by the sum over heads of weight * relu(q . key): int32 [rows, top_k].

        q is [rows, heads, dim], and weights [rows, heads]. The result is unordered. If a row can see fewer than top_k
        entries, those come first and the rest is undefined. max_entries is an upper bound on what any row can see.
        """

    def sparse_attention(
        self,
        q: Tensor,
        rows: RowPositions,
        window: PagedCache | None,
        entries: PagedCache | None,
        picks: Tensor | None,
        options: AttentionOptions,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Attention of q [rows, heads, dim] over a sliding window and selected entries: [rows, heads, value_dim].

        picks is [rows, top_k]; None selects all visible entries. A value is the first value_dim elements of its key.
        """

    def collapse_streams(
        self,
        streams: Tensor,
        logits: Tensor,
        scale: Tensor,
        base: Tensor,
        mixing: StreamMixing,
        norm: tuple[Tensor, float],
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Reduces mHC's residual streams [tokens, n, hidden] to a block's input [tokens, hidden], and computes gates.

        The float32 gates are [tokens, n] for the block's output, and a doubly stochastic [tokens, from n, to n] that
        mixes the streams. logits is `float32_linear` of the unnormalized streams, [parts, tokens, n + n + n * n]. base
        has a bias for each logit, and scale [3] a factor for each of the three groups. The block's input gets the
        RMSNorm `norm`, which is (weight [hidden], epsilon).
        """

    def expand_streams(self, streams: Tensor, output: Tensor, gates: Tensor, transfer: Tensor) -> Tensor:
        """Mixes a block's output [tokens, hidden] into streams [tokens, n, hidden], by `collapse_streams`' gates."""

    def gated_delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        weights: DeltaNetWeights,
        shape: DeltaNetShape,
        state: Tensor,
        batch: AttentionMetadata,
    ) -> Tensor:
        """Runs the conv1d and the delta rule on qkv [tokens, heads, channels]: [tokens, value heads, value_dim].

        gates is [tokens, 2 * value heads]: all betas, then all time steps. state is [heads, slots, value_dim].
        Afterwards, each block that a span leaves or ends in holds the state after that block's last token.
        """

    def add_leads(
        self, positions: Tensor, table_offsets: Tensor, leads: Tensor, max_blocks: int, is_real: Tensor | None
    ) -> None:
        """In place: positions += leads[table_offsets // max_blocks], where `is_real`. The first two have one stride."""

    def find_slots(
        self,
        out: Tensor,
        positions: Tensor,
        table_offsets: Tensor,
        block_table: Tensor,
        block_size: int,
        is_real: Tensor | None,
    ) -> None:
        """Writes each position's cache slot, or 0 if it is not real. A negative position counts as 0."""

    def max_decode_parts(self, shape: QueryShape, cache: KVTensor) -> int:
        """The most of `decode_splits` that one sequence gains from."""

    def target_splits(self, shape: QueryShape, cache: KVTensor, decode: bool) -> int:
        """The number of `decode_splits` (or of `prefill_splits`, if not `decode`) that it takes to fill the GPU."""

    def tile_tokens(self, shape: QueryShape, cache: KVTensor, decode: bool = False) -> int:
        """The most tokens that one of `prefill_splits` (or of `decode_splits`, if `decode`) may have."""

    def prepare_dense(self, shape: QueryShape, cache: KVTensor, scale: float, max_tokens: int) -> DenseRule:
        """Warms up dense attention, and returns which chunks should use it."""

    def spare_rows(self, metadata: AttentionMetadata) -> int:
        """The rows of padding that q, k and v need, since dense attention reads past the last token."""

    def route(self, logits: Tensor, choice_bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        """`float32_linear`'s [parts, tokens, experts] -> the chosen experts' ids and weights, both [tokens, top_k].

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
        shard: tuple[int, int] | None = None,
        epilogue: Epilogue = NO_EPILOGUE,
    ) -> Tensor:
        """The weighted sum of each token's experts: [tokens, hidden], as x is.

        gate_up is [experts, 2 * width, hidden] and down is [experts, hidden, width]. expert_ids and weights are
        [tokens, top_k]. The biases have the matrices' first two dimensions. `shard` gives this rank's first expert and
        the number on all ranks. Another rank's expert adds nothing. The sum then goes through `epilogue`.
        """

    def start_on_side_stream(self, compute: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[], Tensor]:
        """Starts compute(x) on a side stream, and returns a function that waits for its result.

        The caller must call that function, and must not write to x before then.
        """

    def penalize(self, logits: Tensor, penalties: Tensor, in_prompt: Tensor, output_counts: Tensor) -> None:
        """Applies Penalties [n, 5] in place to float32 logits [rows, vocab]. The two tables are [requests, vocab]."""

    def mask_logits(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        """Sets logits[rows] to -inf wherever the bitmask, uint8 [len(rows), ceil(vocab / 8)], has a 0 bit."""

    def sample(self, logits: Tensor, options: Tensor, truncates: bool) -> Tensor:
        """Gumbel-max sampling: logits [rows, vocab] and SamplingOptions [rows, 6] -> token ids [rows].

        If any row `truncates`, min-p applies, then top-k, then top-p, as in vLLM. Each filter keeps the best token, and
        keeps ties at its threshold. A row returns -1 if its largest logit is not finite, or if any is NaN.
        """

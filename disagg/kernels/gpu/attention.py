"""Paged attention in Triton, for everything but long prefill chunks (see dense_attention.py).

One kernel handles decode and prefill, GQA and MLA, and every KV dtype. Each program takes a tile of tokens x the query
heads that share a KV head, so it reads that head once. A long sequence's keys may be split among several programs, as
in FlashDecoding (see runner/key_splits.py). A second kernel then merges the partial results. A prefix that
several decodes share is one more kind of split (see runner/shared_splits.py).
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from disagg.kernels.gpu import hopper
from disagg.kernels.gpu.dense_attention import dense_attention, plan_first_chunks, softmax_step
from disagg.kernels.gpu.device import (
    LARGE_SHARED_MEMORY,
    PDL,
    Tiling,
    num_processors,
    run_beside_previous_kernel,
    wait_for_previous_kernel,
)
from disagg.kernels.gpu.packed import fma_pairs
from disagg.kernels.interface import AttentionMetadata, DenseRule, QueryShape, SharedAttention
from disagg.kernels.specs import QKV, AttentionOptions
from kv_transfer.tensor import KVTensor

DECODE_PROGRAMS = 768  # a few per SM on a large GPU, to balance uneven sequence lengths
ONE_WARP_PROGRAMS = 1056  # an H100 runs this many at once, and fewer leave its memory bus idle
SEQUENCE_PROGRAMS = 256  # a single decode is already at full speed with these
PROMPT_PROGRAMS = 128  # about one per SM
MERGE_PROGRAMS = 128  # per span; more would slow down the steps that have nothing to merge
ALL_MERGE_PROGRAMS = 1024
PROMPT_ROWS = 128  # rows per prefill tile, for head sizes up to 128
MERGED_AT_ONCE = 32
MIN_DENSE_TOKENS = 513  # below this, the paged kernel is about as fast, unless the context is long
MIN_LONG_TOKENS = 64  # a shorter chunk is bound by reading its keys, or with MLA by expanding them
PAGED_FLOPS = 450e12  # a second, with PROMPT_ROWS rows on an H100; smaller tiles are slower in proportion
PAIRS_PER_HIDDEN_KEY = 430  # on so many pairs of one query head, dense attention saves what hiding a decode's key does
LAYER_LAUNCH_SECONDS = 1e-3  # without a CUDA graph
# Converts four fp8 values to bfloat16 with bit operations, several times faster than cvt. prmt sign-extends bytes.
_FP8_TO_BF16 = tl.constexpr("""{
    .reg .b32 low, high;
    prmt.b32 low, $2, 0, 0x9180; shl.b32 low, low, 4;
    prmt.b32 high, $2, 0, 0xB3A2; shl.b32 high, high, 4;
    and.b32 $0, low, 0x87F087F0; and.b32 $1, high, 0x87F087F0;
}""")
_LOG2_E = tl.constexpr(math.log2(math.e))


def attention(
    qkv: QKV, cache: KVTensor, metadata: AttentionMetadata, options: AttentionOptions, sinks: Tensor | None = None
) -> Tensor:
    q = qkv[0]
    dense_prefills = metadata.dense_prefills if len(cache.values) == 2 else []  # MLA uses expanded_attention instead
    if dense_prefills and len(metadata.spans) == 1:
        return dense_attention(qkv, cache, metadata, dense_prefills[0], options.scale)  # saves a copy
    out = q.new_empty(*q.shape[:2], options.value_dim)
    paged = _PagedAttention(q, out, cache, metadata, options, sinks)
    tiles_partial = paged.prompts() if len(metadata.prefill_splits) else None
    if metadata.shared and len(cache.values) == 2 and not (options.window or metadata.first_key):
        _merge_splits(paged.shared_decodes(metadata.shared), out, metadata.shared.merges)
    elif len(metadata.decode_splits):
        _merge_splits(paged.decodes(), out, metadata.decode_merges)
    _merge_splits(tiles_partial, out, metadata.prefill_merges)
    for span in dense_prefills:
        out[span.rows] = dense_attention(qkv, cache, metadata, span, options.scale)
    return out


def _tiling(shape: QueryShape, cache: KVTensor, decode: bool, fills_device: bool = True) -> Tiling:
    """A row is one query head of one token. Larger heads need smaller tiles to fit registers and shared memory."""
    is_latent = len(cache.values) == 1
    stages = 5 if LARGE_SHARED_MEMORY else 3  # the block table lookup uses up some pipeline stages
    if shape.dtype == torch.float32:
        return Tiling(rows=16, keys=16, warps=4, stages=1)
    if shape.dim > 128 or is_latent:
        keys = 32 if is_latent or shape.dim <= 256 else 16  # MLA loads one tile for both K and V
        tiling = Tiling(rows=16 if decode else 32, keys=keys, warps=4 if decode else 8, stages=2)
    elif not decode:
        tiling = Tiling(rows=PROMPT_ROWS, keys=64, warps=8, stages=stages)
    elif cache.scales is not None and fills_device:  # one warp: with fp8 KV, barriers between warps would dominate
        tiling = Tiling(rows=16, keys=32, warps=1, stages=stages)
    else:  # with more stages, it could not share an SM with a prefill program or with the previous kernel
        tiling = Tiling(rows=16, keys=128, warps=4, stages=3)
    if cache.values.dtype == torch.float32:  # each key takes twice the shared memory
        return tiling._replace(keys=max(16, tiling.keys // 2))
    return tiling


def tile_tokens(shape: QueryShape, cache: KVTensor, decode: bool = False) -> int:
    group_size = shape.heads // cache.values.shape[1]
    return max(1, _tiling(shape, cache, decode).rows // group_size)


def target_splits(shape: QueryShape, cache: KVTensor, decode: bool) -> int:
    tiling = _tiling(shape, cache, decode)
    decode_programs = ONE_WARP_PROGRAMS if tiling.warps == 1 else DECODE_PROGRAMS
    return _splits_for(decode_programs if decode else PROMPT_PROGRAMS, shape, cache, tiling)


def max_decode_parts(shape: QueryShape, cache: KVTensor) -> int:
    return _splits_for(SEQUENCE_PROGRAMS, shape, cache, _tiling(shape, cache, decode=True))


def _splits_for(num_programs: int, shape: QueryShape, cache: KVTensor, tiling: Tiling) -> int:
    num_kv_heads = cache.values.shape[1]
    return max(1, int(num_programs // (num_kv_heads * cdiv(shape.heads // num_kv_heads, tiling.rows))))


def prepare_dense(shape: QueryShape, cache: KVTensor, scale: float, max_tokens: int) -> DenseRule:
    lengths = range(MIN_DENSE_TOKENS, max_tokens + 1)
    is_latent = len(cache.values) == 1
    if lengths and not is_latent and not plan_first_chunks(shape, cache, scale, lengths):
        return DenseRule()
    q = cache.values.new_empty(0, shape.heads, shape.dim, dtype=shape.dtype)
    gains_when_short = is_latent or hopper.suits(q, shape.heads // cache.values.shape[1])
    paged_flops = PAGED_FLOPS * _tiling(shape, cache, decode=False).rows / PROMPT_ROWS
    pairs = int(LAYER_LAUNCH_SECONDS * paged_flops / (4 * shape.heads * shape.dim))
    pairs_per_key = PAIRS_PER_HIDDEN_KEY * cache.values.shape[1] / shape.heads if _hides_decodes(shape, cache) else 0
    return DenseRule(lengths, MIN_LONG_TOKENS if gains_when_short else MIN_DENSE_TOKENS, pairs, pairs_per_key)


def _hides_decodes(shape: QueryShape, cache: KVTensor) -> bool:
    """Hopper's prefill kernel fills its SM. The paged one is slower, but here it makes up for that beside decodes."""
    return cache.scales is None and shape.dim <= 128


class _PagedAttention(NamedTuple):
    """Launches the kernel for each kind of tile.

    Decodes are memory-bound, and the other tiles are compute-bound, so each launch runs beside the one before it.
    """

    q: Tensor  # [tokens, heads, dim]
    out: Tensor  # [tokens, heads, value_dim]; spans that are not split are written here
    cache: KVTensor
    metadata: AttentionMetadata
    options: AttentionOptions
    sinks: Tensor | None

    def prompts(self) -> Tensor | None:
        """Like the next two, returns the partial results for `_merge_splits`. None if there can be none."""
        metadata, tiling = self.metadata, _tiling(self._shape, self.cache, decode=False)
        splits = metadata.prefill_splits
        num_tokens = tile_tokens(self._shape, self.cache)
        partial = self._new_partial(len(splits), num_tokens) if len(metadata.prefill_merges) else None
        if self._suits_hopper():
            hopper.attend_to_splits(self.q, self.out, partial, self.cache, metadata, self.options.scale)
            return partial
        # At most one program per SM: the decode kernel cannot start until every prefill program has started.
        is_persistent = tiling.rows == PROMPT_ROWS and bool(len(metadata.decode_splits))
        self._launch(splits, tiling, partial, num_tokens, decode=False, is_persistent=is_persistent)
        return partial

    def decodes(self) -> Tensor:
        splits, num_tokens = self.metadata.decode_splits, self.metadata.decode_tokens
        partial, is_beside = self._new_partial(len(splits), num_tokens), bool(len(self.metadata.prefill_splits))
        self._launch(splits, self._decode_tiling(splits, is_beside), partial, num_tokens, True, is_beside)
        return partial

    def shared_decodes(self, shared: SharedAttention) -> Tensor:
        partial, has_prompts = self._new_partial(shared.num_partials, 1), bool(len(self.metadata.prefill_splits))
        prefix_tiling = _tiling(self._shape, self.cache, decode=False)
        own_tiling = self._decode_tiling(shared.own_splits, is_beside=True)
        # An SM has no room for both a prompt's tile and a prefix's, and the decodes must not wait behind the two.
        if not has_prompts:
            self._launch(shared.prefix_splits, prefix_tiling, partial, 1, False, is_persistent=True, shared=shared)
        self._launch(shared.own_splits, own_tiling, partial, 1, decode=True, is_beside=True, shared=shared)
        if has_prompts:
            self._launch(shared.prefix_splits, prefix_tiling, partial, 1, False, True, True, shared)
        return partial

    def _suits_hopper(self) -> bool:
        q, _, cache, metadata, options, sinks = self
        if options.window or sinks is not None or (options.looks_ahead and metadata.lookahead is not None):
            return False
        if len(metadata.decode_splits) and _hides_decodes(self._shape, cache):
            return False
        return hopper.can_read(q, cache, metadata.block_size)

    @property
    def _shape(self) -> QueryShape:
        _, num_heads, dim = self.q.shape
        return QueryShape(num_heads, dim, self.q.dtype)

    def _decode_tiling(self, splits: Tensor, is_beside: bool) -> Tiling:
        fills_device = is_beside or len(splits) * self.cache.values.shape[1] >= DECODE_PROGRAMS
        return _tiling(self._shape, self.cache, True, fills_device)

    def _new_partial(self, num_splits: int, num_tokens: int) -> Tensor:
        """Each split stores its unnormalized output, max score and softmax denominator, padded to 16 bytes."""
        _, num_heads, value_dim = self.out.shape
        return self.q.new_empty(num_splits, num_tokens * num_heads, value_dim + 4, dtype=torch.float32)

    def _launch(
        self,
        splits: Tensor,
        tiling: Tiling,
        partial: Tensor | None,
        num_tokens: int,
        decode: bool,
        is_beside: bool = False,
        is_persistent: bool = False,
        shared: SharedAttention | None = None,
    ) -> None:
        """`num_tokens` is the number that `partial` has for each split."""
        q, out, cache, metadata, options, sinks = self
        _, num_heads, dim = q.shape
        value_dim = options.value_dim
        parts, num_kv_heads, num_slots, _ = cache.values.shape
        assert cache.scales is None or cache.rotated_dim == dim - value_dim, "fp8 must hold just a latent's value"
        group_size = num_heads // num_kv_heads
        tile_heads = min(group_size, tiling.rows)
        num_tiles = len(splits) * num_kv_heads * cdiv(group_size, tile_heads)
        padded_value_dim = max(16, next_power_of_2(value_dim))
        padded_rope_dim = max(16, next_power_of_2(dim - value_dim))
        num_programs = min(num_tiles, num_processors(q.device) - is_beside) if is_persistent else num_tiles
        lookahead = metadata.lookahead if options.looks_ahead and not (decode or shared) else None
        members = num_prefix_splits = None
        if shared:
            members = shared.members
            if not decode:
                num_prefix_splits, sinks = shared.num_prefix_splits, None  # a decode's own keys include its sink
        _paged_attention_kernel[(num_programs + is_beside,)](
            q, out, partial, cache.values, cache.scales, cache.rotated, sinks, splits, metadata.block_tables, num_tiles,
            q.stride(0), num_slots, options.scale * math.log2(math.e), options.window, decode, is_beside,
            num_heads, num_kv_heads, tile_heads, dim, value_dim, padded_value_dim, padded_rope_dim, parts == 1,
            metadata.block_size, tiling.rows, tiling.keys, num_tokens, metadata.first_key if decode else 0,
            lookahead, members, num_prefix_splits, num_warps=tiling.warps, num_stages=tiling.stages, **PDL,
        )  # fmt: skip


def _merge_splits(partial: Tensor | None, out: Tensor, merges: Tensor) -> None:
    """partial is [splits, a tile's tokens * heads, dim + 4], and out [tokens, heads, dim]."""
    if partial is not None and len(merges):
        _, num_heads, dim = out.shape
        num_vectors, padded_dim = partial.shape[1], max(16, next_power_of_2(dim))
        num_warps = cdiv(padded_dim, 128)  # the fewest that hold a tile, as reductions across warps are slow
        # Spans may be shorter than a tile, as are decodes without drafts, and idle programs take time too.
        num_programs = min(num_vectors, MERGE_PROGRAMS, max(num_heads, ALL_MERGE_PROGRAMS // len(merges)))
        _merge_splits_kernel[(len(merges), num_programs)](
            partial, out, merges, num_vectors, num_heads, dim, padded_dim, MERGED_AT_ONCE, num_warps=num_warps, **PDL
        )


@triton.constexpr_function
def fp8_weight_gain(dtype: tl.dtype) -> float:
    """A factor on (softmax weight * fp8 V scale) that keeps it from underflowing float16. The caller divides it out.

    A scale is the vector's absmax / 448, so the result cannot overflow.
    """
    return 256.0 if dtype.is_fp16() else 1.0


@triton.jit(do_not_specialize=["num_tiles", "num_slots"])
def _paged_attention_kernel(
    q: tl.tensor, out: tl.tensor, partial: tl.tensor, cache: tl.tensor, scales: tl.tensor, rotated: tl.tensor,
    sinks: tl.tensor, splits: tl.tensor, block_tables: tl.tensor, num_tiles: tl.tensor, q_stride: tl.tensor,
    num_slots: tl.tensor, log2_scale: tl.tensor, WINDOW: tl.constexpr, DECODE: tl.constexpr,
    BESIDE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, TILE_HEADS: tl.constexpr,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, PADDED_VALUE_DIM: tl.constexpr, PADDED_ROPE_DIM: tl.constexpr,
    LATENT: tl.constexpr, BLOCK_SIZE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, TOKENS: tl.constexpr,
    FIRST_KEY: tl.constexpr, lookahead: tl.tensor, members: tl.tensor, num_prefix_splits: tl.tensor,
) -> None:  # fmt: skip
    """A decode program handles one tile. Any other loops over tiles, as a persistent kernel."""
    if BESIDE:
        if run_beside_previous_kernel():
            return
    else:
        wait_for_previous_kernel()
    TILES_PER_SPLIT: tl.constexpr = KV_HEADS * ((HEADS // KV_HEADS + TILE_HEADS - 1) // TILE_HEADS)
    if num_prefix_splits is not None:
        num_tiles = tl.load(num_prefix_splits) * TILES_PER_SPLIT
    num_programs = tl.num_programs(0) - 1 if BESIDE else tl.num_programs(0)
    num_steps = 1 if DECODE else tl.cdiv(num_tiles - tl.program_id(0), num_programs)
    for step in tl.range(num_steps, disable_licm=True):  # hoisting would use registers that decodes need
        tile = step * num_programs + tl.program_id(0)
        split_index = tile // TILES_PER_SPLIT
        split = splits + split_index * 6
        if tl.load(split + 1) > 0:  # length 0 is padding
            _attend_tile(
                q, out, partial, cache, scales, rotated, sinks, split, split_index, tile % TILES_PER_SPLIT,
                block_tables, q_stride, num_slots, log2_scale, WINDOW, DECODE, HEADS, KV_HEADS, TILE_HEADS, DIM,
                VALUE_DIM, PADDED_VALUE_DIM, PADDED_ROPE_DIM, LATENT, BLOCK_SIZE, ROWS, KEYS, TOKENS, FIRST_KEY,
                lookahead, members,
            )  # fmt: skip


@triton.jit
def _attend_tile(
    q: tl.tensor, out: tl.tensor, partial: tl.tensor, cache: tl.tensor, scales: tl.tensor, rotated: tl.tensor,
    sinks: tl.tensor, split: tl.tensor, split_index: tl.tensor, head_tile: tl.tensor, block_tables: tl.tensor,
    q_stride: tl.tensor, num_slots: tl.tensor, log2_scale: tl.tensor, WINDOW: tl.constexpr, DECODE: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, TILE_HEADS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr, PADDED_ROPE_DIM: tl.constexpr, LATENT: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, TOKENS: tl.constexpr, FIRST_KEY: tl.constexpr, lookahead: tl.tensor,
    members: tl.tensor,
) -> None:  # fmt: skip
    IS_PREFIX: tl.constexpr = members is not None and not DECODE
    GROUP_SIZE: tl.constexpr = HEADS // KV_HEADS
    TILES_PER_GROUP: tl.constexpr = (GROUP_SIZE + TILE_HEADS - 1) // TILE_HEADS
    first_row = tl.load(split)
    length = tl.load(split + 1)
    first_position = tl.load(split + 2)
    block_table = block_tables + tl.load(split + 3)

    # Each of the tile's rows is one query head of one token.
    kv_head = head_tile // TILES_PER_GROUP
    token = tl.arange(0, ROWS) // TILE_HEADS
    head_in_group = head_tile % TILES_PER_GROUP * TILE_HEADS + tl.arange(0, ROWS) % TILE_HEADS
    row = (first_row + token).to(tl.int64)
    head = kv_head * GROUP_SIZE + head_in_group
    row_mask = (token < length) & (head_in_group < GROUP_SIZE)
    if members is not None:
        row = tl.load(members + 2 * row, row_mask, 0).to(tl.int64)
    column = tl.arange(0, PADDED_VALUE_DIM)[None, :]
    rope_column = VALUE_DIM + tl.arange(0, PADDED_ROPE_DIM)[None, :]  # MLA's RoPE part follows the value
    query_ptrs = (q + row * q_stride + head * DIM)[:, None]
    query = tl.load(query_ptrs + column, row_mask[:, None] & (column < VALUE_DIM), 0.0)
    if LATENT:
        query_rope = tl.load(query_ptrs + rope_column, row_mask[:, None] & (rope_column < DIM), 0.0)

    context_len = first_position if IS_PREFIX else first_position + length
    if lookahead is not None:  # an image's tokens also attend to its later tokens
        last_visible = tl.where(row_mask, first_position + token + tl.load(lookahead + row, row_mask, 0), 0)
        context_len = tl.max(last_visible) + 1
    begin = tl.maximum(first_position - WINDOW + 1, FIRST_KEY) if WINDOW else FIRST_KEY
    end = context_len
    part = 0
    if partial is not None:
        part = tl.load(split + 4)
        num_parts = tl.load(split + 5)
        keys_per_part = tl.cdiv(tl.cdiv(context_len - begin, num_parts), KEYS) * KEYS
        begin += part * keys_per_part
        end = tl.minimum(begin + keys_per_part, context_len)
    key_base = kv_head.to(tl.int64) * num_slots
    value_base = key_base if LATENT else (kv_head + KV_HEADS).to(tl.int64) * num_slots

    max_score = tl.full([ROWS], -1e30, tl.float32)
    weight_sum = tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, PADDED_VALUE_DIM], tl.float32)
    if sinks is not None:  # only the first split includes the sink
        has_sink = row_mask & (part == 0)
        max_score = tl.where(has_sink, tl.load(sinks + head, row_mask, 0.0) * _LOG2_E, max_score)
        weight_sum = has_sink.to(tl.float32)
    # Apply the fp8 scales to whichever is smaller: the scores, or the K and V tiles.
    SCALES_SCORES: tl.constexpr = scales is not None and ROWS < PADDED_VALUE_DIM
    DTYPE: tl.constexpr = query.dtype
    STRIDE: tl.constexpr = DIM if rotated is None else VALUE_DIM
    ROPE_DIM: tl.constexpr = DIM - VALUE_DIM
    # Prefill loops over the keys in two ranges. All rows can see the first range, so it needs no causal mask.
    TWO_PASSES: tl.constexpr = not DECODE and not WINDOW
    for MASKED in tl.static_range(0 if TWO_PASSES else 1, 2):
        stop = end if MASKED else tl.maximum(begin, tl.minimum(first_position, end) // KEYS * KEYS)
        for first_key in range(begin, stop, KEYS):
            position = first_key + tl.arange(0, KEYS)
            # Clamping to the last key is cheaper than masking every load.
            read = (tl.minimum(position, end - 1) if MASKED else position).to(tl.uint32)
            slot = tl.load(block_table + read // BLOCK_SIZE) * BLOCK_SIZE + (read % BLOCK_SIZE).to(tl.int32)
            keys = _load_vectors(
                cache, scales, key_base, slot, 0, VALUE_DIM, PADDED_VALUE_DIM, STRIDE, DTYPE, SCALES_SCORES
            )
            scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
            if LATENT:
                values = keys
            else:
                values = _load_vectors(
                    cache, scales, value_base, slot, 0, VALUE_DIM, PADDED_VALUE_DIM, STRIDE, DTYPE, SCALES_SCORES
                )
            if SCALES_SCORES:
                scores *= _load_scales(scales + key_base, slot, DTYPE)[None, :]
            if LATENT:
                if rotated is None:
                    ends = _load_vectors(cache, None, key_base, slot, VALUE_DIM, DIM, PADDED_ROPE_DIM, DIM, DTYPE)
                else:
                    ends = _load_vectors(rotated, None, key_base, slot, 0, ROPE_DIM, PADDED_ROPE_DIM, ROPE_DIM, DTYPE)
                scores = tl.dot(query_rope, tl.trans(ends), scores, input_precision="ieee")
            if MASKED and IS_PREFIX:
                scores = tl.where(position[None, :] < end, scores, float("-inf"))
            elif MASKED:
                is_visible = position[None, :] <= (first_position + token)[:, None]
                if lookahead is not None:
                    is_visible |= position[None, :] <= last_visible[:, None]
                if WINDOW:
                    is_visible &= position[None, :] > (first_position + token - WINDOW)[:, None]
                scores = tl.where(is_visible, scores, float("-inf"))

            weights, max_score, weight_sum, acc = softmax_step(scores, log2_scale, max_score, weight_sum, acc)
            if SCALES_SCORES:
                weights *= _load_scales(scales + value_base, slot, DTYPE)[None, :] * fp8_weight_gain(DTYPE)
            acc = tl.dot(weights.to(DTYPE), values, acc, input_precision="ieee")
        begin = stop
    if SCALES_SCORES:
        acc *= 1 / fp8_weight_gain(DTYPE)

    out_mask = row_mask[:, None] & (column < VALUE_DIM)
    out_ptrs = (out + (row * HEADS + head) * VALUE_DIM)[:, None] + column
    if members is not None:
        vector = (tl.load(members + 1 + 2 * (first_row + token), row_mask, 0) + part).to(tl.int64) * HEADS + head
        _store_partial(partial, vector, acc, max_score, weight_sum, row_mask, VALUE_DIM, PADDED_VALUE_DIM)
    elif partial is None:  # noqa: SIM114 (this is known at compile time, and the next only when it runs)
        tl.store(out_ptrs, acc / weight_sum[:, None], out_mask)
    elif num_parts == 1:
        tl.store(out_ptrs, acc / weight_sum[:, None], out_mask)
    else:
        vector = (split_index.to(tl.int64) * TOKENS + token) * HEADS + head
        _store_partial(partial, vector, acc, max_score, weight_sum, row_mask, VALUE_DIM, PADDED_VALUE_DIM)


@triton.jit
def _store_partial(
    partial: tl.tensor, vector: tl.tensor, acc: tl.tensor, max_score: tl.tensor, weight_sum: tl.tensor,
    row_mask: tl.tensor, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, PADDED_DIM)[None, :]
    pointers = partial + vector * (DIM + 4)
    tl.store(pointers[:, None] + column, acc, row_mask[:, None] & (column < DIM))
    tl.store(pointers + DIM, max_score, row_mask)
    tl.store(pointers + DIM + 1, weight_sum, row_mask)


@triton.jit
def _load_vectors(
    cache: tl.tensor, scales: tl.tensor, base: tl.tensor, slot: tl.tensor, FIRST: tl.constexpr, END: tl.constexpr,
    COLUMNS: tl.constexpr, DIM: tl.constexpr, DTYPE: tl.constexpr, UNSCALED: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """Loads columns FIRST to END of one head's slots [n], as [n, COLUMNS]. UNSCALED leaves fp8 scales to the caller."""
    column = FIRST + tl.arange(0, COLUMNS)[None, :]
    pointers = (cache + base * DIM + slot.to(tl.int64) * DIM)[:, None] + column
    tile = tl.load(pointers) if FIRST + COLUMNS == END else tl.load(pointers, column < END, 0.0)
    if scales is not None and DTYPE.is_bf16():
        bits = tile.to(tl.int8, bitcast=True)
        tile = tl.inline_asm_elementwise(_FP8_TO_BF16, "=r,=r,r", [bits], tl.bfloat16, True, 4)
        if not UNSCALED:
            tile = fma_pairs(tile, _load_scales(scales + base, slot, DTYPE).to(DTYPE)[:, None], tl.zeros([], DTYPE))
    elif scales is not None and not UNSCALED:
        tile = tile.to(tl.float32) * _load_scales(scales + base, slot, DTYPE)[:, None]
    return tile.to(DTYPE)


@triton.jit
def _load_scales(scales: tl.tensor, slot: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """For bfloat16, includes a factor of 2 ** 120: `_FP8_TO_BF16` does not correct the exponent bias."""
    return tl.load(scales + slot) * (2.0**120 if DTYPE.is_bf16() else 1.0)


@triton.jit
def _merge_splits_kernel(
    partial: tl.tensor, out: tl.tensor, merges: tl.tensor, VECTORS: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """Merges the partial results of one span. Each program takes some of its (token, head) vectors."""
    merge = merges + tl.program_id(0) * 4
    span_out = out + tl.load(merge).to(tl.int64) * HEADS * DIM
    length = tl.load(merge + 1)
    first_split = tl.load(merge + 2).to(tl.int64)
    num_parts = tl.load(merge + 3)
    wait_for_previous_kernel()  # no kernel writes `merges`
    for vector in range(tl.program_id(1), length * HEADS, tl.num_programs(1)):
        merge_splits(partial, span_out, vector, first_split, num_parts, VECTORS, DIM, PADDED_DIM, PARTS)


@triton.jit
def merge_splits(
    partial: tl.tensor, out: tl.tensor, vector: tl.tensor, first_split: tl.tensor, num_parts: tl.tensor,
    VECTORS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, PADDED_DIM)
    max_score = tl.full([], -1e30, tl.float32)
    weight_sum = tl.zeros([], tl.float32)
    acc = tl.zeros([PADDED_DIM], tl.float32)
    for first_part in range(0, num_parts, PARTS):
        part = first_part + tl.arange(0, PARTS)
        part_mask = part < num_parts
        ptrs = partial + ((first_split + part) * VECTORS + vector) * (DIM + 4)
        outputs = tl.load(ptrs[:, None] + column[None, :], part_mask[:, None] & (column < DIM)[None, :], 0.0)
        scores = tl.load(ptrs + DIM, part_mask, -1e30)
        sums = tl.load(ptrs + DIM + 1, part_mask, 0.0)
        new_max = tl.maximum(max_score, tl.max(scores))
        rescale = tl.exp2(max_score - new_max)
        weights = tl.exp2(scores - new_max)
        max_score = new_max
        weight_sum = weight_sum * rescale + tl.sum(weights * sums)
        acc = acc * rescale + tl.sum(outputs * weights[:, None], 0)
    tl.store(out + vector * DIM + column, acc / weight_sum, column < DIM)

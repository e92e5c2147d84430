"""Divides a batch's attention among the kernels: paged_kernel.py, dense_attention.py and hopper/.

A long sequence's keys may be split among several programs, as in FlashDecoding (see runner/key_splits.py), and merge.py
then joins the partial results. A prefix that several decodes share is one more kind of split (runner/shared_splits.py).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from disagg.kernels.gpu import hopper
from disagg.kernels.gpu.dense_attention import dense_attention, plan_first_chunks
from disagg.kernels.gpu.device import (
    LARGE_SHARED_MEMORY,
    PDL,
    Tiling,
    num_processors,
)
from disagg.kernels.gpu.merge import merge_splits
from disagg.kernels.gpu.paged_kernel import paged_attention_kernel
from disagg.kernels.interface import AttentionMetadata, DenseRule, QueryShape, SharedAttention
from disagg.kernels.specs import QKV, AttentionOptions
from kv_transfer.tensor import KVTensor

DECODE_PROGRAMS = 768  # a few per SM on a large GPU, to balance uneven sequence lengths
ONE_WARP_PROGRAMS = 1056  # an H100 runs this many at once, and fewer leave its memory bus idle
SEQUENCE_PROGRAMS = 256  # a single decode is already at full speed with these
PROMPT_PROGRAMS = 128  # about one per SM
PROMPT_ROWS = 128  # rows per prefill tile, for head sizes up to 128
MIN_DENSE_TOKENS = 513  # below this, the paged kernel is about as fast, unless the context is long
MIN_LONG_TOKENS = 64  # a shorter chunk is bound by reading its keys, or with MLA by expanding them
PAGED_FLOPS = 450e12  # a second, with PROMPT_ROWS rows on an H100; smaller tiles are slower in proportion
PAIRS_PER_HIDDEN_KEY = 430  # on so many pairs of one query head, dense attention saves what hiding a decode's key does
LAYER_LAUNCH_SECONDS = 1e-3  # without a CUDA graph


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
        merge_splits(paged.shared_decodes(metadata.shared), out, metadata.shared.merges)
    elif len(metadata.decode_splits):
        merge_splits(paged.decodes(), out, metadata.decode_merges)
    merge_splits(tiles_partial, out, metadata.prefill_merges)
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
        """Like the next two, returns the partial results for `merge_splits`. None if there can be none."""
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
        paged_attention_kernel[(num_programs + is_beside,)](
            q, out, partial, cache.values, cache.scales, cache.rotated, sinks, splits, metadata.block_tables, num_tiles,
            q.stride(0), num_slots, options.scale * math.log2(math.e), options.window, decode, is_beside,
            num_heads, num_kv_heads, tile_heads, dim, value_dim, padded_value_dim, padded_rope_dim, parts == 1,
            metadata.block_size, tiling.rows, tiling.keys, num_tokens, metadata.first_key if decode else 0,
            lookahead, members, num_prefix_splits, num_warps=tiling.warps, num_stages=tiling.stages, **PDL,
        )  # fmt: skip

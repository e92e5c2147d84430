"""Attention for long prefill chunks one at a time, which is faster than the paged kernel's tiles.

A prompt's first chunk uses cuDNN, which takes tens of milliseconds to plan each new length. So lengths are rounded up
to buckets that are planned at startup. Attention is causal, so the padding rows do not affect real tokens.

Later chunks and MLA use kernels that take any length. Hopper's read the paged cache (see hopper/). Otherwise, earlier
KV is gathered from it (and for MLA, expanded into heads) in pieces of PIECE_BYTES, to limit the temporary memory.
"""

import math
from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from disagg.kernels.gpu import hopper
from disagg.kernels.gpu.device import LARGE_SHARED_MEMORY, Tiling
from disagg.kernels.interface import AttentionMetadata, QueryShape, QuerySpan
from disagg.kernels.specs import QKV
from kv_transfer.tensor import KVTensor

PIECE_BYTES = 64 << 20
MAX_FP8_TOKENS = 512  # each tile converts the fp8 that it reads, so a longer chunk gains by gathering it once
MIN_PIECE_KEYS = 8192  # MLA expands only as many heads at once as leave room for this many keys
GATHERED_AT_ONCE = 16


def plan_first_chunks(shape: QueryShape, cache: KVTensor, scale: float, lengths: range) -> bool:
    """Builds cuDNN's plans. Returns False if it cannot take this shape."""
    num_kv_heads, max_tokens = cache.values.shape[1], lengths[-1]
    qkv = cache.values.new_zeros(_bucket(max_tokens), shape.heads + 2 * num_kv_heads, shape.dim, dtype=shape.dtype)
    q, k, v = qkv.split([shape.heads, num_kv_heads, num_kv_heads], 1)
    views = [_bucket_view(x, QuerySpan(0, max_tokens, 0, 0)) for x in (q, k, v)]
    params = torch.backends.cuda.SDPAParams(*views, None, 0, True, True)  # type: ignore[call-arg, arg-type]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        if not torch.backends.cuda.can_use_cudnn_attention(params):
            return False
    for length in {_bucket(length) for length in lengths}:
        _cudnn_attention((q, k, v), QuerySpan(0, length, 0, 0), scale)
    return True


def spare_rows(metadata: AttentionMetadata) -> int:
    return max((_bucket(span.length) - span.length for span in metadata.dense_prefills if not span.position), default=0)


def dense_attention(qkv: QKV, cache: KVTensor, metadata: AttentionMetadata, span: QuerySpan, scale: float) -> Tensor:
    """[span.length, heads, dim]"""
    if not span.position:
        return _cudnn_attention(qkv, span, scale)
    q, k, v = (x[span.rows] for x in qkv if x is not None)
    out, num_keys = q.new_empty(q.shape), span.position + span.length
    if (cache.scales is None or span.length <= MAX_FP8_TOKENS) and hopper.can_read(q, cache, metadata.block_size):
        block_table = metadata.block_tables[span.table_offset :]
        attention = hopper.SpanAttention([q], out, k.shape[1], num_keys, scale)
        attention.read_cache(cache, block_table, metadata.block_size, span.position)
        return out
    piece_keys = max(1, PIECE_BYTES // (2 * k[0].nbytes))
    softmax = _start_softmax([q], out, k.shape[1], min(piece_keys, num_keys), scale)
    for first_key, (keys, values) in _pieces([k, v], cache, metadata, span, piece_keys):
        softmax.read_piece([values, keys], span.position - first_key, first_key + len(keys) == num_keys)
    return out


def expanded_attention(
    q: tuple[Tensor, Tensor],
    latents: Tensor,
    kv_up: Tensor,
    cache: KVTensor,
    metadata: AttentionMetadata,
    span: QuerySpan,
    scale: float,
) -> Tensor:
    q_nope, q_rope = (x[span.rows] for x in q)
    _, num_heads, nope_dim = q_nope.shape
    head_up = kv_up.unflatten(0, (num_heads, -1))
    _, width, rank = head_up.shape
    out, num_keys = q_nope.new_empty(span.length, num_heads, width - nope_dim), span.position + span.length
    vectors_per_piece = PIECE_BYTES // (width * kv_up.itemsize)
    heads_at_once = min(max(1, vectors_per_piece // min(num_keys, MIN_PIECE_KEYS)), num_heads)
    piece_keys = vectors_per_piece // heads_at_once
    for first_head in range(0, num_heads, heads_at_once):
        heads = slice(first_head, first_head + heads_at_once)
        up = head_up[heads]
        queries = [q_nope[:, heads], q_rope[:, heads]]
        softmax = _start_softmax(queries, out[:, heads], len(up), min(piece_keys, num_keys), scale)
        for first_key, (piece,) in _pieces([latents[span.rows]], cache, metadata, span, piece_keys):
            expanded = (piece[:, 0, :rank] @ up.flatten(0, 1).T).view(len(piece), len(up), width)
            parts = [expanded[..., nope_dim:], expanded[..., :nope_dim], piece[..., rank:]]
            softmax.read_piece(parts, span.position - first_key, first_key + len(piece) == num_keys)
    return out


def _start_softmax(
    q: list[Tensor], out: Tensor, num_kv_heads: int, num_keys: int, scale: float
) -> "hopper.SpanAttention | _RunningSoftmax":
    is_usual_latent = [each.shape[2] for each in (*q, out)] == [128, 64, 128]
    if (len(q) == 1 or is_usual_latent) and hopper.suits(out, out.shape[1] // num_kv_heads):
        return hopper.SpanAttention(q, out, num_kv_heads, num_keys, scale)
    return _RunningSoftmax(q, out, scale)


def _cudnn_attention(qkv: QKV, span: QuerySpan, scale: float) -> Tensor:
    views = [_bucket_view(x, span) for x in qkv if x is not None]
    # Called directly: on an H100 host this launches in 24 us, against 45 us for the public function under sdpa_kernel.
    cudnn_attention = torch.ops.aten._scaled_dot_product_cudnn_attention
    out: Tensor = cudnn_attention(*views, None, False, is_causal=True, scale=scale)[0]
    return out[0].transpose(0, 1)[: span.length]


def _bucket(length: int) -> int:
    step = 512
    for limit, finer_step in ((4096, 256), (2048, 128), (1024, 64)):
        if length <= limit:
            step = finer_step
    return math.ceil(length / step) * step


def _bucket_view(x: Tensor, span: QuerySpan) -> Tensor:
    """[tokens, heads, dim] -> [1, heads, bucket, dim]. The view may extend into the next sequence or `spare_rows`."""
    _, num_heads, dim = x.shape
    length = _bucket(span.length)
    row_stride = x.stride(0)
    offset = int(x.storage_offset()) + span.row * row_stride
    return x.as_strided((1, num_heads, length, dim), (length * row_stride, dim, row_stride, 1), offset)


def _pieces(
    own: list[Tensor], cache: KVTensor, metadata: AttentionMetadata, span: QuerySpan, size: int
) -> Iterator[tuple[int, list[Tensor]]]:
    """Yields a span's context in pieces: (first position, [K, V] or [latent]), each tensor [keys, kv_heads, dim].

    Earlier tokens are gathered from the cache. The span's own come from `own`, so a first chunk needs no block table.
    """
    parts, num_kv_heads, num_slots, _ = cache.values.shape
    dim = cache.dim
    for start in range(0, span.position, size):
        num_keys = min(size, span.position - start)
        piece = own[0].new_empty(parts, num_kv_heads, num_keys, dim)
        _gather_kernel[(cdiv(num_keys, GATHERED_AT_ONCE), parts * num_kv_heads)](
            piece, cache.values, cache.scales, cache.rotated, metadata.block_tables, span.table_offset, start, num_keys,
            num_slots, metadata.block_size, dim, next_power_of_2(dim), cache.rotated_dim, GATHERED_AT_ONCE,
        )  # fmt: skip
        yield start, list(piece.transpose(1, 2))
    for start in range(0, span.length, size):
        yield span.position + start, [part[start : start + size] for part in own]


class _RunningSoftmax:
    """`hopper.SpanAttention` for any GPU, dtype and head size. With MLA, q and k have a second part, for RoPE."""

    def __init__(self, q: list[Tensor], out: Tensor, scale: float) -> None:
        num_rows, num_heads, value_dim = out.shape
        self._log2_sums = out.new_full((num_heads, num_rows), -1e30, dtype=torch.float32)
        self._log2_scale = scale * math.log2(math.e)
        self._tiling = _tiling(max(q[0].shape[2], value_dim), out.dtype, is_latent=len(q) > 1)
        self._by_row = [_descriptor(x, self._tiling.rows) for x in (out.zero_(), *q, None)[:3]]

    def read_piece(self, parts: list[Tensor], position: int, is_last: bool) -> None:
        num_heads, num_rows = self._log2_sums.shape
        num_keys, num_kv_heads, _ = parts[0].shape
        rows, keys, warps, stages = self._tiling
        by_key = [_descriptor(x, keys) for x in (*parts, None)[:3]]
        _flash_attention_kernel[(cdiv(num_rows, rows) * num_heads,)](
            *self._by_row, *by_key, self._log2_sums, num_rows, num_keys, position, self._log2_scale, num_heads,
            num_heads // num_kv_heads, rows, keys, num_warps=warps, num_stages=stages,
        )  # fmt: skip


def _tiling(dim: int, dtype: torch.dtype, is_latent: bool) -> Tiling:
    if dtype == torch.float32:
        return Tiling(rows=16, keys=16, warps=4, stages=2)
    if dim > 128:
        return Tiling(rows=64, keys=32 if LARGE_SHARED_MEMORY else 16, warps=4, stages=2)
    if is_latent and LARGE_SHARED_MEMORY:
        return Tiling(rows=128, keys=64, warps=8, stages=3)
    return Tiling(rows=64, keys=64, warps=4, stages=3 if LARGE_SHARED_MEMORY else 2)


def _descriptor(x: Tensor | None, tile_tokens: int) -> TensorDescriptor | None:
    """A tensor descriptor for one-head tiles of [tokens, heads, dim]. Out-of-bounds elements read as zero."""
    if x is None:
        return None
    return TensorDescriptor.from_tensor(x, [tile_tokens, 1, max(16, next_power_of_2(x.shape[2]))])


@triton.jit(do_not_specialize=["table_offset", "start", "num_keys", "num_slots"])
def _gather_kernel(
    out: tl.tensor, cache: tl.tensor, scales: tl.tensor, rotated: tl.tensor, block_tables: tl.tensor,
    table_offset: tl.tensor, start: tl.tensor, num_keys: tl.tensor, num_slots: tl.tensor,
    BLOCK_SIZE: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, ROTATED: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(1).to(tl.int64)  # V's heads follow K's
    key = tl.program_id(0) * KEYS + tl.arange(0, KEYS)[:, None]
    column = tl.arange(0, PADDED_DIM)[None, :]
    mask = (key < num_keys) & (column < DIM)
    block = tl.load(block_tables + table_offset + (start + key) // BLOCK_SIZE, key < num_keys, 0)
    cache_row = head * num_slots + block * BLOCK_SIZE + (start + key) % BLOCK_SIZE
    is_value = column < DIM - ROTATED
    values = tl.load(cache + cache_row * (DIM - ROTATED) + column, mask & is_value)
    if scales is not None:
        values = values.to(tl.float32) * tl.load(scales + cache_row)
    if rotated is not None:
        ends = tl.load(rotated + cache_row * ROTATED + (column - (DIM - ROTATED)), mask & (column >= DIM - ROTATED))
        values = tl.where(is_value, values, ends.to(tl.float32))
    tl.store(out + (head * num_keys + key) * DIM + column, values, mask)


@triton.jit(do_not_specialize=["num_rows", "num_keys", "diagonal", "num_heads"])
def _flash_attention_kernel(
    out: tl.tensor, q: tl.tensor, q_rope: tl.tensor, v: tl.tensor, k: tl.tensor, k_rope: tl.tensor,
    log2_sums: tl.tensor, num_rows: tl.tensor, num_keys: tl.tensor, diagonal: tl.tensor, log2_scale: tl.tensor,
    num_heads: tl.tensor, GROUP_SIZE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Row i sees keys 0 to i + diagonal. The last rows have the most work, so they are scheduled first."""
    first_row = (tl.cdiv(num_rows, ROWS) - 1 - tl.program_id(0) // num_heads) * ROWS
    head = tl.program_id(0) % num_heads
    row = first_row + tl.arange(0, ROWS)
    query = _load_tile(q, first_row, head)
    if q_rope is not None:
        query_rope = _load_tile(q_rope, first_row, head)

    # Resume the softmax: earlier pieces act as one key, with their log-sum-exp as score and their output as value.
    sum_ptrs = log2_sums + head * num_rows + row
    max_score = tl.load(sum_ptrs, row < num_rows, 0.0)
    weight_sum = tl.full([ROWS], 1.0, tl.float32)
    acc = _load_tile(out, first_row, head).to(tl.float32)

    last_visible = tl.minimum(row + diagonal, num_keys - 1)
    begin = 0
    end = tl.maximum(tl.minimum(first_row + diagonal, num_keys), 0) // KEYS * KEYS  # all the rows see these
    for MASKED in tl.static_range(2):
        for first_key in range(begin, end, KEYS):
            scores = tl.dot(query, _load_tile(k, first_key, head // GROUP_SIZE).T, input_precision="ieee")
            if q_rope is not None:
                scores = tl.dot(query_rope, _load_tile(k_rope, first_key, 0).T, scores, input_precision="ieee")
            if MASKED:
                key = first_key + tl.arange(0, KEYS)
                scores = tl.where(key[None, :] <= last_visible[:, None], scores, float("-inf"))
            weights, max_score, weight_sum, acc = softmax_step(scores, log2_scale, max_score, weight_sum, acc)
            values = _load_tile(v, first_key, head // GROUP_SIZE)
            acc = tl.dot(weights.to(query.dtype), values, acc, input_precision="ieee")
        begin = end
        end = tl.minimum(first_row + ROWS + diagonal, num_keys)

    tl.debug_barrier()  # every thread has read the sums
    tl.store(sum_ptrs, max_score + tl.log2(weight_sum), row < num_rows)
    out.store([first_row, head, 0], (acc / weight_sum[:, None]).to(query.dtype).reshape(out.block_shape))


@triton.jit
def _load_tile(descriptor: tl.tensor, first_token: tl.tensor, head: tl.tensor) -> tl.tensor:
    return descriptor.load([first_token, head, 0]).reshape(descriptor.block_shape[0], descriptor.block_shape[2])


@triton.jit
def softmax_step(
    scores: tl.tensor, log2_scale: tl.tensor, max_score: tl.tensor, weight_sum: tl.tensor, acc: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax. Returns the weights of scores [rows, keys], and the rescaled running state."""
    new_max = tl.maximum(max_score, tl.max(scores, 1) * log2_scale)
    weights = tl.exp2(scores * log2_scale - new_max[:, None])
    rescale = tl.exp2(max_score - new_max)
    return weights, new_max, weight_sum * rescale + tl.sum(weights, 1), acc * rescale[:, None]

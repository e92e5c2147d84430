"""Divides attention among programs, each of which takes a tile of 128 rows and a range of its keys."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from disagg.kernels.gpu.device import PDL, num_processors, wait_for_previous_kernel
from disagg.kernels.gpu.hopper.loaders import load_contiguous, load_fp8, load_paged
from disagg.kernels.gpu.hopper.ring import WARP_GROUP, shared_tiles, stage_barriers
from disagg.kernels.gpu.hopper.tile import HALF_ROWS, attend
from disagg.kernels.interface import AttentionMetadata
from kv_transfer.tensor import KVTensor

TILE_ROWS = 2 * HALF_ROWS.value
SHARED_BYTES = 224 << 10  # for Q and the ring
PROGRAM_COST_KEYS = 512  # starting a program and merging its result take as long as this many keys
MAX_PARTS = 32
MAX_PARTIAL_BYTES = 256 << 20  # the memory profile at start-up has no long context, so it does not count these
MERGED_AT_ONCE = 16
REGISTERS = gl.constexpr(168)  # for each thread at launch; the loader then gives some of its own to the others
_LAUNCH = dict(num_warps=4, maxnreg=REGISTERS.value, **PDL)


def attend_to_splits(
    q: Tensor, out: Tensor, partial: Tensor | None, cache: KVTensor, metadata: AttentionMetadata, scale: float
) -> None:
    """The paged kernel's work for `metadata.prefill_splits`, with the same results: see attention.py."""
    _, num_heads, dim = q.shape
    _, num_kv_heads, num_slots, _ = cache.values.shape
    if partial is None:  # never used, but with a real one's strides Triton compiles no second kernel for it
        partial = q.new_empty(0, TILE_ROWS, dim + 4, dtype=torch.float32)
    _splits_kernel[(num_kv_heads, len(metadata.prefill_splits))](
        q, q.stride(0), cache.values, cache.scales, num_slots, metadata.block_tables, metadata.prefill_splits, out,
        partial, partial.stride(0), scale * math.log2(math.e), num_heads, num_heads // num_kv_heads,
        metadata.block_size, *_tiling(dim, 0, cache.scales is not None), **_LAUNCH,
    )  # fmt: skip


class SpanAttention:
    """The attention of one prefill chunk, over the paged cache or over contiguous pieces of KV.

    A chunk may have far fewer tiles than the GPU has SMs, so its keys are split until the programs fill whole waves.
    """

    def __init__(self, q: Sequence[Tensor], out: Tensor, num_kv_heads: int, num_keys: int, scale: float) -> None:
        """q's parts and `out` are [tokens, heads, dim]. `num_keys` is about the number that each launch will get."""
        num_tokens, num_heads, dim = out.shape
        self._q = q
        self._out = out
        self._log2_scale = scale * math.log2(math.e)
        self._group_size = num_heads // num_kv_heads
        num_tiles = cdiv(num_tokens, TILE_ROWS // self._group_size)
        part_shape = (num_tokens, num_heads, dim + 4)
        max_parts = max(1, min(MAX_PARTIAL_BYTES // (math.prod(part_shape) * torch.float32.itemsize), MAX_PARTS))
        num_parts = count_parts(num_tiles * num_kv_heads, num_keys, num_processors(out.device), max_parts)
        self._grid = (num_tiles, num_kv_heads, num_parts)
        self._partial = out.new_empty(num_parts, *part_shape, dtype=torch.float32)
        self._resumes = False

    def read_cache(self, cache: KVTensor, block_table: Tensor, block_size: int, position: int) -> None:
        """Attends to all of the keys. `position` is the first query's."""
        paged = (cache.values, cache.scales, cache.values.shape[2], block_table, block_size)
        self._launch(None, paged, position, position + len(self._out), True, cache.scales is not None)

    def read_piece(self, parts: Sequence[Tensor], position: int, is_last: bool) -> None:
        """`parts` are V and the parts of K, each [keys, kv_heads or 1, dim]. The pieces must come in order.

        `position` is the first query's, counted from the piece's first key.
        """
        pieces = tuple((each, each.stride(0), each.stride(1) if each.shape[1] > 1 else 0) for each in parts)
        self._launch(pieces, (None, None, 0, None, 0), position, len(parts[0]), is_last, False)

    def _launch(
        self, pieces: object, paged: tuple[object, ...], position: int, num_keys: int, is_last: bool, is_fp8: bool
    ) -> None:
        out, num_parts = self._out, self._grid[2]
        num_tokens, num_heads, dim = out.shape
        rope_dim = sum(each.shape[2] for each in self._q[1:])
        _span_kernel[self._grid](
            tuple((each, each.stride(0), each.stride(1)) for each in self._q), pieces, *paged, out, out.stride(0),
            self._partial, num_tokens, position, num_keys, int(self._resumes), int(is_last and num_parts == 1),
            self._log2_scale, self._group_size, *_tiling(dim, rope_dim, is_fp8), **_LAUNCH,
        )  # fmt: skip
        self._resumes = True
        if is_last and num_parts > 1:
            _merge_parts_kernel[(cdiv(num_tokens * num_heads, MERGED_AT_ONCE),)](
                self._partial, out, out.stride(0), num_parts, num_tokens, num_heads, dim, MERGED_AT_ONCE, **PDL
            )


def count_parts(num_tiles: int, num_keys: int, num_processors: int, max_parts: int) -> int:
    """Into how many parts to split each tile's keys, so that the last program ends soonest."""
    choices = range(1, max_parts + 1)
    return min(choices, key=lambda n: -(-num_tiles * n // num_processors) * (num_keys // n + PROGRAM_COST_KEYS))


def _tiling(dim: int, rope_dim: int, is_fp8: bool) -> tuple[int, ...]:
    """The kernels' DIM, ROPE_DIM, KEYS, STAGES and LOADER_REGISTERS."""
    keys = 128 if dim <= 128 else 64
    if is_fp8:  # the loader holds two tiles in registers, and its loads need the L1 cache that a third stage would take
        return dim, rope_dim, keys, 2, 104 if dim <= 128 else 88
    stages = (SHARED_BYTES // 2 - TILE_ROWS * (dim + rope_dim)) // (keys * (2 * dim + rope_dim))
    return dim, rope_dim, keys, min(stages, 3), 56


@gluon.jit(do_not_specialize=["num_slots"])
def _splits_kernel(
    q: gl.tensor, q_stride: gl.tensor, cache: gl.tensor, scales: gl.tensor, num_slots: gl.tensor,
    block_tables: gl.tensor, splits: gl.tensor, out: gl.tensor, partial: gl.tensor, partial_stride: gl.tensor,
    log2_scale: gl.tensor, HEADS: gl.constexpr, GROUP_SIZE: gl.constexpr, BLOCK_SIZE: gl.constexpr, DIM: gl.constexpr,
    ROPE_DIM: gl.constexpr, KEYS: gl.constexpr, STAGES: gl.constexpr, LOADER_REGISTERS: gl.constexpr,
) -> None:  # fmt: skip
    kv_head, split = gl.program_id(0), splits + gl.program_id(1) * 6
    wait_for_previous_kernel()
    row, length, position = gl.load(split).to(gl.int64), gl.load(split + 1), gl.load(split + 2)
    block_table, part, num_parts = block_tables + gl.load(split + 3), gl.load(split + 4), gl.load(split + 5)
    if length > 0:  # length 0 is padding
        head = kv_head * GROUP_SIZE
        query = (shared_tiles(q.dtype.element_ty, 2, HALF_ROWS, DIM), q + row * q_stride + head * DIM, q_stride, DIM)
        own_partial = partial + gl.program_id(1).to(gl.int64) * partial_stride + head * (DIM + 4)
        results = (out + (row * HEADS + head) * DIM, HEADS * DIM, own_partial, HEADS, False, num_parts == 1)
        _run_tile(
            (query,), _paged_sources(cache, scales, num_slots, block_table, kv_head, HEADS // GROUP_SIZE, DIM),
            _span(length, position, position + length, part, num_parts, KEYS), results, log2_scale, GROUP_SIZE,
            BLOCK_SIZE, scales is not None, KEYS, STAGES, LOADER_REGISTERS,
        )  # fmt: skip


@gluon.jit(do_not_specialize=["num_slots", "block_table", "num_tokens", "position", "num_keys", "resumes", "is_final"])
def _span_kernel(
    q: gl.tuple, pieces: gl.tuple, cache: gl.tensor, scales: gl.tensor, num_slots: gl.tensor, block_table: gl.tensor,
    BLOCK_SIZE: gl.constexpr, out: gl.tensor, out_stride: gl.tensor, partial: gl.tensor, num_tokens: gl.tensor,
    position: gl.tensor, num_keys: gl.tensor, resumes: gl.tensor, is_final: gl.tensor, log2_scale: gl.tensor,
    GROUP_SIZE: gl.constexpr, DIM: gl.constexpr, ROPE_DIM: gl.constexpr, KEYS: gl.constexpr, STAGES: gl.constexpr,
    LOADER_REGISTERS: gl.constexpr,
) -> None:  # fmt: skip
    """Programs that run together share their keys in L2. The last tiles have the most work, so they start first."""
    TOKENS: gl.constexpr = 2 * HALF_ROWS // GROUP_SIZE
    token = (gl.num_programs(0) - 1 - gl.program_id(0)) * TOKENS
    kv_head, part = gl.program_id(1).to(gl.int64), gl.program_id(2)
    head, num_heads = kv_head * GROUP_SIZE, gl.num_programs(1) * GROUP_SIZE
    length = gl.minimum(num_tokens - token, TOKENS)
    queries: gl.tuple = (_query(q[0], token, head, DIM),)
    if ROPE_DIM:
        queries += (_query(q[1], token, head, ROPE_DIM),)
    if pieces is None:
        sources = _paged_sources(cache, scales, num_slots, block_table, kv_head, gl.num_programs(1), DIM)
    else:
        sources = ()
        for index in gl.static_range(len(pieces)):
            sources += ((pieces[index][0] + kv_head * pieces[index][2], pieces[index][1]),)
    span = _span(length, position + token, num_keys, part, gl.num_programs(2), KEYS)
    partial += ((part * num_tokens + token).to(gl.int64) * num_heads + head) * (DIM + 4)
    out += token.to(gl.int64) * out_stride + head * DIM
    wait_for_previous_kernel()
    _run_tile(
        queries, sources, span, (out, out_stride, partial, num_heads, resumes > 0, is_final > 0), log2_scale,
        GROUP_SIZE, BLOCK_SIZE, scales is not None, KEYS, STAGES, LOADER_REGISTERS,
    )  # fmt: skip


@gluon.jit
def _query(q: gl.tuple, token: gl.tensor, head: gl.tensor, DIM: gl.constexpr) -> gl.tuple:
    pointer, token_stride, head_stride = q
    buffer = shared_tiles(pointer.dtype.element_ty, 2, HALF_ROWS, DIM)
    return buffer, pointer + token.to(gl.int64) * token_stride + head * head_stride, token_stride, head_stride


@gluon.jit
def _paged_sources(
    cache: gl.tensor, scales: gl.tensor, num_slots: gl.tensor, block_table: gl.tensor, kv_head: gl.tensor,
    num_kv_heads: gl.tensor, DIM: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    keys, values = kv_head.to(gl.int64) * num_slots, (kv_head + num_kv_heads).to(gl.int64) * num_slots
    if scales is None:
        sources = (cache + values * DIM, cache + keys * DIM, block_table)
    else:
        sources = ((cache + values * DIM, scales + values), (cache + keys * DIM, scales + keys), block_table)
    return sources


@gluon.jit
def _span(
    length: gl.tensor, position: gl.tensor, num_keys: gl.tensor, part: gl.tensor, num_parts: gl.tensor,
    KEYS: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The tile's tokens and first position, and this part's range of the keys that the tile can see."""
    visible = gl.minimum(gl.maximum(position + length, 0), num_keys)
    keys_per_part = gl.cdiv(visible, num_parts * KEYS) * KEYS
    return length, position, part * keys_per_part, gl.minimum((part + 1) * keys_per_part, visible)


@gluon.jit
def _run_tile(
    queries: gl.tuple, sources: gl.tuple, span: gl.tuple, results: gl.tuple, log2_scale: gl.tensor,
    GROUP_SIZE: gl.constexpr, BLOCK_SIZE: gl.constexpr, IS_FP8: gl.constexpr, KEYS: gl.constexpr, STAGES: gl.constexpr,
    LOADER_REGISTERS: gl.constexpr,
) -> None:  # fmt: skip
    """BLOCK_SIZE is 0 for contiguous KV."""
    first = queries[0][0]
    buffers: gl.tuple = (shared_tiles(first.dtype, STAGES, KEYS, first.shape[2]),)  # V's, and then K's parts'
    for part in gl.static_range(len(queries)):
        buffers += (shared_tiles(first.dtype, STAGES, KEYS, queries[part][0].shape[2]),)
    ring = (buffers, stage_barriers(STAGES, 1 if IS_FP8 else WARP_GROUP), stage_barriers(STAGES, 2))
    gl.warp_specialize(
        [
            (attend, (ring, queries, span, results, log2_scale, GROUP_SIZE, gl.constexpr(0))),
            (attend, (ring, queries, span, results, log2_scale, GROUP_SIZE, gl.constexpr(1))),
            (_load, (ring, sources, span[2], span[3], BLOCK_SIZE, IS_FP8)),
        ],
        [4, 4],
        [(3 * REGISTERS - LOADER_REGISTERS) // 2, LOADER_REGISTERS],
    )


@gluon.jit
def _load(
    ring: gl.tuple, sources: gl.tuple, begin: gl.tensor, end: gl.tensor, BLOCK_SIZE: gl.constexpr, IS_FP8: gl.constexpr
) -> None:
    if IS_FP8:
        load_fp8(ring, sources, begin, end, BLOCK_SIZE)
    elif BLOCK_SIZE:
        load_paged(ring, sources, begin, end, BLOCK_SIZE)
    else:
        load_contiguous(ring, sources, begin, end)


@triton.jit(do_not_specialize=["num_parts", "num_tokens", "num_heads"])
def _merge_parts_kernel(
    partial: tl.tensor, out: tl.tensor, out_stride: tl.tensor, num_parts: tl.tensor, num_tokens: tl.tensor,
    num_heads: tl.tensor, DIM: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """partial [parts, tokens, heads, DIM + 4] -> out [tokens, heads, DIM]"""
    num_rows = num_tokens * num_heads
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), num_rows - 1).to(tl.int64)[:, None]
    column = tl.arange(0, DIM)[None, :]
    max_score = tl.full([ROWS, 1], -1e30, tl.float32)
    weight_sum = tl.zeros([ROWS, 1], tl.float32)
    acc = tl.zeros([ROWS, DIM], tl.float32)
    wait_for_previous_kernel()
    for part in tl.range(num_parts, loop_unroll_factor=4):
        state = partial + (part * num_rows + row) * (DIM + 4)
        score = tl.load(state + DIM)
        new_max = tl.maximum(max_score, score)
        rescale, weight = tl.exp2(max_score - new_max), tl.exp2(score - new_max)
        weight_sum = weight_sum * rescale + weight * tl.load(state + DIM + 1)
        acc = acc * rescale + weight * tl.load(state + column)
        max_score = new_max
    tl.store(out + row // num_heads * out_stride + row % num_heads * DIM + column, acc / weight_sum)

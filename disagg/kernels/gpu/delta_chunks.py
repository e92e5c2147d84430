"""The chunkwise parallel delta rule, for long spans. It runs on the tensor cores.

Within a chunk, each token's update depends on the earlier ones, which gives a triangular system. The first kernel
inverts all chunks' systems in parallel, as they do not depend on the state. The second scans the state across chunks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from disagg.kernels.gpu.delta_spans import SHORT_SPAN, find_long_span, is_stored, load_gates, load_span
from disagg.kernels.gpu.device import LARGE_SHARED_MEMORY, PDL, wait_for_previous_kernel
from disagg.kernels.interface import AttentionMetadata, DeltaNetWeights
from disagg.kernels.specs import DeltaNetShape

CHUNK_TOKENS = 64
FLOAT32_CHUNK_TOKENS = 16  # smaller, since IEEE float32 matmuls cannot use the tensor cores
VALUE_COLUMNS = 32  # state columns per program
_ENTRIES_AT_ONCE = tl.constexpr(256)


def chunked_delta_rule(
    qkv: Tensor,
    gates: Tensor,
    weights: DeltaNetWeights,
    shape: DeltaNetShape,
    state: Tensor,
    batch: AttentionMetadata,
    out: Tensor,
) -> None:
    """Writes the long spans' rows of `out`. qkv [tokens, heads, channels] is the output of the conv1d."""
    num_tokens, num_heads, channels = qkv.shape
    num_value_heads = out.shape[1]
    is_exact = qkv.dtype == torch.float32
    chunk = FLOAT32_CHUNK_TOKENS if is_exact else CHUNK_TOKENS
    max_spans = min(len(batch.sequences), num_tokens // SHORT_SPAN)
    # Per token and value head: its row of the inverse, and its attention weights over the chunk's updates.
    matrices = qkv.new_empty(num_tokens, num_value_heads, 2, chunk)
    # Per value head and token: the cumulative log decay within the chunk, and the L2 norm factors of q and k.
    factors = qkv.new_empty(num_value_heads, 3, num_tokens, dtype=torch.float32)
    common = (qkv, matrices, factors, batch.sequences, len(batch.sequences), num_tokens, num_heads, shape.group_size)
    sizes = (channels, shape.key_dim, max(16, next_power_of_2(shape.key_dim)), chunk)
    _solve_chunks_kernel[(num_tokens // chunk + max_spans, num_value_heads)](
        *common, *sizes, gates, *weights[1:], "ieee" if is_exact else "tf32", **PDL
    )
    _scan_chunks_kernel[(cdiv(shape.value_dim, VALUE_COLUMNS), num_value_heads, max_spans)](
        *common, *sizes, out, batch.block_tables, state, state.stride(0), batch.block_size, shape.state_rows,
        shape.value_dim, VALUE_COLUMNS, num_stages=3 if LARGE_SHARED_MEMORY else 1, **PDL,
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_spans", "num_tokens"])
def _solve_chunks_kernel(
    qkv: tl.tensor, matrices: tl.tensor, factors: tl.tensor, spans: tl.tensor, num_spans: tl.tensor,
    num_tokens: tl.tensor, HEADS: tl.constexpr, GROUP_SIZE: tl.constexpr, CHANNELS: tl.constexpr,
    KEY_DIM: tl.constexpr, PADDED_KEY_DIM: tl.constexpr, CHUNK: tl.constexpr, gates: tl.tensor, log_rate: tl.tensor,
    step_bias: tl.tensor, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one chunk of one value head."""
    wait_for_previous_kernel()
    span, chunk = find_long_span(spans, num_spans, tl.program_id(0), CHUNK)
    if span >= num_spans:
        return
    first_row, length, _, _ = load_span(spans, span)
    VALUE_HEADS: tl.constexpr = HEADS * GROUP_SIZE
    value_head = tl.program_id(1)
    index = tl.arange(0, CHUNK)
    mask = chunk * CHUNK + index < length
    row = first_row + tl.minimum(chunk * CHUNK + index, length - 1)
    key_column = tl.arange(0, PADDED_KEY_DIM)[None, :]
    inputs = (qkv + (row * HEADS + value_head // GROUP_SIZE) * CHANNELS)[:, None] + key_column
    query = tl.load(inputs, key_column < KEY_DIM, 0.0)
    key = tl.load(inputs + KEY_DIM, key_column < KEY_DIM, 0.0)
    query_factor = tl.rsqrt((tl.sum(query.to(tl.float32) * query.to(tl.float32), 1) + 1e-6) * KEY_DIM)
    key_factor = tl.rsqrt(tl.sum(key.to(tl.float32) * key.to(tl.float32), 1) + 1e-6)
    beta, log_decay = load_gates(gates, log_rate, step_bias, row, value_head, VALUE_HEADS)
    total = tl.cumsum(log_decay)
    own_factors = factors + value_head.to(tl.int64) * 3 * num_tokens + row
    tl.store(own_factors, total, mask)
    tl.store(own_factors + num_tokens, query_factor, mask)
    tl.store(own_factors + 2 * num_tokens, key_factor, mask)

    later, earlier = index[:, None], index[None, :]
    between = tl.exp(tl.where(later >= earlier, total[:, None] - total[None, :], float("-inf"))) * key_factor[None, :]
    own_matrices = (matrices + (row * VALUE_HEADS + value_head) * 2 * CHUNK)[:, None] + earlier
    attention = tl.dot(query, tl.trans(key), input_precision="ieee") * query_factor[:, None] * between
    tl.store(own_matrices + CHUNK, attention, mask[:, None])

    # Invert I + (the strictly lower triangle of overlaps) blockwise. Each level doubles the inverted blocks' size.
    overlaps = tl.dot(key, tl.trans(key), input_precision="ieee") * (beta * key_factor)[:, None] * between
    inverse = tl.where(later == earlier, 1.0, tl.where(later ^ earlier == 1, -overlaps, 0.0))
    for level in tl.static_range(1, CHUNK.bit_length() - 1):
        corners = tl.where((later ^ earlier) >> level == 1, overlaps, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION)
    tl.store(own_matrices, inverse * beta[None, :], mask[:, None])


@triton.jit(do_not_specialize=["num_spans", "num_tokens"])
def _scan_chunks_kernel(
    qkv: tl.tensor, matrices: tl.tensor, factors: tl.tensor, spans: tl.tensor, num_spans: tl.tensor,
    num_tokens: tl.tensor, HEADS: tl.constexpr, GROUP_SIZE: tl.constexpr, CHANNELS: tl.constexpr,
    KEY_DIM: tl.constexpr, PADDED_KEY_DIM: tl.constexpr, CHUNK: tl.constexpr, out: tl.tensor, block_tables: tl.tensor,
    state: tl.tensor, head_stride: tl.tensor, BLOCK_SIZE: tl.constexpr, STATE_ROWS: tl.constexpr,
    VALUE_DIM: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program scans some columns of one value head's state through one span.

    It stops wherever the state must be stored. That may split a chunk, in which case each part's inverse is a diagonal
    block of the whole chunk's inverse.
    """
    wait_for_previous_kernel()
    span, _ = find_long_span(spans, num_spans, tl.program_id(2), 1 << 30)
    if span >= num_spans:
        return
    first_row, length, first_position, table_offset = load_span(spans, span)
    block_table = block_tables + table_offset
    last = first_position + length - 1
    VALUE_HEADS: tl.constexpr = HEADS * GROUP_SIZE
    value_head = tl.program_id(1)
    head = value_head // GROUP_SIZE
    in_group = value_head % GROUP_SIZE
    index = tl.arange(0, CHUNK)
    key_column = tl.arange(0, PADDED_KEY_DIM)
    column = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    matrix_mask = (key_column < KEY_DIM)[:, None] & (column < VALUE_DIM)
    matrix_ptrs = state + head.to(tl.int64) * head_stride  # in block 0
    matrix_ptrs += (in_group * KEY_DIM + key_column)[:, None] * VALUE_DIM + column
    source = tl.load(block_table + tl.maximum(first_position - 1, 0) // BLOCK_SIZE).to(tl.int64)
    matrix = tl.load(matrix_ptrs + source * STATE_ROWS * VALUE_DIM, matrix_mask & (first_position > 0), 0.0)
    totals = factors + value_head.to(tl.int64) * 3 * num_tokens + first_row

    begin = 0
    while begin < length:
        entry = (first_position + begin) // BLOCK_SIZE + tl.arange(0, _ENTRIES_AT_ONCE)
        ends = tl.minimum((entry + 1) * BLOCK_SIZE - 1, last)
        stop = tl.min(tl.where(is_stored(block_table, ends, last, BLOCK_SIZE), ends, tl.max(ends)))
        end = stop + 1 - first_position
        for first in range(begin // CHUNK * CHUNK, end, CHUNK):
            token = first + index
            is_token = (token >= begin) & (token < end)
            mask = is_token[:, None]
            row = (first_row + token)[:, None]
            inputs = qkv + (row * HEADS + head) * CHANNELS
            query = tl.load(inputs + key_column[None, :], mask & (key_column < KEY_DIM)[None, :], 0.0)
            key = tl.load(inputs + KEY_DIM + key_column[None, :], mask & (key_column < KEY_DIM)[None, :], 0.0)
            value = tl.load(inputs + 2 * KEY_DIM + in_group * VALUE_DIM + column, mask & (column < VALUE_DIM), 0.0)
            own_matrices = matrices + (row * VALUE_HEADS + value_head) * 2 * CHUNK + index[None, :]
            inverse = tl.load(own_matrices, mask, 0.0)
            attention = tl.load(own_matrices + CHUNK, mask, 0.0)
            total_before = tl.load(totals + begin - 1, begin > first, 0.0)
            total_after = tl.load(totals + tl.minimum(first + CHUNK, end) - 1)
            total = tl.where(is_token, tl.load(totals + token, is_token, 0.0), total_after)
            query_factor = tl.load(totals + num_tokens + token, is_token, 0.0)
            key_factor = tl.load(totals + 2 * num_tokens + token, is_token, 0.0)

            from_start = tl.exp(total - total_before)
            rounded = matrix.to(key.dtype)
            targets = value - tl.dot(key, rounded, input_precision="ieee") * (key_factor * from_start)[:, None]
            updates = tl.dot(inverse, targets.to(key.dtype), input_precision="ieee")
            result = tl.dot(query, rounded, input_precision="ieee") * (query_factor * from_start)[:, None]
            result = tl.dot(attention, updates.to(key.dtype), result, input_precision="ieee")
            tl.store(out + (row * VALUE_HEADS + value_head) * VALUE_DIM + column, result, mask & (column < VALUE_DIM))
            updates *= (key_factor * tl.exp(total_after - total))[:, None]
            matrix *= tl.exp(total_after - total_before)
            matrix = tl.dot(tl.trans(key), updates.to(key.dtype), matrix, input_precision="ieee")
        if is_stored(block_table, stop, last, BLOCK_SIZE):
            block = tl.load(block_table + stop // BLOCK_SIZE).to(tl.int64)
            tl.store(matrix_ptrs + block * STATE_ROWS * VALUE_DIM, matrix, matrix_mask)
        begin = end

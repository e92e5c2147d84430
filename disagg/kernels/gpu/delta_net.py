"""Gated DeltaNet in Triton: a causal conv1d, then the delta rule, which is computed token by token for short spans.

Each kernel reads its initial state from the block of the token before the span. It writes the state after the span's
last token, and also on leaving any block that keeps a snapshot for the prefix cache.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from disagg.kernels.gpu.delta_chunks import chunked_delta_rule
from disagg.kernels.gpu.delta_spans import SHORT_SPAN, find_long_span, is_stored, load_gates, load_span
from disagg.kernels.gpu.device import PDL, wait_for_previous_kernel
from disagg.kernels.interface import AttentionMetadata, DeltaNetWeights
from disagg.kernels.specs import DeltaNetShape

# The conv1d's tile, as (tokens, channels), for short and for long spans.
SHORT_TILE = (1, 512)
LONG_TILE = (64, 32)
VALUE_COLUMNS = 64  # state columns per program


def gated_delta_rule(
    qkv: Tensor, gates: Tensor, weights: DeltaNetWeights, shape: DeltaNetShape, state: Tensor, batch: AttentionMetadata
) -> Tensor:
    num_tokens, num_heads, channels = qkv.shape
    taps, log_rate, step_bias = weights
    num_spans = len(batch.sequences)
    has_chunks = num_tokens >= SHORT_SPAN and (num_tokens > num_spans or len(batch.prefill_splits) > 0)
    max_short = SHORT_SPAN - 1 if has_chunks else num_tokens
    table = (max_short, batch.sequences, batch.block_tables, state, state.stride(0), batch.block_size, shape.state_rows)
    convolved = qkv.new_empty(qkv.shape)
    # Zeroed, since a CUDA graph's padding rows later reach dense attention, where 0 * NaN would corrupt real rows.
    out = qkv.new_zeros(num_tokens, num_heads * shape.group_size, shape.value_dim)

    def convolve(max_spans: int, tokens: int, columns: int) -> None:
        _convolution_kernel[(max_spans, num_heads, cdiv(channels, columns))](
            qkv, taps, convolved, qkv.stride(0), num_spans, *table, num_heads, channels, shape.value_dim,
            shape.matrix_rows, shape.kernel_size, tokens, columns, **PDL,
        )  # fmt: skip

    convolve(num_spans, *SHORT_TILE)
    _delta_rule_kernel[(cdiv(shape.value_dim, VALUE_COLUMNS), out.shape[1], num_spans)](
        convolved, gates, log_rate, step_bias, out, *table, num_heads, shape.group_size, channels, shape.key_dim,
        next_power_of_2(shape.key_dim), shape.value_dim, VALUE_COLUMNS, **PDL,
    )  # fmt: skip
    if has_chunks:
        convolve(min(num_spans, num_tokens // SHORT_SPAN), *LONG_TILE)
        chunked_delta_rule(convolved, gates, weights, shape, state, batch, out)
    return out


@triton.jit
def _load_each(pointers: tl.tensor, STRIDE: tl.constexpr, mask: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    loaded = ()
    for index in tl.static_range(COUNT):
        loaded += (tl.load(pointers + index * STRIDE, mask, 0.0),)  # type: ignore[assignment]
    return loaded


@triton.jit(do_not_specialize=["num_spans", "max_short"])
def _convolution_kernel(
    qkv: tl.tensor, weights: tl.tensor, out: tl.tensor, qkv_stride: tl.tensor, num_spans: tl.tensor,
    max_short: tl.tensor, spans: tl.tensor, block_tables: tl.tensor, state: tl.tensor, head_stride: tl.tensor,
    BLOCK_SIZE: tl.constexpr, STATE_ROWS: tl.constexpr, HEADS: tl.constexpr, CHANNELS: tl.constexpr,
    VALUE_DIM: tl.constexpr, MATRIX_ROWS: tl.constexpr, KERNEL: tl.constexpr, TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes some channels of one head of one span: a short span if TOKENS == 1, otherwise a long one."""
    wait_for_previous_kernel()
    span = tl.program_id(0)
    if TOKENS > 1:
        span, _ = find_long_span(spans, num_spans, span, 1 << 30)
        if span >= num_spans:
            return
    first_row, length, first_position, table_offset = load_span(spans, span)
    if TOKENS == 1:  # noqa: SIM102 (known at compile time)
        if (length == 0) | (length > max_short):
            return
    block_table = block_tables + table_offset
    head = tl.program_id(1)
    channel = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    channel_mask = channel < CHANNELS
    column = head * CHANNELS + channel
    history = state + head.to(tl.int64) * head_stride + MATRIX_ROWS * VALUE_DIM + channel  # in block 0

    source = tl.load(block_table + tl.maximum(first_position - 1, 0) // BLOCK_SIZE).to(tl.int64)
    earlier = _load_each(  # the latest input first
        history + source * STATE_ROWS * VALUE_DIM, CHANNELS, channel_mask & (first_position > 0), KERNEL - 1
    )
    taps = _load_each(weights + column * KERNEL + KERNEL - 1, -1, channel_mask, KERNEL)
    tl.debug_barrier()  # finish reading the history before other threads overwrite it

    last = first_position + length - 1
    for first_token in tl.range(0, length, TOKENS, num_stages=1 if TOKENS == 1 else 3):
        token = first_token + tl.arange(0, TOKENS)[:, None]
        mask = (token < length) & channel_mask
        store_mask = mask & is_stored(block_table, first_position + token, last, BLOCK_SIZE)
        block = tl.load(block_table + tl.minimum(first_position + token, last) // BLOCK_SIZE).to(tl.int64)
        acc = tl.zeros([TOKENS, COLUMNS], tl.float32)
        for back in tl.static_range(KERNEL):
            x = tl.load(qkv + (first_row + token - back) * qkv_stride + column, mask & (token >= back), 0.0)
            x = x.to(tl.float32)
            for age in tl.static_range(back):
                x = tl.where(token == back - 1 - age, earlier[age], x)
            acc += x * taps[back]
            if back < KERNEL - 1:
                tl.store(history + block * STATE_ROWS * VALUE_DIM + back * CHANNELS, x, store_mask)
        tl.store(out + (first_row + token) * HEADS * CHANNELS + column, acc * tl.sigmoid(acc), mask)


@triton.jit(do_not_specialize=["max_short"])
def _delta_rule_kernel(
    qkv: tl.tensor, gates: tl.tensor, log_rate: tl.tensor, step_bias: tl.tensor, out: tl.tensor, max_short: tl.tensor,
    spans: tl.tensor, block_tables: tl.tensor, state: tl.tensor, head_stride: tl.tensor, BLOCK_SIZE: tl.constexpr,
    STATE_ROWS: tl.constexpr, HEADS: tl.constexpr, GROUP_SIZE: tl.constexpr, CHANNELS: tl.constexpr,
    KEY_DIM: tl.constexpr, PADDED_KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The recurrent form. Each program keeps some columns of one value head's state in registers."""
    wait_for_previous_kernel()
    first_row, length, first_position, table_offset = load_span(spans, tl.program_id(2))
    if (length == 0) | (length > max_short):
        return
    block_table = block_tables + table_offset
    VALUE_HEADS: tl.constexpr = HEADS * GROUP_SIZE
    value_head = tl.program_id(1)
    head = value_head // GROUP_SIZE
    in_group = value_head % GROUP_SIZE
    key_column = tl.arange(0, PADDED_KEY_DIM)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    mask = (key_column < KEY_DIM)[:, None] & (column < VALUE_DIM)[None, :]
    matrix_ptrs = state + head.to(tl.int64) * head_stride  # in block 0
    matrix_ptrs += (in_group * KEY_DIM + key_column)[:, None] * VALUE_DIM + column[None, :]

    source = tl.load(block_table + tl.maximum(first_position - 1, 0) // BLOCK_SIZE).to(tl.int64)
    matrix = tl.load(matrix_ptrs + source * STATE_ROWS * VALUE_DIM, mask & (first_position > 0), 0.0)
    last = first_position + length - 1
    for token in range(length):
        row = first_row + token
        inputs = qkv + (row * HEADS + head) * CHANNELS
        query = tl.load(inputs + key_column, key_column < KEY_DIM, 0.0).to(tl.float32)
        key = tl.load(inputs + KEY_DIM + key_column, key_column < KEY_DIM, 0.0).to(tl.float32)
        value = tl.load(inputs + 2 * KEY_DIM + in_group * VALUE_DIM + column, column < VALUE_DIM, 0.0).to(tl.float32)
        query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY_DIM)
        key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
        beta, log_decay = load_gates(gates, log_rate, step_bias, row, value_head, VALUE_HEADS)

        matrix *= tl.exp(log_decay)
        matrix += key[:, None] * (beta * (value - tl.sum(matrix * key[:, None], 0)))[None, :]
        out_ptrs = out + (row * VALUE_HEADS + value_head) * VALUE_DIM + column
        tl.store(out_ptrs, tl.sum(matrix * query[:, None], 0), column < VALUE_DIM)
        if is_stored(block_table, first_position + token, last, BLOCK_SIZE):
            block = tl.load(block_table + (first_position + token) // BLOCK_SIZE).to(tl.int64)
            tl.store(matrix_ptrs + block * STATE_ROWS * VALUE_DIM, matrix, mask)

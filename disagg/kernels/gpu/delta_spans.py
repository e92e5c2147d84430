"""Helpers for the Gated DeltaNet kernels: finding spans, loading gates, and deciding when to store the state."""

import triton
import triton.language as tl

SHORT_SPAN = 16  # shorter spans use the recurrent kernel, and others the chunked one
_SHORT_SPAN = tl.constexpr(SHORT_SPAN)
_SPANS_AT_ONCE = tl.constexpr(256)


@triton.jit
def load_span(spans: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Loads a QuerySpan: (row, length, position, table_offset)."""
    span = spans + index * 4
    return tl.load(span).to(tl.int64), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)


@triton.jit
def find_long_span(
    spans: tl.tensor, num_spans: tl.tensor, piece: tl.tensor, PIECE_TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Numbers the PIECE_TOKENS-sized pieces of all long spans, and maps `piece` to (span, index within that span).

    Past the last piece, span >= num_spans. Short spans are skipped, so the grid needs no programs for decodes.
    """
    span = 0
    pieces_before = 0
    pieces_seen = 0
    for first in range(0, num_spans, _SPANS_AT_ONCE):
        index = first + tl.arange(0, _SPANS_AT_ONCE)
        length = tl.load(spans + index * 4 + 1, index < num_spans, 0)
        pieces = tl.where(length < _SHORT_SPAN, 0, (length - 1) // PIECE_TOKENS + 1)
        is_before = pieces_seen + tl.cumsum(pieces) <= piece
        span += tl.sum(is_before.to(tl.int32))
        pieces_before += tl.sum(tl.where(is_before, pieces, 0))
        pieces_seen += tl.sum(pieces)
    return span, piece - pieces_before


@triton.jit
def is_stored(block_table: tl.tensor, position: tl.tensor, last: tl.tensor, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    """Whether the state after this position must be written to its block."""
    block = tl.load(block_table + tl.minimum(position, last) // BLOCK_SIZE)
    next_block = tl.load(block_table + tl.minimum(position + 1, last) // BLOCK_SIZE)
    return (position == last) | ((block != next_block) & (block != tl.load(block_table + last // BLOCK_SIZE)))


@triton.jit
def load_gates(
    gates: tl.tensor, log_rate: tl.tensor, step_bias: tl.tensor, row: tl.tensor, value_head: tl.tensor,
    VALUE_HEADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Returns beta (the update strength) and the log of the state's decay factor."""
    beta = tl.sigmoid(tl.load(gates + row * 2 * VALUE_HEADS + value_head).to(tl.float32))
    step = tl.load(gates + (row * 2 + 1) * VALUE_HEADS + value_head).to(tl.float32) + tl.load(step_bias + value_head)
    softplus = tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))
    return beta, -tl.exp(tl.load(log_rate + value_head)) * softplus

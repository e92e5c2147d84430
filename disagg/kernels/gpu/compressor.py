"""DeepSeek-V4's KV compression. One program runs per row, and exits unless its token completes a group."""

import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from disagg.kernels.gpu.device import PDL, wait_for_previous_kernel
from disagg.kernels.gpu.norm_rope import rotate_ends
from disagg.kernels.gpu.sparse import entry_slots
from disagg.kernels.specs import PagedCache, RowPositions
from kv_transfer.triton_codec import store_vectors

TOKENS_AT_ONCE = 16


def compress(
    tail: PagedCache,
    entries: PagedCache,
    rows: RowPositions,
    position_bias: Tensor,
    norm: tuple[Tensor, float],
    cos_sin: Tensor,
) -> None:
    _, _, num_tail_slots, dim = tail.kv.values.shape
    _compress_kernel[(len(rows.positions),)](
        tail.kv.values, tail.block_tables, num_tail_slots, entries.kv.values, entries.kv.scales, entries.kv.rotated,
        entries.slot_mapping, *rows, position_bias, *norm, cos_sin, entries.ratio, tail.window // entries.ratio,
        tail.block_size, entries.tokens_per_slot, dim, next_power_of_2(dim), entries.kv.rotated_dim,
        cos_sin.shape[1] // 2, min(TOKENS_AT_ONCE, next_power_of_2(tail.window)), num_warps=8, **PDL,
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_tail_slots"])
def _compress_kernel(
    tail: tl.tensor, tail_tables: tl.tensor, num_tail_slots: tl.tensor, cache: tl.tensor, scales: tl.tensor,
    rotated: tl.tensor, slot_mapping: tl.tensor, positions: tl.tensor, table_offsets: tl.tensor,
    position_bias: tl.tensor, norm: tl.tensor, eps: tl.tensor, cos_sin: tl.tensor, RATIO: tl.constexpr,
    GROUPS: tl.constexpr, BLOCK_SIZE: tl.constexpr, TOKENS_PER_SLOT: tl.constexpr, DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr, ROTATED: tl.constexpr, HALF: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    row = tl.program_id(0)
    end = tl.load(positions + row) + 1
    if end % RATIO != 0:
        return
    block_table = tail_tables + tl.load(table_offsets + row)
    column = tl.arange(0, PADDED_DIM)

    # An online softmax over the tokens, for each column.
    max_gate = tl.full([PADDED_DIM], -1e30, tl.float32)
    weight_sum = tl.zeros([PADDED_DIM], tl.float32)
    acc = tl.zeros([PADDED_DIM], tl.float32)
    for first in range(0, GROUPS * RATIO, TOKENS):
        index = first + tl.arange(0, TOKENS)
        position = end - GROUPS * RATIO + index
        is_token = (index < GROUPS * RATIO) & (position >= 0)
        mask = is_token[:, None] & (column < DIM)[None, :]
        group = (index // RATIO).to(tl.int64)
        slot = entry_slots(block_table, position, is_token, 1, BLOCK_SIZE)
        value_ptrs = (tail + (group * num_tail_slots + slot) * DIM)[:, None] + column[None, :]
        gate_ptrs = (tail + ((GROUPS + group) * num_tail_slots + slot) * DIM)[:, None] + column[None, :]
        bias = tl.load((position_bias + (index % RATIO * GROUPS + group) * DIM)[:, None] + column[None, :], mask, 0.0)
        gates = tl.where(is_token[:, None], tl.load(gate_ptrs, mask, 0.0).to(tl.float32) + bias, float("-inf"))
        new_max = tl.maximum(max_gate, tl.max(gates, 0))
        weights = tl.exp(gates - new_max[None, :])
        rescale = tl.exp(max_gate - new_max)
        max_gate = new_max
        weight_sum = weight_sum * rescale + tl.sum(weights, 0)
        acc = acc * rescale + tl.sum(weights * tl.load(value_ptrs, mask, 0.0).to(tl.float32), 0)
    pooled = acc / weight_sum
    pooled *= tl.rsqrt(tl.sum(pooled * pooled) / DIM + eps) * tl.load(norm + column, column < DIM, 0.0).to(tl.float32)

    entry = rotate_ends(pooled[None, :], cos_sin + (end - RATIO) * 2 * HALF, DIM, HALF)

    entry_slot = tl.zeros([1], tl.int64) + tl.load(slot_mapping + row) // TOKENS_PER_SLOT
    store_vectors(entry, cache, scales, rotated, entry_slot, entry_slot >= 0, DIM, ROTATED)

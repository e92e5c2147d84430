"""Arithmetic on a batch's positions. A step with drafts does it often, and in torch it takes several launches."""

import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.gpu.device import PDL, wait_for_previous_kernel

BLOCK = 256


def add_leads(positions: Tensor, table_offsets: Tensor, leads: Tensor, max_blocks: int, is_real: Tensor | None) -> None:
    if count := len(positions):
        _add_leads_kernel[(triton.cdiv(count, BLOCK),)](
            positions, table_offsets, leads, is_real, count, max_blocks, positions.stride(0), BLOCK, **PDL
        )


def find_slots(
    out: Tensor, positions: Tensor, table_offsets: Tensor, block_table: Tensor, block_size: int, is_real: Tensor | None
) -> None:
    _find_slots_kernel[(triton.cdiv(len(out), BLOCK),)](
        out, positions, table_offsets, block_table, is_real, len(out), block_size, BLOCK, **PDL
    )


@triton.jit(do_not_specialize=["positions", "table_offsets", "leads", "count"])
def _add_leads_kernel(
    positions: tl.tensor, table_offsets: tl.tensor, leads: tl.tensor, is_real: tl.tensor, count: tl.tensor,
    max_blocks: tl.tensor, STRIDE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    row, mask = _real_rows(is_real, count, BLOCK)
    lead = tl.load(leads + tl.load(table_offsets + row * STRIDE, mask, 0) // max_blocks)
    position = tl.load(positions + row * STRIDE, mask)
    tl.store(positions + row * STRIDE, position + lead, mask)


@triton.jit(do_not_specialize=["out", "positions", "table_offsets", "block_table", "count"])
def _find_slots_kernel(
    out: tl.tensor, positions: tl.tensor, table_offsets: tl.tensor, block_table: tl.tensor, is_real: tl.tensor,
    count: tl.tensor, block_size: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    row, mask = _real_rows(is_real, count, BLOCK)
    position = tl.maximum(tl.load(positions + row, mask, 0), 0)
    block = tl.load(block_table + tl.load(table_offsets + row, mask, 0) + position // block_size, mask, 0)
    tl.store(out + row, block * block_size + position % block_size, row < count)


@triton.jit
def _real_rows(is_real: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows, and which of them are not padding."""
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = row < count
    if is_real is not None:
        mask &= tl.load(is_real + row, mask, 0) != 0
    return row, mask

"""LoRA for a batch that mixes adapters, in two kernels: one shrinks each token by its A, the other expands it by its B.

Tokens are not sorted by adapter. A tile of rows is multiplied by every adapter that it may use, with the other rows
masked. A prefill chunk has one adapter, and a decode batch is bound by reading the matrices, so the masks cost little.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.gpu.device import PDL, wait_for_previous_kernel
from disagg.kernels.specs import LORA_TILE_COLUMNS, LoraWeights

BLOCK_K = 128
MAX_SPLITS = 8  # a small batch divides its inputs among this many programs, or most of the GPU would idle
SPLIT_TOKENS = 8192  # a batch of this size needs no split


def add_lora(out: Tensor, x: Tensor, weights: LoraWeights, slots: Tensor, scale: float) -> None:
    (num_slots, width, k), m, rank = weights.a.shape, len(x), weights.b.shape[2]
    block_m, block_r = 64 if rank <= 64 else 32, min(triton.next_power_of_2(width), 64)
    split_k = triton.cdiv(k, BLOCK_K * min(triton.cdiv(SPLIT_TOKENS, m), MAX_SPLITS)) * BLOCK_K
    num_splits, row_tiles = triton.cdiv(k, split_k), triton.cdiv(m, block_m)
    shrunk = x.new_empty(num_splits, m, width, dtype=torch.float32)
    precision = "ieee" if x.dtype == torch.float32 else "tf32"
    _shrink_kernel[(row_tiles, num_slots, num_splits * triton.cdiv(width, block_r))](
        x.contiguous(), weights.a, weights.a.stride(0), slots, shrunk, m, split_k, k, width,
        block_m, block_r, BLOCK_K, precision, num_stages=1 if x.dtype == torch.float32 else 3, **PDL,
    )  # fmt: skip
    _expand_kernel[(row_tiles, len(weights.tiles))](
        out, out.stride(0), shrunk, weights.b, weights.b.stride(0), weights.tiles, slots, float(scale), m, num_splits,
        width, rank, block_m, LORA_TILE_COLUMNS, weights.alignment, MAX_SPLITS, precision,
        num_stages=3 if rank <= 32 else 1, **PDL,
    )  # fmt: skip


@triton.jit(do_not_specialize=["m", "slots"])
def _shrink_kernel(
    x: tl.tensor, a: tl.tensor, slot_stride: tl.tensor, slots: tl.tensor, shrunk: tl.tensor, m: tl.tensor,
    split_k: tl.tensor, K: tl.constexpr, WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """shrunk [splits, m, WIDTH]: the partial sums of x @ A.T. The rows of the base model are not written."""
    column_tiles = tl.cdiv(WIDTH, BLOCK_R)
    slot, split = tl.program_id(1), tl.program_id(2) // column_tiles
    row = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    column = (tl.program_id(2) % column_tiles * BLOCK_R + tl.arange(0, BLOCK_R))[None, :]
    wait_for_previous_kernel()
    is_own = tl.load(slots + row, row < m, 0) == slot + 1
    if tl.max(is_own.to(tl.int32)) > 0:
        a += slot.to(tl.int64) * slot_stride
        acc = tl.zeros([BLOCK_M, BLOCK_R], tl.float32)
        for offset in range(0, split_k, BLOCK_K):
            inner = split * split_k + offset + tl.arange(0, BLOCK_K)
            inputs = tl.load(x + row[:, None] * K + inner[None, :], is_own[:, None] & (inner[None, :] < K), 0.0)
            matrix = tl.load(a + column * K + inner[:, None], (column < WIDTH) & (inner[:, None] < K), 0.0)
            acc = tl.dot(inputs, matrix, acc, input_precision=PRECISION)
        tl.store(shrunk + (split * m + row[:, None]) * WIDTH + column, acc, is_own[:, None] & (column < WIDTH))


@triton.jit(do_not_specialize=["m", "num_splits", "slots"])
def _expand_kernel(
    out: tl.tensor, out_stride: tl.tensor, shrunk: tl.tensor, b: tl.tensor, slot_stride: tl.tensor, tiles: tl.tensor,
    slots: tl.tensor, scale: tl.tensor, m: tl.tensor, num_splits: tl.tensor, WIDTH: tl.constexpr, RANK: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, ALIGNMENT: tl.constexpr, MAX_SPLITS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    tile = tiles + 3 * tl.program_id(1)
    start, end, part = tl.load(tile) * ALIGNMENT, tl.load(tile + 1) * ALIGNMENT, tl.load(tile + 2)
    row = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    column = (start + tl.arange(0, BLOCK_N))[None, :]
    rank = tl.arange(0, RANK)
    wait_for_previous_kernel()
    own_slots = tl.load(slots + row, row < m, 0)
    last_slot = tl.max(own_slots)
    if last_slot > 0:
        is_adapted = (own_slots > 0)[:, None]
        total = tl.zeros([BLOCK_M, RANK], tl.float32)
        for split in tl.static_range(MAX_SPLITS):
            pointers = shrunk + (split * m + row[:, None]) * WIDTH + part * RANK + rank[None, :]
            total += tl.load(pointers, is_adapted & (split < num_splits), 0.0)
        acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for slot in range(tl.min(tl.where(own_slots > 0, own_slots, last_slot)), last_slot + 1):
            slot_b = b + tl.cast(slot - 1, tl.int64) * slot_stride
            matrix = tl.load(slot_b + column * RANK + rank[:, None], column < end, 0.0)
            inputs = tl.where((own_slots == slot)[:, None], total, 0.0).to(matrix.dtype)
            acc = tl.dot(inputs, matrix, acc, input_precision=PRECISION)
        outputs, mask = out + row[:, None] * out_stride + column, is_adapted & (column < end)
        tl.store(outputs, tl.load(outputs, mask).to(tl.float32) + scale * acc, mask)

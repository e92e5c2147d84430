"""Matrix products, with the residual sum and the gate folded in.

A few rows are bound by reading the weights, which one Triton kernel does in a single pass; more go to cuBLAS.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels import reference
from disagg.kernels.gpu.device import EARLY_LAUNCH, ROOMY, prefetch, take_turn

FEW_ROWS = 16


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, spare_rows: int = 0) -> Tensor:
    if _is_thin(x):
        return _thin_product(x, weight, x.new_empty(len(x), len(weight)), bias)
    if not spare_rows:
        return reference.linear(x, weight, bias)
    out, spare = x.new_empty(len(x) + spare_rows, len(weight)).split([len(x), spare_rows])
    spare.zero_()
    return torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)


def add_linear(residual: Tensor, x: Tensor, weight: Tensor, scale: float, keep: bool) -> None:
    if _is_thin(x):
        _thin_product(x, weight, residual, residual if keep else None, scale)
    else:
        reference.add_linear(residual, x, weight, scale, keep)


def gated_linear(x: Tensor, gate_up: Tensor) -> Tensor:
    width = len(gate_up) // 2
    out = x.new_empty(len(x), width)
    if _is_thin(x):
        return _thin_product(x, gate_up, out)
    _silu_mul[(len(x), triton.cdiv(width, 2048))](linear(x, gate_up), out, width, 2048, num_warps=8, **EARLY_LAUNCH)
    return out


def _is_thin(x: Tensor) -> bool:
    return len(x) <= FEW_ROWS and x.dtype != torch.float32


def _thin_product(x: Tensor, weight: Tensor, out: Tensor, addend: Tensor | None = None, scale: float = 1.0) -> Tensor:
    (rows, width), gated = out.shape, len(weight) > out.shape[1]
    addend_stride = width if addend is out else 0
    columns = 64 if width >= 4096 else 32 if width >= 2048 else 16  # it takes 64 programs to fill the memory bus
    stages, warps = (4, 4) if columns == 64 else (5, 2)
    _thin[(triton.cdiv(width, columns),)](
        x.contiguous(), weight, out, addend, addend_stride, float(scale), rows, width, weight.shape[1], gated,
        FEW_ROWS, columns, 128 if gated else 256, num_stages=stages if ROOMY else 3, num_warps=warps, **EARLY_LAUNCH,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _thin(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, addend: tl.tensor, addend_stride: tl.tensor, scale: tl.tensor,
    rows: tl.tensor, width: tl.tensor, depth: tl.tensor,
    GATED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.arange(0, ROWS)[None, :], (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    step = tl.arange(0, STEP)
    x_at, weight_at = x + row * depth + step[:, None], weight + column.to(tl.int64) * depth + step[None, :]
    product, up = tl.zeros([COLUMNS, ROWS], tl.float32), tl.zeros([COLUMNS, ROWS], tl.float32)
    lines = tl.minimum(tl.arange(0, 16) * 64, depth - 1)[None, :]
    prefetch(weight + tl.minimum(column, width - 1).to(tl.int64) * depth + lines)
    take_turn()
    for at in range(0, depth, STEP):
        inputs = tl.load(x_at + at, (row < rows) & (step[:, None] < depth - at), 0.0)
        inside = (column < width) & (step[None, :] < depth - at)
        product = tl.dot(tl.load(weight_at + at, inside, 0.0, eviction_policy="evict_first"), inputs, product)
        if GATED:
            up = tl.dot(tl.load(weight_at + width * depth + at, inside, 0.0, eviction_policy="evict_first"), inputs, up)
    product *= tl.sigmoid(product) * up if GATED else scale
    inside = (row < rows) & (column < width)
    if addend is not None:
        product += tl.load(addend + row * addend_stride + column, inside).to(tl.float32)
    tl.store(out + row * width + column, product, inside)


@triton.jit
def _silu_mul(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    take_turn()
    gate = tl.load(gate_up + row * 2 * WIDTH + column, inside).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + column, inside).to(tl.float32)
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate) * up, inside)

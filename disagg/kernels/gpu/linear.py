"""Matrix products, with the residual sum and the gate folded in."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels import reference


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, spare_rows: int = 0) -> Tensor:
    if not spare_rows:
        return reference.linear(x, weight, bias)
    out, spare = x.new_empty(len(x) + spare_rows, len(weight)).split([len(x), spare_rows])
    spare.zero_()
    return torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)


def add_linear(residual: Tensor, x: Tensor, weight: Tensor, scale: float, keep: bool) -> None:
    reference.add_linear(residual, x, weight, scale, keep)


def gated_linear(x: Tensor, gate_up: Tensor) -> Tensor:
    width = len(gate_up) // 2
    out = x.new_empty(len(x), width)
    _silu_mul[(len(x), triton.cdiv(width, 2048))](linear(x, gate_up), out, width, 2048, num_warps=8)
    return out


@triton.jit
def _silu_mul(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + column, inside).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + column, inside).to(tl.float32)
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate) * up, inside)

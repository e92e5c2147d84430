"""RMS normalization in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.gpu.device import EARLY_LAUNCH, take_turn


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = x.new_empty(x.shape)
    padded = triton.next_power_of_2(x.shape[1])
    warps = 8 if padded >= 4096 else 4
    _rms_norm[(len(x),)](x, weight, out, x.stride(0), eps, x.shape[1], padded, num_warps=warps, **EARLY_LAUNCH)
    return out


@triton.jit
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, stride: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    inside = column < WIDTH
    gain = tl.load(weight + column, inside).to(tl.float32)
    take_turn()
    values = tl.load(x + row * stride + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * gain, inside)

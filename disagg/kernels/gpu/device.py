"""What the kernels need to know of the GPU, and programmatic dependent launch (PDL).

From Hopper on, PDL lets a kernel start while the one before it is ending. A kernel that is launched with **PDL must
call `wait_for_previous_kernel` before it touches anything but constants.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_CAPABILITY = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
LARGE_SHARED_MEMORY = _CAPABILITY in ((8, 0), (9, 0)) or _CAPABILITY[0] == 10  # 160 KiB or more; others have 100
HAS_FP8 = _CAPABILITY >= (8, 9)
IS_HOPPER = _CAPABILITY == (9, 0)
_HAS_PDL = tl.constexpr(_CAPABILITY >= (9, 0))
PDL = {"launch_pdl": True} if _HAS_PDL.value else {}


class Tiling(NamedTuple):
    """How an attention kernel cuts up its work."""

    rows: int
    keys: int
    warps: int
    stages: int


@cache
def num_processors(device: torch.device) -> int:
    """Its streaming multiprocessors. The interpreter gets an H100's."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 132


@triton.jit
def wait_for_previous_kernel() -> None:
    if _HAS_PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def run_beside_previous_kernel() -> tl.tensor:
    """For a kernel that needs nothing from the previous one, which must call `wait_for_previous_kernel`.

    It takes one spare program, the last, for which this returns True. That one waits, so that the kernel does not end
    before the previous one, and those that follow can rely on both.
    """
    is_spare = tl.program_id(0) == tl.num_programs(0) - 1
    if _HAS_PDL:
        gdc_launch_dependents()
        if is_spare:
            gdc_wait()
    return is_spare


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Starts to bring constants into the L2 cache, while the previous kernel is still running."""
    if _HAS_PDL:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1)

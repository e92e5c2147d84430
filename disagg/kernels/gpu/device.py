"""GPU capabilities, and helpers for programmatic dependent launch (PDL).

From Hopper on, PDL lets a kernel start before the previous one has finished. A kernel that is launched with **PDL must
call `wait_for_previous_kernel` before it touches any memory other than constants, such as weights, or by `load_early`.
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
    """An attention kernel's tile size (query rows x keys) and launch parameters."""

    rows: int
    keys: int
    warps: int
    stages: int


@cache
def num_processors(device: torch.device) -> int:
    """The number of SMs. Under Triton's interpreter, returns an H100's."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 132


@triton.jit
def wait_for_previous_kernel() -> None:
    if _HAS_PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def run_beside_previous_kernel() -> tl.tensor:
    """Overlaps this kernel with the previous, independent one, which must itself call `wait_for_previous_kernel`.

    Launch one extra program: this returns True for the last one, which only waits for the previous kernel. So this
    kernel cannot finish first, and later kernels that wait for it see the results of both.
    """
    is_spare = tl.program_id(0) == tl.num_programs(0) - 1
    if _HAS_PDL:
        gdc_launch_dependents()
        if is_spare:
            gdc_wait()
    return is_spare


@triton.jit
def load_early(pointers: tl.tensor, mask: tl.tensor = None, other: tl.tensor = None) -> tl.tensor:
    """Loads what was written before the previous kernel, without waiting for that kernel.

    This is safe because a kernel lets the next one start only after its own wait. The load bypasses L1, which may be
    stale.
    """
    return tl.load(pointers, mask, other, cache_modifier=".cg")


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Prefetches constants, such as weights, into L2 while the previous kernel is still running."""
    if _HAS_PDL:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1)

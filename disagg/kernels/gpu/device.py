"""What the kernels need to know of the GPU."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_CAPABILITY = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
ROOMY = _CAPABILITY in ((8, 0), (9, 0)) or _CAPABILITY[0] == 10  # 160 KiB of shared memory or more, not 100
_EARLY = tl.constexpr(_CAPABILITY >= (9, 0))

# From Hopper on, a kernel may be launched while the one before it ends, if it starts with `take_turn`.
EARLY_LAUNCH = {"launch_pdl": True} if _EARLY.value else {}


@triton.jit
def take_turn() -> None:
    if _EARLY:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Starts constants on their way to the L2 cache, while the kernel before is still running."""
    if _EARLY:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1)
